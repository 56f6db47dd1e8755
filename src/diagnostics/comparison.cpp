// Running a model on two devices, to find the first node whose results part.
//
// Asking for every node's results at once would undo fusion, and so test other kernels than the model's own. So the
// model is cut short instead, with all that crosses the cut as its results, and bisection finds the first cut to
// differ.
#include "diagnostics/comparison.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

#include "execute/cpu_evaluator.hpp"
#include "formats/open.hpp"
#include "formats/tensors/tensor.hpp"
#include "graph/builder.hpp"
#include "model/loaded_model.hpp"
#include "model/signature.hpp"

namespace pumice::diagnostics {
namespace {

bool rounds_activations(const model::LoadedModel& model) {
  const auto allows_it = [](const plan::Tensor& weight) {
    return weight.block_format && weight.block_format->allows_byte_products;
  };
  return std::ranges::any_of(model.latest_subgraphs(), [&](const std::shared_ptr<execute::Executable>& subgraph) {
    return std::ranges::any_of(subgraph->plan().tensors, allows_it);
  });
}

// Whole networks stay well within these when only the order of sums, or the rounding to 16 or 8 bits, differs.
double default_tolerance(const model::LoadedModel& model, const std::set<DType>& types) {
  const Precision precision = model.functions().precision;
  if (types.contains(DType::kBF16) || precision == Precision::kBF16 || rounds_activations(model)) return 5e-2;
  return types.contains(DType::kF16) || precision == Precision::kF16 ? 1e-2 : 1e-4;
}

std::vector<int64_t> place_of(int64_t index, std::vector<int64_t> shape) {
  for (int64_t& extent : shape | std::views::reverse) extent = std::exchange(index, index / extent) % extent;
  return shape;
}

double distance(Scalar found, Scalar expected) {
  if (!is_float(found.dtype())) return found == expected ? 0 : 1;
  const double a = found.real();
  const double b = expected.real();
  if (std::isfinite(a) && std::isfinite(b)) return std::abs(a - b);
  return a == b || (std::isnan(a) && std::isnan(b)) ? 0 : INFINITY;
}

std::optional<Difference> first_intolerable(std::span<const Difference> differences) {
  const auto found = std::ranges::find(differences, false, &Difference::is_tolerated);
  return found == differences.end() ? std::nullopt : std::optional(*found);
}

// The graph that a model is compiled from when it gets some inputs, and the call in that graph's terms.
struct Invocation {
  Function function;
  std::vector<const model::InputValue*> inputs;
  std::vector<int64_t> symbols;
  SourceFiles files;

  std::vector<Array> evaluate(std::span<const Ref> results, compile::Compiler& compiler, Precision precision) const {
    Function shortened = function;
    shortened.body = extract(function.body, results, true);
    shortened.result_names.resize(results.size());
    const model::Specialization compiled({}, files.while_unchanged([&] {
      return compile::run_pipeline(std::move(shortened), compiler, execute::CpuEvaluator(), {precision});
    }));
    return model::run_subgraphs(compiled, {inputs, symbols});
  }
};

// Gives nothing for a model that is no single graph, or that has state.
std::optional<Invocation> invoke(const std::filesystem::path& path, const LoadOptions& options,
                                 const std::vector<Input>& given) try {
  model::Functions functions(formats::open_model(path, options), options);
  model::LoadedFunction& first = functions.loaded[0];
  if (!first.interface.states.empty()) return std::nullopt;
  const std::vector<const model::InputValue*> inputs = model::match_inputs(first.interface.inputs, given);
  std::vector<model::CallInput> described;
  for (const model::InputValue* input : inputs)
    described.push_back({model::dtype_of(*input), &model::shape_of(*input)});
  first.cache.compile_ahead();
  const auto [compiled, symbols] =
      first.cache.find_or_compile(described, [&](size_t index) { return model::to_literal(*inputs[index]); });
  const SourceFiles& files = functions.bundle.files;
  Function function =
      files.while_unchanged([&] { return first.cache.import_for(compiled->arguments, Reading::kNone); });
  function.body = extract(function.body, function.body.results, true);
  return Invocation{std::move(function), inputs, symbols, files};
} catch (const NeedsHost&) {
  return std::nullopt;
}

// The places between the source's nodes where a graph with no dead nodes can be cut.
class Cuts {
 public:
  explicit Cuts(const Graph& graph) : graph_(graph) {
    for (const Node& node : graph.nodes) {
      const auto varies = [&](Ref operand) -> bool { return varies_[operand.node]; };
      varies_.push_back(node.as<op::Parameter>() || is_symbolic(node) || std::ranges::any_of(node.operands, varies));
      if (!varies_.back() || node.as<op::Parameter>()) continue;
      if (ends_.empty() || name(ends_.size() - 1) != node.name) ends_.emplace_back();
      ends_.back() = varies_.size();
    }
  }

  size_t size() const { return ends_.size(); }
  /// Of the node just before the cut.
  const std::string& name(size_t cut) const { return graph_.nodes[ends_[cut] - 1].name; }

