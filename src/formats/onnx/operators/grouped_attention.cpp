// Microsoft's GroupQueryAttention.
//
// Each sequence of a batch has its own length, and the cache may be longer than all of them. New keys and values go
// where their sequence ends, so the cache is extended if it has to be, and then written by index.
#include "formats/onnx/operators/grouped_attention.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "graph/composites/attention.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

enum Input : uint8_t {
  kQuery,
  kKey,
  kValue,
  kPastKey,
  kPastValue,
  kLastPlaces,
  kTotal,
  kCosines,
  kSines,
  kPositions,
  kBias,
  kSinks,
  kFirstUnsupported
};

// Queries, keys and values, with heads. They may come side by side in the first input.
std::vector<Value> read_projections(const Call& call) {
  const int64_t heads = call.integer("num_heads");
  const int64_t shared = call.integer("kv_num_heads");
  require<ModelError>(heads > 0 && shared > 0 && heads < kMaxElements && shared <= heads,
                      "there are {} query heads and {} heads of keys and values", heads, shared);
  if (call.has(kKey))
    return {split_heads(call[kQuery], heads), split_heads(call[kKey], shared), split_heads(call[kValue], shared)};
  const Size depth = floor_div(call.ranked(kQuery, 3).size(2), heads + 2 * shared);
  const std::vector<Value> parts = split(call[kQuery], 2, {heads * depth, shared * depth, shared * depth});
  return {split_heads(parts[0], heads), split_heads(parts[1], shared), split_heads(parts[2], shared)};
}

// [batch, length]: where each new token lies in its sequence. A first prompt is padded at its end, and starts at 0.
Value find_places(const Call& call, const Size& length, const Size& total) {
  Builder& builder = call.builder();
  const Value last = cast(call[kLastPlaces], DType::kI32);
  const Value count = index_scalar(builder, length);
  const Value starts = select(equal(count, index_scalar(builder, total)), 0, last + 1 - count);
  return reshape(starts, {element_count(last.shape()), 1}) + builder.iota(length);
}

Value write_into(std::optional<Value> past, Value recent, Value places, const Size& total) {
  Shape added = recent.shape();
  added[2] = past ? max(total - past->size(2), 0) : total;
  const Value zeros = broadcast_to(scalar_like(recent, 0), added);
  return scatter(past ? concat({*past, zeros}, 2) : zeros, unsqueeze(places, {1, 3}), recent, 2);
}

// A sink is one more score in each row, which takes its share of the weight and has no value.
Value weigh(const Call& call, Value scores) {
  if (!call.has(kSinks) && call.integer("smooth_softmax", 0) != 1) return softmax(scores, {-1});
  Shape column = scores.shape();
  column.back() = 1;
  const Value sinks = call.has(kSinks) ? along_axis(call.ranked(kSinks, 1), 1, 4) : scalar_like(scores, 0);
  return slice(softmax(concat({scores, broadcast_to(sinks, column)}, 3), {-1}), 3, {0, scores.size(3), 1});
}

void require_supported_options(const Call& call) {
  require<UnsupportedError>(!call.is_used(3), "the qk output is not supported");
  require<UnsupportedError>(call.flag("causal", true), "causal=0 is not supported");
  require<UnsupportedError>(!call.flag("sliding_window_cache"), "sliding_window_cache is not supported");
  for (const std::string_view name : {"k_quant_type", "v_quant_type"}) call.choice(name, {"NONE"});
  for (size_t index = kFirstUnsupported; index < call.items().size(); ++index) {
    require<UnsupportedError>(!call.has(index),
                              "input {} is given, but scales of the cache, norms and query_seqlens are not supported",
                              index);
  }
}

}  // namespace

Items group_query_attention(const Call& call) {
  require_supported_options(call);
  require<ModelError>(call.has(kPastKey) == call.has(kPastValue), "past keys and past values must be given together");
  std::vector<Value> parts = read_projections(call);
  const Size length = parts[0].size(2);
  const Size total = call.size(kTotal);
  const auto past = [&](Input input) { return call.has(input) ? std::optional(call.ranked(input, 4)) : std::nullopt; };
  const Size past_length = call.has(kPastKey) ? call.ranked(kPastKey, 4).size(2) : 0;
  require<ModelError>(
      call.builder().assume_at_most(total, past_length + length) && call.builder().assume_at_most(length, total),
      "{} cached and {} new tokens cannot make a total of {}", past_length, length, total);
  const Value places = find_places(call, length, total);

  if (call.flag("do_rotary")) {
    const Value angles = call.has(kPositions) ? call.ranked(kPositions, 2) : places;
    const auto factors = [&](Input table) { return unsqueeze(gather(call.ranked(table, 2), angles, 0), {1}); };
    for (const size_t i : {0, 1})
      parts[i] = rotate_pairs(parts[i], factors(kCosines), factors(kSines), call.flag("rotary_interleaved"));
  }
  const Value keys = write_into(past(kPastKey), parts[1], places, total);
  const Value values = write_into(past(kPastValue), parts[2], places, total);
  const auto in_use = [&](Value x, int axis) { return slice(x, axis, {0, total, 1}); };

  const double scale = call.real("scale", 0);
  Value scores = attention_scores(parts[0], in_use(keys, 2), scale == 0 ? std::nullopt : std::optional(scale));
  if (const double cap = call.real("softcap", 0); cap > 0) scores = tanh(scores / cap) * cap;
  if (call.has(kBias)) {
    require<ModelError>(call.builder().assume_at_most(total, call.ranked(kBias, 4).size(3)),
                        "the bias is shorter than the keys");
    scores = scores + in_use(call[kBias], 3);
  }
  const Value distances = unsqueeze(places, {1, 3}) - positions(scores, 3);
  Value is_seen = distances >= 0;
  if (const int64_t window = call.integer("local_window_size", -1); window > 0)
    is_seen = is_seen & (distances < static_cast<double>(std::min(window, kMaxElements)));
  return {merge_heads(attend(weigh(call, mask_scores(scores, is_seen)), in_use(values, 2))), keys, values};
}

}  // namespace pumice::onnx
