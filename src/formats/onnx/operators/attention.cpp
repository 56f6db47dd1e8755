// Attention and rotary embeddings.
#include "graph/composites/attention.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "formats/onnx/operators/grouped_attention.hpp"
#include "formats/onnx/scope.hpp"
#include "graph/composites/indexing.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

// Microsoft's operators write 0 for the default.
std::optional<double> scale(const Call& call) {
  const double given = call.real("scale", 0);
  return given == 0 ? std::nullopt : std::optional(given);
}

Value after(std::optional<Value> past, Value recent) { return past ? concat({*past, recent}, 2) : recent; }

// A count for each sequence of the batch, in a form that broadcasts to its scores.
Value per_sequence(Value counts) { return along_axis(cast(clamp(counts, 0, kMaxElements), DType::kI32), 0, 4); }

// A mask may be shorter than the keys, and hides those that it leaves out.
Value covering_keys(Value mask, const Size& keys) {
  Builder& builder = mask.builder();
  if (mask.rank() == 0 || mask.size(-1) == 1 || builder.guess_equal(mask.size(-1), keys)) return mask;
  // An open width may yet be 1, which broadcasts.
  const Size width = mask.size(-1);
  const Size is_one = 1 - min(max(width - 1, 1 - width), 1);
  Shape shape = mask.shape();
  shape.back() = builder.choose(keys, width, width, width + is_one * (keys - width));
  mask = broadcast_to(mask, shape);
  Shape after(mask.rank(), 0);
  after.back() = builder.choose(keys, width, 0, keys - shape.back());
  return pad(mask, Shape(mask.rank(), 0), after, scalar_like(mask, mask.dtype() == DType::kBool ? 0 : -INFINITY));
}

// How far a window reaches to one side, if it has an end there.
std::optional<int64_t> window_reach(const Call& call, std::string_view name) {
  const int64_t size = call.integer(name, -1);
  require<ModelError>(size >= -1, "{} is {}, but must be -1 or more", name, size);
  return size < 0 ? std::nullopt : std::optional(size);
}

AttentionOptions attention_options(const Call& call, Value queries, Value keys) {
  AttentionOptions options{.softcap = call.real("softcap", 0),
                           .keys_before = window_reach(call, "left_window_size"),
                           .keys_after = window_reach(call, "right_window_size"),
                           .zero_masked_rows = true};
  if (call.attribute("scale")) options.scale = call.real("scale");
  if (call.flag("is_causal")) options.keys_after = 0;
  if (call.has(6)) options.lengths = per_sequence(call.ranked(6, 1));
  // The queries follow the past, or else end where the valid keys do.
  if (call.has(4)) {
    options.offset = call[4].size(2);
  } else if (options.lengths) {
    options.offset = -queries.size(2);
    options.offsets = options.lengths;
  }
  if (call.has(3) && call[3].dtype() == DType::kBool) {
    options.mask = covering_keys(call[3], keys.size(2));
  } else if (call.has(3)) {
    options.bias = covering_keys(cast(call[3], queries.dtype()), keys.size(2));
  }
  return options;
}

Items standard_attention(const Call& call) {
  const bool has_heads = call[0].rank() == 4;
  const auto heads = [&](size_t index, std::string_view count) {
    return has_heads ? call.ranked(index, 4) : split_heads(call[index], call.integer(count));
  };
  require<ModelError>(call.has(4) == call.has(5), "past keys and past values must be given together");
  const Value queries = heads(0, "q_num_heads");
  const Value keys = after(call.optional(4), heads(1, "kv_num_heads"));
  const Value values = after(call.optional(5), heads(2, "kv_num_heads"));

  const AttentionOptions options = attention_options(call, queries, keys);
  const auto as_given = [&](Value y) { return has_heads ? y : merge_heads(y); };
  if (!call.is_used(3)) return {as_given(attention(queries, keys, values, options)), keys, values};

  const int64_t stage = call.integer("qk_matmul_output_mode", 0);
  require<ModelError>(stage >= 0 && stage <= 3, "qk_matmul_output_mode is {}, but must be 0 to 3", stage);
  const auto [scaled, capped, logits, weights, y] = attention_stages(queries, keys, values, options);
  return {as_given(y), keys, values, cast(std::array{scaled, capped, logits, weights}[stage], queries.dtype())};
}

