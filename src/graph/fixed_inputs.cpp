// Turning inputs into weights.
#include "graph/fixed_inputs.hpp"

#include <algorithm>
#include <utility>

#include "graph/script.hpp"

namespace pumice {
namespace {

// Drops every parameter but those `kept`, which ascend. Nothing may use the others.
void keep_parameters(Function& function, const std::vector<int>& kept) {
  Graph& graph = function.body;
  const size_t before = std::exchange(graph.parameter_count, kept.size());
  const auto renumber = [&](Ref& ref) {
    const size_t position = std::ranges::lower_bound(kept, static_cast<int>(ref.node)) - kept.begin();
    ref.node = static_cast<uint32_t>(ref.node < before ? position : ref.node - before + kept.size());
  };
  for (size_t i = 0; i < kept.size(); ++i) {
    graph.nodes[i] = Node(graph.nodes[kept[i]]);
    std::get<op::Parameter>(graph.nodes[i].primitive).index = static_cast<int>(i);
  }
  graph.nodes.erase(graph.nodes.begin() + std::ssize(kept), graph.nodes.begin() + static_cast<ptrdiff_t>(before));
  for (Node& node : graph.nodes) std::ranges::for_each(node.operands, renumber);
  std::ranges::for_each(graph.results, renumber);
  function.parameters = permuted(function.parameters, kept);
}

class ScriptWithFixedInputs final : public Script {
 public:
  ScriptWithFixedInputs(std::shared_ptr<Script> script, std::span<const Argument> arguments)
      : script_(std::move(script)), arguments_(arguments) {}

  std::vector<Held> run(std::vector<Held> inputs) override {
    for (int i = 0; i < std::ssize(arguments_); ++i) {
      if (const std::optional<Literal>& value = arguments_[i].value) inputs.emplace(inputs.begin() + i, *value);
    }
    return script_->run(std::move(inputs));
  }

 private:
  std::shared_ptr<Script> script_;
  std::span<const Argument> arguments_;
};

class FixedInputs final : public Source {
 public:
  FixedInputs(std::shared_ptr<const Source> source, const std::map<std::string, Literal>& values)
      : source_(std::move(source)) {
    for (const TensorInfo& input : source_->inputs()) {
      Argument& argument = arguments_.emplace_back();
      if (const auto fixed = values.find(input.name); fixed != values.end()) {
        argument = {{input.dtype, to_shape(fixed->second.shape())}, fixed->second};
      } else {
        open_.push_back(static_cast<int>(arguments_.size() - 1));
        inputs_.push_back(input);
      }
    }
  }

  const std::vector<TensorInfo>& inputs() const override { return inputs_; }
  const std::vector<TensorInfo>& outputs() const override { return source_->outputs(); }
  std::map<std::string, std::string> node_types() const override { return source_->node_types(); }

  Module import(std::span<const Argument> arguments, const Evaluator& evaluator) const override {
    std::vector<Argument> all = arguments_;
    for (size_t i = 0; i < open_.size(); ++i) all[open_[i]] = arguments[i];
    try {
      Module module = source_->import(all, evaluator);
      keep_parameters(module.functions.at(0), open_);
      return module;
    } catch (NeedsSpecialization& needs) {
      for (int& input : needs.values_of) input = static_cast<int>(std::ranges::find(open_, input) - open_.begin());
      throw;
    }
  }

  std::shared_ptr<Script> script(Host& host, std::span<const size_t> outputs) const override {
    std::shared_ptr<Script> whole = source_->script(host, outputs);
    return whole ? std::make_shared<ScriptWithFixedInputs>(std::move(whole), arguments_) : nullptr;
  }

 private:
  std::shared_ptr<const Source> source_;
  std::vector<Argument> arguments_;  // for each of the source's inputs; those of the open ones are blank
  std::vector<int> open_;
  std::vector<TensorInfo> inputs_;
};

}  // namespace

std::shared_ptr<const Source> with_fixed_inputs(std::shared_ptr<const Source> source,
                                                const std::map<std::string, Literal>& values) {
  const auto is_fixed = [&](const TensorInfo& input) { return values.contains(input.name); };
  if (std::ranges::none_of(source->inputs(), is_fixed)) return source;
  return std::make_shared<FixedInputs>(std::move(source), values);
}

}  // namespace pumice
