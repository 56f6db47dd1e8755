// The parts of attention, spelled out.
#include "graph/composites/attention.hpp"

#include <cmath>

#include "base/check.hpp"
#include "graph/composites/indexing.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

Value with_heads(Value x, const Size& heads) {
  const Size group = floor_div(heads, x.size(1));
  require<ModelError>(x.builder().assume_equal(group * x.size(1), heads),
                      "{} query heads cannot share {} heads of keys and values", heads, x.size(1));
  return repeat_each(x, 1, group);
}

}  // namespace

Value split_heads(Value x, const Size& heads) {
  require<ModelError>(x.rank() == 3 && is_at_most(1, heads), "{} cannot be split into {} heads", x.type(), heads);
  return swap_axes(split_axis(x, 2, {heads, floor_div(x.size(2), heads)}), 1, 2);
}

Value merge_heads(Value x) { return merge_axes(swap_axes(x, 1, 2), 2, 4); }

Value attention_scores(Value queries, Value keys, std::optional<double> scale) {
  if (!scale) scale = 1 / std::sqrt(Builder::require_static(queries.size(-1)));
  return matmul(queries, swap_axes(with_heads(keys, queries.size(1)), -1, -2)) * *scale;
}

Value attend(Value probabilities, Value values) {
  return matmul(probabilities, with_heads(values, probabilities.size(1)));
}

Value causal_mask(Value scores, const Size& past) {
  return diagonal_offsets(scores) <= index_scalar(scores.builder(), past);
}

Value mask_scores(Value scores, Value is_seen) {
  return select(broadcast_to(is_seen, scores.shape()), scores, -INFINITY);
}

Value sees_any_key(Value is_seen) {
  return is_seen.rank() == 0 ? is_seen : reduce(ScalarOp::kMax, cast(is_seen, DType::kI32), {-1}) > 0;
}

Value rotate_pairs(Value x, Value cosines, Value sines, bool interleaved) {
  const Size& pairs = cosines.size(-1);
  const std::vector<Value> parts = split(x, -1, {2 * pairs, x.size(-1) - 2 * pairs});
  // A pair gets an axis of its own, along which a reversal finds each element's partner. That keeps it one kernel.
  const int axis = interleaved ? x.rank() : x.rank() - 1;
  const Value paired = split_axis(parts[0], -1, interleaved ? Shape{pairs, 2} : Shape{2, pairs});
  const auto per_pair = [&](Value factors) { return unsqueeze(with_rank(factors, x.rank()), {axis}); };
  const Value turned = reverse(paired, axis) * per_pair(sines);
  const Value sum = paired * per_pair(cosines) + select(equal(positions(paired, axis), 0), -turned, turned);
  const Value rotated = reshape(sum, parts[0].shape());
  return parts[1].size(-1) == 0 ? rotated : concat({rotated, parts[1]}, -1);
}

}  // namespace pumice
