// The part of pumice._graph that builds whole subgraphs: branches, loops and StableHLO modules.
#include "python/subgraphs.hpp"

#include <nanobind/stl/string.h>

#include <algorithm>

#include "formats/stablehlo/import.hpp"
#include "graph/composites/captures.hpp"
#include "graph/composites/folding.hpp"
#include "python/building.hpp"

namespace pumice::python {
namespace {

// A longer list is data, whatever the builder knows of it.
constexpr int64_t kLongestListOfSizes = int64_t{2} * kMaxRank;

Values lower_stablehlo(Builder& builder, const nb::bytes& text, const Values& inputs) {
  const Bundle module = stablehlo::open({static_cast<const std::byte*>(text.data()), text.size()});
  const Source& main = *module.functions[0].source;
  if (!std::ranges::equal(main.inputs(), inputs, {}, &TensorInfo::dtype, &Value::dtype))
    throw UnsupportedError("the framework lowered the function with other inputs than it declares");
  return main.build(builder, inputs);
}

void require_exact_sizes(const Values& inputs, const std::string& reason) {
  for (const Value input : inputs) {
    // No call follows the building of a graph that is to be stored, so its sizes will never be known.
    if (!is_static(input.shape()) && input.builder().guessing() == Guessing::kNone) throw UnsupportedError(reason);
    std::ranges::for_each(input.shape(), Builder::require_static);
  }
  forget_thrown();
}

std::optional<std::vector<Size>> folded_sizes(Value x) {
  const bool is_list = is_signed_integer(x.dtype()) && is_at_most(element_count(x.shape()), kLongestListOfSizes);
  return is_list && is_folded(x) ? std::optional(x.builder().require_sizes(x)) : std::nullopt;
}

// Gives a result of a region the type that it must have.
Value with_type(Value x, const TensorType& type) {
  const auto can_be_equal = [&](const Size& a, const Size& b) { return x.builder().assume_equal(a, b); };
  if (x.dtype() != type.dtype || !std::ranges::equal(x.shape(), type.shape, can_be_equal))
    throw UnsupportedError("a branch or a loop changes the shape of a tensor");
  return reshape(x, type.shape);
}

Values branch(Value condition, const Values& fixed, nb::handle if_true, nb::handle if_false) {
  Builder& outer = condition.builder();
  Values operands;
  std::vector<Graph> regions;
  for (const nb::handle function : {if_true, if_false}) {
    Builder region = outer.nested();
    operands = {condition};
    Values results = build_with(function, region, capture(region, fixed, operands));
    for (size_t i = 0; !regions.empty() && i < results.size(); ++i)
      results[i] = with_type(results[i], regions[0].type(regions[0].results.at(i)));
    regions.push_back(std::move(region).finish(results));
  }
  return regions[0].results.empty() ? Values() : outer.add(op::If{}, operands, std::move(regions));
}

Values loop(const Values& carried, const Values& fixed, nb::handle body) {
  Builder& outer = carried.at(0).builder();
  Builder region = outer.nested();
  Values inputs;
  for (const Value value : carried) inputs.push_back(region.parameter(value.type()));
  Values operands = carried;
  std::ranges::copy(capture(region, fixed, operands), std::back_inserter(inputs));
  Values next = build_with(body, region, inputs);
  for (size_t i = 0; i < next.size(); ++i) next[i] = with_type(next[i], carried.at(i).type());
  return outer.add(op::While{}, operands, {std::move(region).finish(next)});
}

Values counted_loop(Builder& builder, const Size& steps, const Values& carried, const Values& fixed, nb::handle body) {
  return repeat(builder, steps, carried, fixed, [&](Value step, const Values& now, const Values& given) {
    Values inputs{step};
    inputs.insert(inputs.end(), now.begin(), now.end());
    inputs.insert(inputs.end(), given.begin(), given.end());
    return build_with(body, step.builder(), inputs);
  });
}

}  // namespace

void bind_subgraphs(nb::module_& module) {
  module.def("lower_stablehlo", lower_stablehlo);
  module.def("require_exact_sizes", require_exact_sizes);
  module.def("branch", branch);
  module.def("repeat_while", loop);
  module.def("repeat", counted_loop);
  module.def("is_constant", +[](Value x) { return x.builder().is_constant(x); });
  module.def("folded_sizes", folded_sizes);
  module.def("fold_without_overflow", fold_without_overflow);
}

}  // namespace pumice::python
