// Shape arithmetic for front ends whose sizes are 32-bit integers.
#include "graph/composites/folding.hpp"

#include <algorithm>

#include "graph/fold_sizes.hpp"

namespace pumice {
namespace {

// A front end folds after each of its operators, so we need only look back through the nodes that one is made of.
constexpr int kMaxFoldingDepth = 8;

std::optional<Value> try_to_fold(Value x, int depth) {
  if (is_folded(x)) return x;
  if (depth == kMaxFoldingDepth || is_float(x.dtype()) || !x.node().regions.empty()) return std::nullopt;
  Builder& builder = x.builder();
  Node node = x.node();
  for (Ref& operand : node.operands) {
    const std::optional<Value> folded = try_to_fold({builder, operand}, depth + 1);
    if (!folded) return std::nullopt;
    operand = folded->ref();
  }
  std::optional<std::vector<Size>> sizes = fold_sizes(builder.graph(), node);
  const auto fits = [&](const Size& size) {
    return x.dtype() != DType::kI32 ||
           (builder.assume_at_most(INT32_MIN, size) && builder.assume_at_most(size, INT32_MAX));
  };
  const auto is_bounded = [](const Size& size) {  // or it may saturate, where a tensor's element would wrap
    return size.bounds().low > INT64_MIN && size.bounds().high < INT64_MAX;
  };
  if (!sizes || !std::ranges::all_of(*sizes, fits) ||
      (x.dtype() == DType::kI64 && !std::ranges::all_of(*sizes, is_bounded))) {
    return std::nullopt;
  }
  return builder.sizes(x.type(), std::move(*sizes));
}

}  // namespace

Value fold_without_overflow(Value x) {
  return x.builder().guessing() == Guessing::kAll ? x : try_to_fold(x, 0).value_or(x);
}

}  // namespace pumice
