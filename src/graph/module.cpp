// The intermediate representation: a module of functions and variables, each function a graph of primitives.
#include "graph/module.hpp"

#include <algorithm>

namespace pumice {

bool is_symbolic(const Node& node) {
  if (node.as<op::Sizes>() || node.as<op::Seed>()) return true;
  if (const auto* slice = node.as<op::Slice>()) {
    if (!std::ranges::all_of(slice->ranges, [](const auto& range) { return range.start.is_constant(); })) return true;
  }
  const auto has_symbolic_padding = [](const Window& window) {
    return std::ranges::any_of(window, [](const WindowAxis& axis) { return !axis.pad_before.is_constant(); });
  };
  if (const auto* pool = node.as<op::Pool>(); pool && has_symbolic_padding(pool->window)) return true;
  if (const auto* conv = node.as<op::Convolution>(); conv && has_symbolic_padding(conv->window)) return true;
  if (const auto* pad = node.as<op::Pad>(); pad && !is_static(pad->before)) return true;
  return std::ranges::any_of(node.types, [](const TensorType& type) { return !is_static(type.shape); }) ||
         std::ranges::any_of(node.regions,
                             [](const Graph& region) { return std::ranges::any_of(region.nodes, is_symbolic); });
}

std::vector<int> Graph::use_counts() const {
  std::vector<int> counts(nodes.size());
  for (const Node& node : nodes) {
    for (const Ref operand : node.operands) ++counts[operand.node];
  }
  for (const Ref result : results) ++counts[result.node];
  return counts;
}

bool Guard::holds(std::span<const int64_t> symbols) const {
  const int64_t a = left.evaluate(symbols);
  const int64_t b = right.evaluate(symbols);
  return kind == Kind::kEqual ? a == b : a <= b;
}

}  // namespace pumice