// Subgraphs may rewrite the scores before the softmax, and the weights after it.
Value flex_attention(const Call& call) {
  const Value queries = call.ranked(0, 4);
  const Value values = call.ranked(2, 4);
  AttentionOptions options;
  if (call.attribute("scale")) options.scale = call.real("scale");
  if (!call.attribute("score_mod") && !call.attribute("prob_mod"))
    return attention(queries, call.ranked(1, 4), values, options);

  const auto modified = [&](Value x, std::string_view name) {
    if (!call.attribute(name)) return x;
    const Items results = call.scope().inner(call.builder()).lower(call.graph(name), {x});
    require<ModelError>(results.size() == 1, "{} gives {} values, but must give 1", name, results.size());
    return broadcast_to(tensor_of(results[0], name), x.shape());
  };
  const Value scaled = attention_stages(queries, call.ranked(1, 4), values, options).scaled;
  const Value scores = modified(cast(scaled, call.dtype("softmax_precision", scaled.dtype())), "score_mod");
  const Value weights = cast(modified(softmax(scores, {-1}), "prob_mod"), values.dtype());
  return matmul(weights, repeat_each(values, 1, floor_div(queries.size(1), values.size(1))));
}

// A padding mask is [batch] lengths, or is 1 where a key is not padding. Microsoft's operators add a finite penalty to
// the scores of padding. One as low as the default hides those keys, except from a query that has no others.
void hide_padding(const Call& call, Value queries, Value keys, Value padding, AttentionOptions& options) {
  constexpr double kDefaultPenalty = -10000;
  const double penalty = std::max<double>(call.real("mask_filter_value", kDefaultPenalty),
                                          queries.dtype() == DType::kF16 ? -kLargestF16 : -INFINITY);
  const bool is_lengths = padding.rank() == 1 && padding.size(0) == queries.size(0);
  require<UnsupportedError>(is_lengths || padding.rank() == 2 || padding.rank() == 3,
                            "a padding mask of the form {} is not supported", padding.type());
  if (is_lengths && penalty <= kDefaultPenalty) {
    const Value lengths = per_sequence(padding);
    options.lengths = select(equal(lengths, 0), index_scalar(call.builder(), keys.size(2)), lengths);
    return;
  }
  const Value is_real = is_lengths ? call.builder().iota(keys.size(2)) < per_sequence(padding)
                                   : unsqueeze(padding, axis_range(1, 5 - padding.rank())) > 0;
  if (penalty > kDefaultPenalty) {
    const Value penalties = select(is_real, scalar_like(widen(queries), 0), penalty);
    options.bias = options.bias ? widen(*options.bias) + penalties : penalties;
    return;
  }
  AttentionOptions unpadded = options;
  unpadded.mask = is_real;
  unpadded.bias.reset();
  options.mask = is_real | ~sees_any_key(queries, keys, unpadded);
}

// What Microsoft's two attention operators share.
Value contrib_attention(const Call& call, Value queries, Value keys, Value values, std::optional<Value> padding,
                        std::optional<Value> bias) {
  AttentionOptions options{.scale = scale(call), .offset = keys.size(2) - queries.size(2), .bias = bias};
  if (call.flag("unidirectional")) options.keys_after = 0;
  if (padding) hide_padding(call, queries, keys, *padding, options);
  return merge_heads(attention(queries, keys, values, options));
}

// `projected` has the queries, keys and values side by side. The others are the places of inputs.
Items self_attention(const Call& call, Value projected, size_t padding, size_t past, std::optional<Value> bias) {
  require<UnsupportedError>(!call.flag("do_rotary") && !call.flag("past_present_share_buffer"),
                            "do_rotary and past_present_share_buffer are not supported");
  std::vector<Value> parts = call.attribute("qkv_hidden_sizes")
                                 ? split(projected, 2, to_shape(call.integers("qkv_hidden_sizes")))
                                 : split_evenly(projected, 2, 3);
  require<ModelError>(parts.size() == 3, "qkv_hidden_sizes must have 3 values");
  for (Value& part : parts) part = split_heads(part, call.integer("num_heads"));
  if (call.has(past)) {
    for (const int i : {0, 1}) parts[1 + i] = after(take(call.ranked(past, 5), 0, i), parts[1 + i]);
  }
  Items results{contrib_attention(call, parts[0], parts[1], parts[2], call.optional(padding), bias)};
  if (call.is_used(1)) results.emplace_back(stack({parts[1], parts[2]}, 0));
  return results;
}

Items projected_attention(const Call& call) {
  const Value product = matmul(call.ranked(0, 3), call.ranked(1, 2));
  return self_attention(call, call.has(2) ? product + call[2] : product, 3, 4, call.optional(5));
}

// The inputs are (x, weights, bias, the scales of x and of the weights, padding, their zero points, past).
Items quantized_attention(const Call& call) {
  const auto zero_point = [&](size_t index) { return call.has(index) ? call.item(index) : Item(); };
  const Items product{call.ranked(0, 3), call.ranked(1, 2), call[3], call[4], zero_point(6), zero_point(7), call[2]};
  return self_attention(call, lower_as("com.microsoft.MatMulIntegerToFloat", call, product), 5, 8, {});
}

