// Microsoft's GroupQueryAttention.
//
// Each sequence of a batch has its own length, and the cache may be longer than all of them. New keys and values go
// where their sequence ends, so the cache is extended if it has to be, and then written by index.
#include "formats/onnx/operators/grouped_attention.hpp"

#include "base/check.hpp"
#include "graph/composites/attention.hpp"
#include "graph/composites/math.hpp"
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
  const Size head_size = floor_div(call.ranked(kQuery, 3).size(2), heads + 2 * shared);
  const std::vector<Value> parts = split(call[kQuery], 2, {heads * head_size, shared * head_size, shared * head_size});
  return {split_heads(parts[0], heads), split_heads(parts[1], shared), split_heads(parts[2], shared)};
}

// [batch, 1]: where each sequence's new tokens start. A first prompt is padded at its end, and starts at 0.
Value find_starts(const Call& call, const Size& length, const Size& total) {
  Builder& builder = call.builder();
  const Value last = cast(call[kLastPlaces], DType::kI32);
  const Value count = index_scalar(builder, length);
  const Value starts = select(equal(count, index_scalar(builder, total)), 0, last + 1 - count);
  return reshape(starts, {element_count(last.shape()), 1});
}

Value write_into(std::optional<Value> past, Value recent, Value places, const Size& total) {
  Shape added = recent.shape();
  added[2] = past ? max(total - past->size(2), 0) : total;
  const Value zeros = broadcast_to(scalar_like(recent, 0), added);
  return scatter(past ? concat({*past, zeros}, 2) : zeros, unsqueeze(places, {1, 3}), recent, 2);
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
  const Value starts = find_starts(call, length, total);
  const Value places = starts + call.builder().iota(length);

  if (call.flag("do_rotary")) {
    const Value angles = call.has(kPositions) ? call.ranked(kPositions, 2) : places;
    const auto factors = [&](Input table) { return unsqueeze(gather(call.ranked(table, 2), angles, 0), {1}); };
    for (const size_t i : {0, 1})
      parts[i] = rotate_pairs(parts[i], factors(kCosines), factors(kSines), call.flag("rotary_interleaved"));
  }
  const Value keys = write_into(past(kPastKey), parts[1], places, total);
  const Value values = write_into(past(kPastValue), parts[2], places, total);
  const auto in_use = [&](Value x, int axis) { return slice(x, axis, {0, total, 1}); };

  AttentionOptions options{.softcap = call.real("softcap", 0), .keys_after = 0, .offsets = along_axis(starts, 0, 4)};
  if (const double scale = call.real("scale", 0); scale != 0) options.scale = scale;
  if (const int64_t window = call.integer("local_window_size", -1); window > 0) options.keys_before = window - 1;
  if (call.has(kBias)) {
    require<ModelError>(call.builder().assume_at_most(total, call.ranked(kBias, 4).size(3)),
                        "the bias is shorter than the keys");
    options.bias = in_use(call[kBias], 3);
  }
  if (call.has(kSinks)) {
    options.sinks = along_axis(call.ranked(kSinks, 1), 1, 4);
  } else if (call.integer("smooth_softmax", 0) == 1) {
    options.sinks = scalar_like(parts[0], 0);
  }
  return {merge_heads(attention(parts[0], in_use(keys, 2), in_use(values, 2), options)), keys, values};
}

}  // namespace pumice::onnx
