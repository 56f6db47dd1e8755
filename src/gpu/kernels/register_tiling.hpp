// How the register GEMM is cut up, and the choice of that from its sizes and the device's.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "gpu/kernels/fragment_layout.hpp"
#include "gpu/kernels/gemm.hpp"
#include "gpu/kernels/tiling.hpp"

namespace pumice::gpu {

/// A *step* is the stretch of K that a lane group loads at once, a chunk for each lane. Each subtile is a subgroup.
/// Side 0 is the left operand.
struct RegisterTiling {
  TilePartition partition;
  std::array<bool, 2> is_staged = {};  ///< Whether a side passes through shared memory.
  int steps = 1;                       ///< Of each subgroup in a K tile.
  /// How far a staged K loop is unrolled. With 2, the loading and multiplying registers swap roles with no moves.
  int k_tiles_per_iteration = 2;
  int splits = 1;               ///< Workgroups that share a tile's K (split-K). A second launch adds their sums.
  bool rolls_epilogue = false;  ///< The epilogue is a loop over the bands, so that it fits the instruction cache.
  int joined_steps = 0;         ///< For quantised weights: see Feed::Order.

  int tile_k(const FragmentLayout& layout) const {
    return steps * partition.k_slices * layout.lanes * kFragmentTiles.per_chunk();
  }
  TileShape tile(const FragmentLayout& layout, int side) const;
  /// Results that a thread has side by side.
  int run(const FragmentLayout& layout) const;

  // In chunks of shared memory.
  int staged_length(const FragmentLayout& layout, int side) const {
    return is_staged.at(side) ? tile(layout, side).length() : 0;
  }
  int stage_length(const FragmentLayout& layout) const { return staged_length(layout, 0) + staged_length(layout, 1); }
  int shared_length(const FragmentLayout& layout, bool has_several_k_tiles) const;

  std::string describe(const FragmentLayout& layout) const;
  bool operator==(const RegisterTiling&) const = default;
};

/// The epilogue's loads that differ for every result, as a residual connection's do.
int count_residuals(const plan::Step& step);

/// The best first. There are none if the device is too small.
std::vector<RegisterTiling> rank_register_tilings(const Job& job, const GemmSizes& sizes);

/// Both operands must lie along K.
plan::Kernel generate_register_gemm(const Job& job, const GemmProblem& problem, const RegisterTiling& tiling);

}  // namespace pumice::gpu
