// The parts of attention, spelled out. A pass raises them to one primitive.
#pragma once

#include <optional>

#include "graph/operators.hpp"

namespace pumice {

/// [batch, length, heads * depth] -> [batch, heads, length, depth]
Value split_heads(Value x, const Size& heads);
Value merge_heads(Value x);

// Keys and values may have fewer heads than the queries. Neighbouring query heads then share one.

/// [batch, heads, queries, keys]. The default scale is 1 / sqrt(depth).
Value attention_scores(Value queries, Value keys, std::optional<double> scale);
Value attend(Value probabilities, Value values);

/// For [queries, keys]: whether a key is not later than the query, when `past` keys come before the first query.
Value causal_mask(Value scores, const Size& past);
/// Gives the other keys no weight, whatever their scores are.
Value mask_scores(Value scores, Value is_seen);
/// For each row of a mask, whether it sees any key. The softmax of one that does not is NaN.
Value sees_any_key(Value is_seen);

/// Rotates pairs of elements on the last axis: neighbours if `interleaved`, and else one from each half of the part
/// that is rotated. There is a cosine and a sine for each pair; elements beyond the pairs stay.
Value rotate_pairs(Value x, Value cosines, Value sines, bool interleaved);

}  // namespace pumice
