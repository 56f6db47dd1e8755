// The intermediate representation: functions, each a graph of primitives.
#include "graph/graph.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/visit.hpp"
#include "graph/host_function.hpp"

namespace pumice {

void for_each_size(const Node& node, const std::function<void(const Size&)>& visit) {
  const auto visit_all = [&](std::span<const Size> sizes) { std::ranges::for_each(sizes, std::cref(visit)); };
  const auto visit_padding = [&](const Window& window) {
    for (const WindowAxis& axis : window) visit_all(std::array{axis.pad_before, axis.pad_after});
  };
  // The other attributes that are sizes stand in the node's types too.
  match(
      node.primitive, [&](const op::Sizes& sizes) { visit_all(sizes.values); },
      [&](const op::Slice& slice) { std::ranges::for_each(slice.ranges, std::cref(visit), &op::Slice::Range::start); },
      [&](const op::Pad& pad) { visit_all(pad.before); }, [&](const op::Pool& pool) { visit_padding(pool.window); },
      [&](const op::Convolution& convolution) { visit_padding(convolution.window); },
      [&](const op::Attention& attention) { visit(attention.offset); }, [](const auto&) {});
  for (const TensorType& type : node.types) visit_all(type.shape);
  for (const Graph& region : node.regions) {
    for (const Node& inner : region.nodes) for_each_size(inner, visit);
  }
}

bool calls_host(const Node& node) {
  const auto has_callback = [](const Graph& region) { return std::ranges::any_of(region.nodes, calls_host); };
  return node.as<op::Callback>() || std::ranges::any_of(node.regions, has_callback);
}

bool is_symbolic(const Node& node) {
  bool is_found = node.as<op::Seed>() || calls_host(node);
  for_each_size(node, [&](const Size& size) { is_found = is_found || !size.is_constant(); });
  return is_found;
}

std::vector<int> Graph::use_counts() const {
  std::vector<int> counts(nodes.size());
  for (const Node& node : nodes) {
    for (const Ref operand : node.operands) ++counts[operand.node];
  }
  for (const Ref result : results) ++counts[result.node];
  return counts;
}

std::string format_as(const Guard& guard) {
  if (guard.kind == Guard::Kind::kBroadcasts) return fmt::format("{} broadcasts to {}", guard.left, guard.right);
  return fmt::format("{} {} {}", guard.left, guard.kind == Guard::Kind::kEqual ? "==" : "<=", guard.right);
}

bool Guard::holds(std::span<const int64_t> symbols) const {
  const int64_t a = left.evaluate(symbols);
  const int64_t b = right.evaluate(symbols);
  if (kind == Kind::kBroadcasts) return a == 1 || a == b;
  return kind == Kind::kEqual ? a == b : a <= b;
}

Size Choice::symbol(size_t position) const {
  const bool is_broadcast = kind == Kind::kBroadcast;
  const Interval a = (is_broadcast ? left : likely).bounds();
  const Interval b = (is_broadcast ? right : otherwise).bounds();
  Interval range{std::min(a.low, b.low), std::max(a.high, b.high)};
  if (!is_broadcast && likely == left && otherwise == right) range.high = std::min(a.high, b.high);  // a minimum
  if (!is_broadcast && likely == right && otherwise == left) range.low = std::max(a.low, b.low);     // a maximum
  return Size::symbol_in(-1 - static_cast<int>(position), range);
}

}  // namespace pumice
