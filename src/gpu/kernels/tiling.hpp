// Choosing how a GEMM is cut up, from its sizes and the device's.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "gpu/kernels/gemm.hpp"

namespace pumice::gpu {

struct GemmSizes {
  int64_t batch = 1;
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t k_extent = 1;
  bool gathers = false;   ///< The left operand is a convolution's windows.
  bool has_taps = false;  ///< Those have several taps.
  bool gathers_singly = false;
  bool is_exact = false;  ///< The operands are bytes, and the results integers.
  int max_splits = 1;
  int epilogue_cost = 0;  ///< For each result, in instructions.
  int siblings = 1;       ///< GEMMs like it that run at the same time, with itself.
};

/// An epilogue is rolled into a loop if a thread has more results than this and, for some kernels, if they cost more
/// than this in all. Otherwise it would not fit the instruction cache.
inline constexpr int kMaxUnrolledResults = 32;
inline constexpr int kMaxUnrolledCost = 1000;

struct Tiling {
  TilePartition partition;
  int k_units = 1;             ///< The length of a K tile, in units.
  int stages = 1;              ///< K tiles in shared memory. A second saves one of the two barriers for each K tile.
  int in_flight = 1;           ///< K tiles whose loads have started. More of them hide more latency.
  int splits = 1;              ///< Workgroups that share a tile's K (split-K). A second launch adds their sums.
  bool keeps_results = false;  ///< Each thread runs the epilogue on its own sums, which skip shared memory.

  int tile_k(const Engine& engine) const { return k_units * engine.unit.k; }
  int threads(const Engine& engine) const { return partition.subtiles() * engine.subtile_threads; }
  /// The chunks of shared memory that the results need, if they go a band at a time or else all at once.
  int spill_length(const Engine& engine, bool at_once) const;
  /// Of a stage.
  int scales(const Engine& engine) const;
  bool operator==(const Tiling&) const = default;
};

double estimate_cycles(const Tiling& tiling, const GemmSizes& sizes, const Engine& engine, const Target& target);

/// The best first. Throws UnsupportedError if the device is too small for any.
std::vector<Tiling> rank_tilings(const GemmSizes& sizes, const Engine& engine, const Target& target);

std::string describe(const Tiling& tiling, const Engine& engine);

plan::Kernel generate_tiled_gemm(const Job& job, const GemmProblem& problem, const Engine& engine,
                                 const Tiling& tiling);

}  // namespace pumice::gpu