// Queries, keys or values. The first input may hold all three, or the second two, as [batch, length, heads, part,
// head size].
Value unpacked(const Call& call, size_t index) {
  const size_t source = !call.has(1) ? 0 : !call.has(2) ? std::min<size_t>(index, 1) : index;
  if (call[source].rank() != 5) return call[index];
  require<ModelError>(call[source].size(3) == static_cast<int64_t>(3 - source),
                      "input {} is {}, but must pack {} tensors", source, call[source].type(), 3 - source);
  return merge_axes(take(call[source], 3, static_cast<int64_t>(index - source)), 2, 4);
}

Items multi_head_attention(const Call& call) {
  require<UnsupportedError>(!call.has(8) && !call.has(9) && !call.is_used(3),
                            "a shared past buffer and the qk output are not supported");
  std::vector<Value> parts;
  Size start = 0;
  for (size_t index = 0; index < 3; ++index) {
    Value part = unpacked(call, index);
    if (part.rank() != 4) {  // Keys and values that already have heads already have their bias.
      if (call.has(3)) part = part + slice(call.ranked(3, 1), 0, {start, part.size(-1), 1});
      part = split_heads(part, call.integer("num_heads"));
    }
    start = start + part.size(1) * part.size(3);
    parts.push_back(index == 0 ? part : after(call.optional(5 + index), part));
  }
  return {contrib_attention(call, parts[0], parts[1], parts[2], call.optional(4), call.optional(5)), parts[1],
          parts[2]};
}

// The cosines and sines are [batch, length, pairs].
Value rotate_heads(const Call& call, Value cosines, Value sines, const Size& heads) {
  const Value x = call[0];
  const Value with_heads = x.rank() == 4 ? x : split_axis(call.ranked(0, 3), 2, {heads, floor_div(x.size(2), heads)});
  const int64_t width = call.integer("rotary_embedding_dim", 0);
  const Size pairs = floor_div(width == 0 ? with_heads.size(3) : width, 2);
  const auto per_head = [&](Value factors) {
    require<ModelError>(call.builder().assume_at_most(pairs, factors.size(-1)), "there are {} angles for {} pairs",
                        factors.size(-1), pairs);
    return unsqueeze(slice(factors, -1, {0, pairs, 1}), {x.rank() == 4 ? 1 : 2});
  };
  return reshape(rotate_pairs(with_heads, per_head(cosines), per_head(sines), call.flag("interleaved")), x.shape());
}

Value rotary_embedding(const Call& call) {
  const auto factors = [&](size_t index) {
    return call.has(3) ? gather(call.ranked(index, 2), call.ranked(3, 2), 0) : call.ranked(index, 3);
  };
  return rotate_heads(call, factors(1), factors(2), call.integer("num_heads", 0));
}

Value contrib_rotary_embedding(const Call& call) {
  require<UnsupportedError>(!call.flag("is_packed_batching") && call.real("scale", 1) == 1,
                            "packed batches and a scale are not supported");
  const Value x = call[0];
  Value places = call[1];
  if (places.rank() < 2) places = with_rank(call.scalar(1) + cast(call.builder().iota(x.size(-2)), places.dtype()), 2);
  const Value cosines = gather(call.ranked(2, 2), places, 0);
  const int64_t heads = call.integer("num_heads", 0);
  return rotate_heads(call, cosines, gather(call.ranked(3, 2), places, 0),
                      heads > 0 ? heads : floor_div(x.size(-1), 2 * cosines.size(-1)));
}

constexpr Operator kOperators[] = {
    {"Attention", 7, standard_attention},
    {"RotaryEmbedding", 4, rotary_embedding},
    {"ai.onnx.preview.FlexAttention", 3, flex_attention},
    {"com.microsoft.Attention", 7, projected_attention,
     "no rotation or shared past buffer; a mask of lengths, or of 2 or 3 axes"},
    {"com.microsoft.GroupQueryAttention", 17, group_query_attention,
     "causal only; no qk output, norms, query_seqlens, or quantised or windowed cache"},
    {"com.microsoft.MultiHeadAttention", 10, multi_head_attention,
     "no shared past buffer or qk output; a mask of lengths, or of 2 or 3 axes"},
    {"com.microsoft.QAttention", 9, quantized_attention, "as com.microsoft.Attention"},
    {"com.microsoft.RotaryEmbedding", 4, contrib_rotary_embedding, "no packed batches or scale"},
};

}  // namespace

OperatorSection attention_operators() { return {"Attention", kOperators}; }

}  // namespace pumice::onnx
