// Attention, which every front end reaches through `attention`, and rotary embeddings.
#include "graph/composites/attention.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/check.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/hidden_keys.hpp"

namespace pumice {
namespace {

// The attributes and operands of an op::Attention, before it is known whether kernels can take it. The extras have yet
// to be broadcast, and the two factors keep the precision that f64 needs.
struct AttentionParts {
  op::Attention op;
  double scale = 1;
  double softcap = 0;
  AttentionExtras<Value> extras = {};
};

Shape with_matrix(Shape shape, const Size& rows, const Size& columns) {
  shape.end()[-2] = rows;
  shape.back() = columns;
  return shape;
}

// The attributes that say which keys a query sees. Bounds that cannot hide a key are left out.
op::Attention attention_bounds(const Size& queries, const Size& keys, const AttentionOptions& options) {
  constexpr int64_t kUnbounded = op::Attention::kUnbounded;
  op::Attention op{.keys_before = std::min(options.keys_before.value_or(kUnbounded), kUnbounded),
                   .keys_after = std::min(options.keys_after.value_or(kUnbounded), kUnbounded)};
  require<ModelError>(op.keys_before >= 0 && op.keys_after >= 0, "a window of attention has a negative size");
  if (!options.offsets) {
    if (is_at_most(options.offset + queries - 1, op.keys_before)) op.keys_before = kUnbounded;
    if (is_at_most(keys - 1 - options.offset, op.keys_after)) op.keys_after = kUnbounded;
  }
  if (op.has_window()) op.offset = options.offset;
  return op;
}

AttentionParts attention_parts(Value q, Value k, const AttentionOptions& options) {
  AttentionParts parts{attention_bounds(q.size(-2), k.size(-2), options)};
  parts.scale =
      options.scale ? *options.scale : 1 / std::sqrt(std::max<int64_t>(1, Builder::require_static(q.size(-1))));
  parts.softcap = std::max(0.0, options.softcap);
  parts.op.scale = static_cast<float>(parts.scale);
  parts.op.softcap = static_cast<float>(parts.softcap);
  const DType wide = arithmetic_type(q.dtype());
  if (options.bias) parts.extras.bias = cast(*options.bias, wide);
  if (options.sinks) parts.extras.sinks = cast(*options.sinks, wide);
  if (parts.op.has_window()) parts.extras.offsets = options.offsets;
  parts.extras.lengths = options.lengths;
  parts.extras.mask = options.mask;
  parts.op.bias_first = options.bias && (options.mask || options.lengths || parts.op.has_window());
  return parts;
}

// Each query's position among the keys, as [..., queries, 1].
Value query_positions(Value q, const AttentionParts& parts) {
  const Value own = positions(q, -2) + index_scalar(q.builder(), parts.op.offset);
  return parts.extras.offsets ? own + *parts.extras.offsets : own;
}

// The mask and the bounds as one mask, or nothing where all keys are seen.
std::optional<Value> seen_keys(Value q, const Size& keys, const AttentionParts& parts) {
  std::optional<Value> is_seen = parts.extras.mask;
  const auto intersect = [&](Value mask) { is_seen = is_seen ? *is_seen & mask : mask; };
  const Value key = q.builder().iota(keys);
  if (parts.op.has_window()) {
    const Value ahead = key - query_positions(q, parts);
    if (parts.op.keys_before != op::Attention::kUnbounded)
      intersect(ahead >= -static_cast<double>(parts.op.keys_before));
    if (parts.op.keys_after != op::Attention::kUnbounded) intersect(ahead <= static_cast<double>(parts.op.keys_after));
  }
  if (parts.extras.lengths) intersect(key < *parts.extras.lengths);
  return is_seen;
}

// Nothing where each query is known to see a key.
std::optional<Value> has_keys(Value q, const Size& keys, const AttentionParts& parts) {
  const auto& [bias, mask, sinks, offsets, lengths] = parts.extras;
  if (bias || mask) {
    std::optional<Value> counts = seen_keys(q, keys, parts);
    if (bias) counts = counts ? *counts & ~equal(*bias, -INFINITY) : ~equal(*bias, -INFINITY);
    return counts->rank() == 0 ? *counts : reduce(ScalarOp::kMax, cast(*counts, DType::kI32), {-1}) > 0;
  }
  // Bounds alone leave each query a range of keys, so its ends tell.
  const op::Attention& op = parts.op;
  if (!offsets && !lengths && op.keys_before == op::Attention::kUnbounded && is_at_most(-op.keys_after, op.offset))
    return std::nullopt;
  const Value all = index_scalar(q.builder(), keys);
  const Value end = lengths ? minimum(*lengths, all) : all;
  if (!op.has_window()) return end > 0;
  const Value position = query_positions(q, parts);
  return (end > 0) & (position >= -static_cast<double>(op.keys_after)) &
         (maximum(position, 0) - static_cast<double>(op.keys_before) < end);
}

Value softmax_with_sinks(Value logits, std::optional<Value> sinks) {
  if (!sinks) return softmax(logits, {-1});
  const Value column = broadcast_to(*sinks, with_matrix(logits.shape(), logits.size(-2), 1));
  return slice(softmax(concat({logits, column}, -1), {-1}), -1, {0, logits.size(-1), 1});
}

// The values for each query head, with zeros for the keys that the bounds hide from all queries. A weight of 0 would
// not hide a NaN, and the unused part of a cache may hold anything.
Value visible_values(Value q, Value v, const AttentionParts& parts) {
  const op::Attention& op = parts.op;
  const auto& [bias, mask, sinks, offsets, lengths] = parts.extras;
  v = for_each_query_head(v, q);
  op::Attention with_lengths = op;
  with_lengths.has_lengths = lengths.has_value();
  if (!skips_hidden_keys(with_lengths, bias.has_value())) return v;

  const Value key = positions(v, -2);
  const Value offset = index_scalar(q.builder(), op.offset);
  const Value ahead = key - (offsets ? offset + *offsets : offset);  // of the first query
  const auto keep = [&](Value is_seen) { v = select(broadcast_to(is_seen, v.shape()), v, 0); };
  if (op.keys_before != op::Attention::kUnbounded) keep(ahead >= -static_cast<double>(op.keys_before));
  const bool reaches_last_key = !offsets && is_at_most(v.size(-2), op.offset + q.size(-2) + op.keys_after);
  if (op.keys_after != op::Attention::kUnbounded && !reaches_last_key)
    keep(ahead - index_scalar(q.builder(), q.size(-2)) < static_cast<double>(op.keys_after));
  if (lengths) keep(key < *lengths);
  return v;
}

AttentionStages spell_out_attention(Value q, Value k, Value v, const AttentionParts& parts) {
  const Value scaled = widen(matmul(q, swap_axes(for_each_query_head(k, q), -1, -2))) * parts.scale;
  const Value capped = parts.softcap > 0 ? tanh(scaled / parts.softcap) * parts.softcap : scaled;
  const auto biased = [&](Value x) {
    return parts.extras.bias ? x + broadcast_to(cast(*parts.extras.bias, x.dtype()), x.shape()) : x;
  };
  const std::optional<Value> is_seen = seen_keys(q, k.size(-2), parts);
  const auto selected = [&](Value x) {
    return is_seen ? select(broadcast_to(*is_seen, x.shape()), x, parts.op.fill) : x;
  };
  const Value logits = parts.op.bias_first ? selected(biased(capped)) : biased(selected(capped));
  Value weights = softmax_with_sinks(logits, parts.extras.sinks);
  if (parts.op.zero_nan_rows) weights = select(is_nan(weights), 0, weights);
  return {scaled, capped, logits, weights, matmul(cast(weights, v.dtype()), visible_values(q, v, parts))};
}

// As op::Attention gives them, in a row of `columns`.
Value spell_out_statistics(Value logits, const Size& columns) {
  const Value maxima = maximum(reduce(ScalarOp::kMax, logits, {-1}), std::numeric_limits<float>::lowest());
  const Value totals = reduce(ScalarOp::kAdd, exp(logits - maxima), {-1});
  return select(equal(logits.builder().iota(columns) & 1, 0), maxima, totals);
}

// Broadcasts the extras as the primitive wants them.
Value add_attention(Value q, Value k, Value v, AttentionParts parts) {
  auto& [bias, mask, sinks, offsets, lengths] = parts.extras;
  for (std::optional<Value>* extra : {&bias, &mask}) {
    if (*extra) *extra = broadcast_to(**extra, with_matrix(q.shape(), q.size(-2), k.size(-2)));
  }
  for (std::optional<Value>* extra : {&sinks, &offsets, &lengths}) {
    if (*extra) *extra = broadcast_to(**extra, with_matrix(q.shape(), 1, 1));
  }
  std::vector<Value> operands{q, k, v};
  parts.extras.append_to(parts.op, operands);
  return q.builder().add(parts.op, operands);
}

}  // namespace

Value for_each_query_head(Value x, Value q) {
  if (x.rank() < 3 || x.size(-3) == q.size(-3)) return x;
  const Size sharing = floor_div(q.size(-3), x.size(-3));
  require<ModelError>(x.builder().assume_equal(sharing * x.size(-3), q.size(-3)),
                      "{} query heads cannot share {} heads of keys and values", q.size(-3), x.size(-3));
  return repeat_each(x, -3, sharing);
}

void conform_attention_operands(Value& q, Value& k, Value& v) {
  Builder& builder = q.builder();
  for (const Value x : {q, k, v}) require_float(x);
  require<ModelError>(std::min({q.rank(), k.rank(), v.rank()}) >= 2 && builder.assume_equal(q.size(-1), k.size(-1)) &&
                          builder.assume_equal(k.size(-2), v.size(-2)),
                      "queries {}, keys {} and values {} do not fit together", q.type(), k.type(), v.type());
  const int rank = std::max({q.rank(), k.rank(), v.rank()});
  for (Value* x : {&q, &k, &v}) *x = with_rank(*x, rank);
  const auto batch_of = [&](Value x) { return sizes_between(x, 0, rank - 2); };
  if (rank > 2 && !q.size(-3).is_constant() && q.size(-3) != k.size(-3)) {  // one query head would broadcast
    const Size heads = builder.likely_max(q.size(-3), k.size(-3)) * builder.likely_min(1, min(q.size(-3), k.size(-3)));
    q = broadcast_to(q, joined(sizes_between(q, 0, rank - 3), {heads, q.size(-2), q.size(-1)}));
  }
  if (rank > 2 && q.size(-3) != 1 && (k.size(-3) != v.size(-3) || !exact_div(q.size(-3), k.size(-3)))) {
    k = for_each_query_head(k, q);
    v = for_each_query_head(v, q);
  }
  Shape shared = broadcast_shapes(builder, batch_of(k), batch_of(v));
  const bool is_grouped = rank > 2 && q.size(-3) != 1;
  const Size shared_heads = is_grouped ? std::exchange(shared.back(), q.size(-3)) : 1;
  const Shape batch = broadcast_shapes(builder, batch_of(q), shared);
  shared = batch;
  if (is_grouped && exact_div(batch.back(), shared_heads)) shared.back() = shared_heads;

  const Size head_size = q.size(-1).is_constant() ? q.size(-1) : k.size(-1);
  q = broadcast_to(q, joined(batch, {q.size(-2), head_size}));
  k = broadcast_to(k, joined(shared, {k.size(-2), head_size}));
  v = broadcast_to(v, joined(shared, {k.size(-2), v.size(-1)}));
}

bool is_fusable_attention(Value q, Value k, Value v) {
  return arithmetic_type(q.dtype()) == DType::kF32 && k.dtype() == q.dtype() && v.dtype() == q.dtype() &&
         is_fusable_head_size(q.size(-1)) && is_fusable_head_size(v.size(-1)) && k.size(-2) != 0 &&
         element_count(q.shape()) != 0;
}

Value split_heads(Value x, const Size& heads) {
  require<ModelError>(x.rank() == 3 && is_at_most(1, heads), "{} cannot be split into {} heads", x.type(), heads);
  return swap_axes(split_axis(x, 2, {heads, floor_div(x.size(2), heads)}), 1, 2);
}

Value merge_heads(Value x) { return merge_axes(swap_axes(x, 1, 2), 2, 4); }

Value attention(Value q, Value k, Value v, const AttentionOptions& options) {
  conform_attention_operands(q, k, v);
  if (!is_fusable_attention(q, k, v)) return attention_stages(q, k, v, options).result;
  const AttentionParts parts = attention_parts(q, k, options);
  const std::optional<Value> is_kept = options.zero_masked_rows ? has_keys(q, k.size(-2), parts) : std::nullopt;
  const Value result = add_attention(q, k, v, parts);
  return is_kept ? select(*is_kept, result, 0) : result;
}

AttentionStages attention_stages(Value q, Value k, Value v, const AttentionOptions& options) {
  conform_attention_operands(q, k, v);
  const AttentionParts parts = attention_parts(q, k, options);
  AttentionStages stages = spell_out_attention(q, k, v, parts);
  stages.result = cast(stages.result, q.dtype());
  if (const std::optional<Value> is_kept = options.zero_masked_rows ? has_keys(q, k.size(-2), parts) : std::nullopt) {
    stages.weights = select(*is_kept, stages.weights, 0);
    stages.result = select(*is_kept, stages.result, 0);
  }
  return stages;
}

AttentionStatistics attention_statistics(Value q, Value k, const AttentionOptions& options) {
  AttentionParts parts = attention_parts(q, k, options);
  parts.op.gives_statistics = true;
  // The kernels load some values all the same. The start of each key is in the cache already.
  constexpr int64_t kValues = 8;
  const Value v = is_at_most(kValues, k.size(-1))
                      ? slice(k, -1, {0, kValues, 1})
                      : broadcast_to(q.builder().scalar(k.dtype(), 0), with_matrix(k.shape(), k.size(-2), 2));
  const Value both = is_fusable_attention(q, k, v)
                         ? add_attention(q, k, v, parts)
                         : spell_out_statistics(spell_out_attention(widen(q), widen(k), widen(v), parts).logits, 2);
  const Value totals = slice(both, -1, {1, 1, 1});
  const Value is_blind = equal(totals, 0);
  return {select(is_blind, 0, slice(both, -1, {0, 1, 1})), select(is_blind, 0, 1 / totals)};
}

Value sees_any_key(Value q, Value k, const AttentionOptions& options) {
  const std::optional<Value> found = has_keys(q, k.size(-2), attention_parts(q, k, options));
  return found ? *found : q.builder().scalar(DType::kBool, 1);
}

Value expand_attention(const op::Attention& attention, std::span<const Value> operands) {
  const AttentionParts parts{attention, attention.scale, attention.softcap,
                             AttentionExtras<Value>::of(attention, operands)};
  const Value q = operands[0], k = operands[1], v = operands[2];
  if (!attention.gives_statistics) return spell_out_attention(q, k, v, parts).result;
  return spell_out_statistics(spell_out_attention(widen(q), widen(k), widen(v), parts).logits, v.size(-1));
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
