// Running a model on two devices, to find the first node whose results part.
//
// Asking for every node's results at once would undo fusion, and so test other kernels than the model's own. So the
// model is cut short instead, with all that crosses the cut as its results, and bisection finds the first cut to
// differ.
#include "runtime/comparison.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

#include "formats/onnx/import.hpp"
#include "formats/tensors/tensor.hpp"
#include "graph/builder.hpp"
#include "passes/passes.hpp"
#include "runtime/cpu_evaluator.hpp"
#include "runtime/signature.hpp"
#include "runtime/specializer.hpp"

namespace pumice::runtime {
namespace {

// Whole networks stay well within these when only the order of sums, or the storage of 16 bits, differs.
double default_tolerance(const Graph& graph, Precision precision) {
  const auto has = [&](DType dtype) {
    return std::ranges::any_of(graph.nodes, [&](const Node& node) {
      return std::ranges::find(node.types, dtype, &TensorType::dtype) != node.types.end();
    });
  };
  if (has(DType::kBF16)) return 5e-2;
  return has(DType::kF16) || precision == Precision::kF16 ? 1e-2 : 1e-4;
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

// What the model is compiled for when it gets these inputs, and their sizes in its terms.
struct Invocation {
  std::vector<Argument> arguments;
  SizeOutlook outlook;
  std::vector<int64_t> symbols;
};

Invocation invoke(Specializer& specializer, std::span<const InputValue* const> inputs) {
  CallValues values;
  for (const InputValue* input : inputs) values.shapes.push_back(&shape_of(*input));
  values.literal = [&](size_t index) {
    const auto& view = std::get<HostView>(*inputs[index]);
    return Literal(view.dtype, view.shape, {view.bytes.begin(), view.bytes.end()});
  };
  specializer.compile_ahead();
  const auto [compiled, symbols] = specializer.specialize(values);
  return {compiled->arguments, compiled->executable.outlook(), symbols};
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

std::vector<Array> evaluate_on(Compiler& compiler, Precision precision, Function function, std::span<const Ref> results,
                               const Invocation& invocation, std::span<const InputValue* const> inputs) {
  function.body = extract(function.body, results, true);
  function.results.resize(results.size());
  Module module{.functions = {std::move(function)}};
  passes::optimize(module, CpuEvaluator(), compiler.target().fast_paths);
  return Executable(compiler, module.functions[0].body, precision, invocation.outlook)
      .run({inputs, invocation.symbols});
}

}  // namespace

Comparison compare_devices(const std::filesystem::path& path, const LoadOptions& options, const Device& reference,
                           const std::vector<Input>& inputs, std::optional<double> tolerance) {
  std::optional<Specializer> specializer(std::in_place, onnx::open(path),
                                         LoadOptions{.device = reference, .dims = options.dims});
  const std::vector<const InputValue*> values = match_inputs(specializer->interface().inputs, inputs);
  const Invocation invocation = invoke(*specializer, values);
  specializer.reset();

  const std::unique_ptr<Source> source = onnx::open(path);
  Function model = source->import(invocation.arguments, CpuEvaluator()).functions.at(0);
  model.body = extract(model.body, model.body.results, true);
  const Cuts cuts(model.body);
  Comparison comparison{tolerance.value_or(default_tolerance(model.body, options.precision)), cuts.size()};

  Compiler tested(options.device ? *options.device : get_first_device());
  Compiler trusted(reference);
  const auto differences_in = [&](std::span<const Ref> results) {
    const std::vector<Array> expected = evaluate_on(trusted, Precision::kF32, model, results, invocation, values);
    const std::vector<Array> found = evaluate_on(tested, options.precision, model, results, invocation, values);
    std::vector<Difference> differences;
    differences.reserve(results.size());
    for (size_t i = 0; i < results.size(); ++i) {
      differences.push_back(
          compare(model.body[results[i]].name, found[i].host_view(), expected[i].host_view(), comparison.tolerance));
    }
    return differences;
  };
  const auto first_intolerable = [](const std::vector<Difference>& differences) {
    const auto found = std::ranges::find(differences, false, &Difference::is_tolerated);
    return found == differences.end() ? std::nullopt : std::optional(*found);
  };

  comparison.outputs = differences_in(model.body.results);
  const std::optional<Difference> at_the_end = first_intolerable(comparison.outputs);
  for (size_t i = 0; i < model.results.size(); ++i) comparison.outputs[i].name = model.results[i].name;
  if (!at_the_end) return comparison;

  Parting parting{cuts.size() > 0 ? cuts.name(cuts.size() - 1) : at_the_end->name, cuts.size(), *at_the_end};
  for (size_t agreeing = 0; agreeing + 1 < parting.position;) {
    const size_t middle = (agreeing + parting.position) / 2;
    if (const std::optional<Difference> difference =
            first_intolerable(differences_in(cuts.values_across(middle - 1)))) {
      parting = {cuts.name(middle - 1), middle, *difference};
    } else {
      agreeing = middle;
    }
  }
  comparison.parting = std::move(parting);
  return comparison;
}

}  // namespace pumice::runtime