  std::vector<Ref> values_across(size_t cut) const {
    std::set<Ref> needed(graph_.results.begin(), graph_.results.end());
    for (const Node& node : graph_.nodes | std::views::drop(ends_[cut])) {
      needed.insert(node.operands.begin(), node.operands.end());
    }
    std::erase_if(needed, [&](Ref value) {
      return value.node < graph_.parameter_count || value.node >= ends_[cut] || !varies_[value.node];
    });
    return {needed.begin(), needed.end()};
  }

 private:
  const Graph& graph_;
  std::vector<bool> varies_;
  std::vector<size_t> ends_;
};

// `at_the_end` is what differs in the whole model's outputs.
Parting bisect(const Invocation& invocation, const LoadOptions& options, const Device& reference, double tolerance,
               const Difference& at_the_end) {
  const Graph& graph = invocation.function.body;
  const Cuts cuts(graph);
  compile::Compiler tested(options.device ? *options.device : get_first_device());
  compile::Compiler trusted(reference);
  const auto difference_at = [&](size_t cut) {
    const std::vector<Ref> values = cuts.values_across(cut);
    const std::vector<Array> expected = invocation.evaluate(values, trusted, Precision::kF32);
    const std::vector<Array> found = invocation.evaluate(values, tested, options.precision);
    std::vector<Difference> differences;
    differences.reserve(values.size());
    for (size_t i = 0; i < values.size(); ++i)
      differences.push_back(compare(graph[values[i]].name, found[i].host_view(), expected[i].host_view(), tolerance));
    return first_intolerable(differences);
  };

  Parting parting{cuts.size() > 0 ? cuts.name(cuts.size() - 1) : at_the_end.name, cuts.size(), cuts.size(), at_the_end};
  for (size_t agreeing = 0; agreeing + 1 < parting.position;) {
    const size_t middle = (agreeing + parting.position) / 2;
    if (const std::optional<Difference> difference = difference_at(middle - 1)) {
      parting = {cuts.name(middle - 1), middle, cuts.size(), *difference};
    } else {
      agreeing = middle;
    }
  }
  return parting;
}

}  // namespace

Difference compare(std::string name, const HostView& found, const HostView& expected, double tolerance) {
  const std::string type = fmt::format("{}[{}]", found.dtype, fmt::join(found.shape, ","));
  if (found.shape != expected.shape) {
    return {std::move(name), INFINITY, false,
            fmt::format("it is {}, where [{}] is expected", type, fmt::join(expected.shape, ","))};
  }
  const auto at = [](const HostView& view, size_t index) {
    return Scalar::load(view.dtype, &view.bytes[index * size_of(view.dtype)]);
  };
  const size_t count = found.bytes.size() / size_of(found.dtype);
  long double error = 0;  // whose range holds the square of any f64
  long double norm = 0;
  double largest = 0;
  size_t worst = 0;
  for (size_t i = 0; i < count; ++i) {
    const long double gap = distance(at(found, i), at(expected, i));
    const long double size = at(expected, i).real();
    error += gap * gap;
    norm += std::isfinite(size) ? size * size : 0;
    if (gap > largest) std::tie(largest, worst) = std::pair(static_cast<double>(gap), i);
  }
  if (error == 0) return {std::move(name)};
  const auto measure = static_cast<double>(is_float(found.dtype) ? std::sqrt(error / norm) : error / count);
  return {std::move(name), measure, is_float(found.dtype) && measure <= tolerance,
          fmt::format("{} has {} at {}, where {} is expected", type, formats::text_of(at(found, worst)),
                      place_of(static_cast<int64_t>(worst), found.shape), formats::text_of(at(expected, worst)))};
}

Comparison compare_devices(const std::filesystem::path& path, const LoadOptions& options, const Device& reference,
                           const std::vector<Input>& inputs, std::optional<double> tolerance) {
  LoadOptions trusted = options;
  trusted.device = reference;
  trusted.precision = Precision::kF32;
  const Outputs expected = load(path, trusted).run(inputs);
  const Model tested = load(path, options);
  const Outputs found = tested.run(inputs);
  const std::optional<Invocation> invocation = invoke(path, trusted, inputs);

  std::set<DType> types;
  for (const Output& output : found) types.insert(output.value.dtype());
  for (size_t i = 0; invocation && i < invocation->function.body.nodes.size(); ++i) {
    for (const TensorType& type : invocation->function.body.nodes[i].types) types.insert(type.dtype);
  }
  Comparison comparison{tolerance.value_or(default_tolerance(model::loaded(tested), types))};
  for (const auto& [name, value] : found)
    comparison.outputs.push_back(compare(name, value.host_view(), expected.at(name).host_view(), comparison.tolerance));
  if (const std::optional<Difference> difference = first_intolerable(comparison.outputs); difference && invocation)
    comparison.parting = bisect(*invocation, options, reference, comparison.tolerance, *difference);
  return comparison;
}

}  // namespace pumice::diagnostics
