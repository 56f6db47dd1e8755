// Mixtures of experts: each token is multiplied by the weights of the few experts that it chooses.
#pragma once

#include <functional>

#include "graph/operators.hpp"

namespace pumice {

/// Tokens in tiles of one size, each with one expert. All are i32. The rows that an expert's last tile has left over
/// read token 0.
struct ExpertTiles {
  Value experts;  ///< [tiles], and one past the last expert for a tile that is not needed.
  Value tokens;   ///< [tiles, rows]
  Value rows;     ///< For each choice, its place among the rows of all tiles.
};
/// `choices` is [tokens, choices]. There must be enough tiles for any choices. One that names no expert fails the run.
ExpertTiles sort_into_tiles(Value choices, const Size& experts, const Size& tiles, const Size& tile_rows);

/// [n, rows, K] times the weights [experts, N, K] that the i32 `experts` [n] name, as [n, rows, N]. Back ends read
/// those weights where they lie.
Value expert_matmul(Value x, Value weights, Value experts);

enum class ExpertRows : uint8_t {
  kOneEach,  ///< Each choice is a mat-vec of its own, which suits a few tokens.
  kTiled,    ///< The choices are sorted, so that many tokens make GEMMs.
};

/// [tokens, K] and i32 [tokens, choices] -> [tokens, choices, N]. `apply` takes [n, rows, K] and the expert of each of
/// the n, and gives [n, rows, N].
Value apply_chosen_experts(Value x, Value choices, int64_t experts, ExpertRows layout,
                           const std::function<Value(Value rows, Value experts)>& apply);

}  // namespace pumice
