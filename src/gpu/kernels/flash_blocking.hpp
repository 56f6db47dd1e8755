// How the flash attention kernel for any device is cut up, from its sizes and the device's.
#pragma once

#include <vector>

#include "gpu/kernels/key_blocks.hpp"
#include "gpu/kernels/tile_accumulator.hpp"

namespace pumice::gpu {

struct FlashBlocking {
  static constexpr int kUnit = 4;  ///< The side of a plain engine's unit.

  Engine engine;
  TilePartition scores;
  TilePartition results;  ///< They need not lie as the scores do, and may leave some threads idle.
  int head_size = 0;
  int head_slice = 0;
  int key_slice = 0;  ///< Of the values.
  /// The values, bias and mask are fetched before the keys are multiplied. With one small block, latency is what
  /// counts.
  bool starts_early = false;

  int threads() const { return scores.subtiles(); }
  int queries() const { return scores.rows(engine); }
  int keys() const { return scores.columns(engine); }
  int columns() const { return results.columns(engine); }
  BlockSize size() const { return {queries(), keys()}; }
  int head_slices() const { return ceil_div(head_size, head_slice); }
  int key_slices() const { return keys() / key_slice; }

  // Shared memory holds a slice of the queries or else the weights, and then a slice of the keys or the values.
  TileShape weights(int count) const { return {queries(), count, false, engine.format}; }
  int right_start() const;
  int length() const;
  // Beside that, each thread has a number for each of its rows, and each row has two.
  int row_pitch() const { return queries() + 1; }
  int shared_bytes() const { return 16 * (length() + 1) + 4 * (scores.subtiles_across + 2) * row_pitch(); }
};

/// The best first. Throws UnsupportedError if the device is too small for any.
std::vector<FlashBlocking> rank_flash_blockings(const Job& job, const op::Attention& attention);

}  // namespace pumice::gpu
