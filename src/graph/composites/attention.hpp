// Attention, which every front end reaches through `attention`, and rotary embeddings.
#pragma once

#include <optional>
#include <span>

#include "graph/operators.hpp"

namespace pumice {

/// [batch, length, heads * head size] -> [batch, heads, length, head size]
Value split_heads(Value x, const Size& heads);
Value merge_heads(Value x);

/// Whether op::Attention's kernels take this head size. They keep a query and its result in registers and shared
/// memory.
inline bool is_fusable_head_size(const Size& size) {
  constexpr int64_t kLargest = 256;
  return size.is_constant() && size != 0 && size.constant() <= kLargest;
}

/// The scores are cap(scale * q k^T) + bias. A key that the mask or a bound hides has no weight, whatever its score.
struct AttentionOptions {
  std::optional<double> scale = {};  ///< By default 1 / sqrt(head size).
  double softcap = 0;                ///< If positive, cap(x) is softcap * tanh(x / softcap), and else x.

  // Query i stands at position p = i + offset + offsets, and sees the keys from p - keys_before to p + keys_after.
  std::optional<int64_t> keys_before = {};
  std::optional<int64_t> keys_after = {};  ///< 0 makes it causal.
  Size offset = 0;

  // These broadcast to [batch..., heads, 1, 1].
  std::optional<Value> offsets = {};  ///< i32
  std::optional<Value> lengths = {};  ///< i32. The keys from there on are hidden.
  std::optional<Value> sinks = {};    ///< One more score in each row, which takes its share of weight and has no value.

  // These broadcast to [batch..., heads, queries, keys].
  std::optional<Value> mask = {};  ///< bool, true for the keys that are seen.
  std::optional<Value> bias = {};

  /// A query gives zeros, and not NaN, if each key is hidden from it or has a bias of minus infinity. A NaN among the
  /// scores of any other query still shows.
  bool zero_masked_rows = false;
};

/// softmax(scores) v, in the type of `q`, for q [batch..., heads, queries, d], k [batch..., shared heads, keys, d] and
/// v [batch..., shared heads, keys, e]. Neighbouring query heads share a head of keys and values, the other batch axes
/// broadcast, and plain matrices will do too. It is one op::Attention wherever kernels can take it.
Value attention(Value q, Value k, Value v, const AttentionOptions& options = {});

/// The first four are [batch..., heads, queries, keys], and widened (see `widen`).
struct AttentionStages {
  Value scaled;   ///< scale * q k^T
  Value capped;   ///< After the soft cap.
  Value logits;   ///< With the bias added, and minus infinity for hidden keys.
  Value weights;  ///< After the softmax.
  Value result;
};
/// The same in other primitives, for a caller that needs more than the result.
AttentionStages attention_stages(Value q, Value k, Value v, const AttentionOptions& options = {});

/// What gives attention's weights from its scores: exp(score - maximum) * factor. Both are [batch..., heads, queries,
/// 1], and widened. The factor is 0 for a query that sees no key.
struct AttentionStatistics {
  Value maxima;
  Value factors;
};
AttentionStatistics attention_statistics(Value q, Value k, const AttentionOptions& options);

/// Gives the three one batch, but for the heads of keys and values where those divide the queries' heads.
void conform_attention_operands(Value& q, Value& k, Value& v);
/// Repeats each head of keys or values for the query heads that share it.
Value for_each_query_head(Value x, Value q);
/// Whether these conforming operands suit the kernels.
bool is_fusable_attention(Value q, Value k, Value v);

/// Whether each query sees a key whose bias is not minus infinity. It broadcasts to [batch..., heads, queries, 1].
Value sees_any_key(Value q, Value k, const AttentionOptions& options);

/// What an op::Attention with these operands computes, in other primitives and in the type of the values.
Value expand_attention(const op::Attention& attention, std::span<const Value> operands);

/// Rotates pairs of elements on the last axis: neighbours if `interleaved`, and else one from each half of the part
/// that is rotated. There is a cosine and a sine for each pair; elements beyond the pairs stay.
Value rotate_pairs(Value x, Value cosines, Value sines, bool interleaved);

}  // namespace pumice
