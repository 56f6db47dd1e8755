// The axes that a reshape splits its operand into, and then merges.
#include "passes/common_axes.hpp"

#include <algorithm>

namespace pumice::passes {

Axes CommonAxes::order_before(const Axes& permutation) const {
  Axes order;
  for (const Axes& parts : permuted(of_first, inverse(permutation)))
    order.insert(order.end(), parts.begin(), parts.end());
  return order;
}

bool CommonAxes::lie_together(const Axes& permutation) const {
  const Axes order = order_before(permutation);
  return std::ranges::all_of(
      of_second, [&](const Axes& parts) { return parts.empty() || !std::ranges::search(order, parts).empty(); });
}

std::optional<CommonAxes> common_axes(Shape first, Shape second) {
  if (element_count(first) == 0 || element_count(first) != element_count(second)) return std::nullopt;
  CommonAxes common{{}, std::vector<Axes>(first.size()), std::vector<Axes>(second.size())};
  const auto next_of = [](Shape& shape) {
    return std::ranges::find_if(shape, [](const Size& size) { return size != 1; });
  };
  while (true) {
    const auto a = next_of(first);
    const auto b = next_of(second);
    if (a == first.end() || b == second.end()) return common;
    const Size part = exact_div(*b, *a) ? *a : *b;
    const std::optional<Size> rest_of_a = exact_div(*a, part);
    const std::optional<Size> rest_of_b = exact_div(*b, part);
    if (!rest_of_a || !rest_of_b || common.shape.size() == kMaxRank) return std::nullopt;
    common.of_first[a - first.begin()].push_back(static_cast<int>(common.shape.size()));
    common.of_second[b - second.begin()].push_back(static_cast<int>(common.shape.size()));
    common.shape.push_back(part);
    *a = *rest_of_a;
    *b = *rest_of_b;
  }
}

}  // namespace pumice::passes
