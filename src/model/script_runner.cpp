// Runs a model that cannot be one function, as its source's script.
#include "model/script_runner.hpp"

#include <list>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "model/signature.hpp"

namespace pumice::model {
namespace {

CallInput describe(const ScriptTensor& tensor) {
  if (const auto* literal = std::get_if<Literal>(&tensor)) return {literal->dtype(), &literal->shape(), *literal};
  return {std::get<Array>(tensor).dtype(), &std::get<Array>(tensor).shape()};
}

}  // namespace

class ScriptRunner::CachedSubgraph final : public LazySubgraph {
 public:
  CachedSubgraph(ScriptRunner& runner, BuildGraph build)
      : runner_(runner),
        source_(make_source({}, {}, std::move(build), {.starts_exact = true})),
        cache_(*source_, nullptr, runner.compiler_, runner.precision_) {}

  const SpecializationCache& cache() const { return cache_; }

  std::vector<ScriptTensor> run(std::span<const ScriptTensor> tensors) override {
    check_cancelled();
    std::vector<CallInput> inputs;
    std::ranges::transform(tensors, std::back_inserter(inputs), describe);
    const auto [compiled, symbols] =
        cache_.find_or_compile(inputs, [&](size_t input) { return to_literal(std::get<Array>(tensors[input])); });
    const compile::CompiledGraph& graph = compiled->subgraphs[0]->graph();

    std::list<InputValue> values;
    std::vector<const InputValue*> pointers(tensors.size());
    for (const size_t input : graph.subgraph.inputs) {
      const auto* literal = std::get_if<Literal>(&tensors[input]);
      pointers[input] =
          &values.emplace_back(literal ? InputValue(runner_.view_of(*literal)) : std::get<Array>(tensors[input]));
    }
    execute::Call call = runner_.call_;
    call.inputs = pointers;
    call.symbols = symbols;
    call.destination = execute::Destination::kDevice;
    call.donated = {};
    call.serial = ++runner_.call_.serial;
    const std::vector<Array> arrays =
        graph.plan.outputs.empty() ? std::vector<Array>() : run_subgraphs(*compiled, call);

    std::vector<ScriptTensor> results;
    auto array = arrays.begin();
    for (const std::optional<Literal>& constant : graph.constant_results)
      results.push_back(constant ? ScriptTensor(*constant) : *array++);
    return results;
  }

 private:
  ScriptRunner& runner_;
  std::shared_ptr<const Source> source_;
  SpecializationCache cache_;
};

void ScriptRunner::activate() {
  require<UnsupportedError>(source_.has_script(),
                            "a rank, an axis or a fixed size depends on data that is computed at run time");
  compiler_.files().require_unchanged();  // or what is compiled would be dropped for what cannot be
  const std::scoped_lock lock(turn_);
  if (!script_) script_ = source_.script(*this, outputs_);
  is_active_ = true;
}

std::shared_ptr<LazySubgraph> ScriptRunner::make_subgraph(BuildGraph build) {
  auto subgraph = std::make_shared<CachedSubgraph>(*this, std::move(build));
  std::erase_if(subgraphs_, [](const auto& known) { return known.expired(); });
  subgraphs_.push_back(subgraph);
  return subgraph;
}

std::vector<int64_t> ScriptRunner::shape(const ScriptTensor& tensor) const { return *describe(tensor).shape; }

Literal ScriptRunner::read(const ScriptTensor& tensor) const {
  check_cancelled();  // a loop may run no subgraph
  const auto* array = std::get_if<Array>(&tensor);
  return array ? to_literal(*array) : readable(std::get<Literal>(tensor));
}

const Literal& ScriptRunner::readable(const Literal& literal) const {
  if (!compiler_.files().holds(literal)) return literal;
  const auto known = copies_.find(literal);
  return (known != copies_.end() ? known : copies_.emplace(literal, compiler_.files().detached(literal)).first)->second;
}

HostView ScriptRunner::view_of(const Literal& literal) const {
  return {literal.dtype(), literal.shape(), readable(literal).bytes()};
}

std::vector<Array> ScriptRunner::run(const execute::Call& call) {
  const Device& device = compiler_.device();
  std::vector<ScriptTensor> inputs;
  for (const InputValue* input : call.inputs)
    inputs.emplace_back(std::visit([&](const auto& given) { return asarray(given, device); }, *input));
  const std::scoped_lock lock(turn_);
  const uint64_t runs = std::exchange(call_, call).serial;
  call_.serial = std::max(runs, call.serial);
  std::vector<Array> results;
  try {
    for (const ScriptTensor& result : script_->run(std::move(inputs))) {
      const auto* literal = std::get_if<Literal>(&result);
      // A result may be an input, or another result. It is given as a view, so that each can be donated alone.
      results.push_back(literal ? asarray(view_of(*literal), device) : std::get<Array>(result).reshape(shape(result)));
    }
  } catch (const SourceChanged&) {
    throw;
  } catch (const ModelError& error) {
    std::vector<std::vector<int64_t>> shapes;
    for (const InputValue* input : call.inputs) shapes.push_back(shape_of(*input));
    refuse_inputs(source_.inputs(), shapes, error.what());
  }
  return results;
}

void ScriptRunner::for_each_cache(const std::function<void(const SpecializationCache&)>& visit) {
  const std::scoped_lock lock(turn_);
  for (const auto& known : subgraphs_) {
    if (const auto subgraph = known.lock()) visit(subgraph->cache());
  }
}

}  // namespace pumice::model
