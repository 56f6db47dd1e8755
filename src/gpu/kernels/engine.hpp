// The instructions that a tiled GEMM multiplies with.
#pragma once

#include <string_view>

#include "gpu/kernels/tiles.hpp"

namespace pumice::gpu {

/// Cooperative matrices; or each thread by itself, with multiply-adds of f32 or with dot products of words.
struct Engine {
  TileFormat format;
  FragmentShape unit = {4, 4, 4};  ///< What a subtile multiplies in one step.
  int subtile_threads = 1;
  /// In a tile of i8 the left operand is held less 128, which takes 128 times its column's sum from each result.
  /// Packing works those sums out for a weight, as a third operand. Otherwise the kernel must.
  bool has_column_sums = false;

  /// Each thread multiplies blocks of 4 x 4, a chunk of K at a time.
  static Engine plain(DType dtype);
  /// For block-quantised operands: the exact sum of each block is scaled, and added to an f32.
  static Engine for_scaled_bytes(int block, bool has_minima);
  /// Uses cooperative matrices if the device has them, and one of the step's first `operands` is i8 or of their type,
  /// and else f32. Such an operand permits rounding the others.
  static Engine for_job(const Job& job, size_t operands);
  /// The same, but with plain threads it keeps bytes and f16 narrow where the device multiplies them so.
  static Engine for_gemm(const Job& job);

  bool cooperative() const { return format.cooperative; }
  bool sums_integers() const { return is_integer(format.dtype) && !format.has_scales(); }
  bool offsets_left() const { return sums_integers() && format.dtype == DType::kI8; }
  bool sums_columns() const { return offsets_left() && !has_column_sums; }
  std::string_view name() const;
  /// Of one core.
  int multiply_adds_per_cycle(const Target& target) const;
};

}  // namespace pumice::gpu
