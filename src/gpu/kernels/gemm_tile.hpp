// Where one group's tile of a matrix product lies, which part of the depth it sums, and where its results go.
#pragma once

#include "gpu/kernels/gemm.hpp"

namespace pumice::gpu {

struct TileSize {
  int rows = 0;
  int columns = 0;
  int splits = 1;  ///< Groups that share a tile's depth. A second launch adds their sums.
};

/// One of `parts` even shares of the depth, in slabs.
struct DepthShare {
  DepthShare(Context& context, const Size& depth, int slab, Expr part, const Size& parts);

  Size most;  ///< The slabs of a full share.
  bool is_even;
  Expr first;
  Expr count;
};

class TilePlace {
 public:
  /// Takes a run of results through the epilogue, or for a part of the depth, into scratch memory.
  using Exit = std::function<void(const Lanes&)>;

  TilePlace(Context& context, const GemmProblem& problem, const TileSize& size, Expr group);

  /// For `run` results from this row and column of the tile. It starts the epilogue's loads.
  Exit exit(Expr tile_row, Expr tile_column, int run, Expr is_wanted) const;

  Expr first_row = 0;
  Expr first_column = 0;
  Expr batch = 0;
  Expr split = 0;

 private:
  Context& context_;
  const GemmProblem& problem_;
  TileSize size_;
};

/// A kernel with a group for each tile and split.
plan::Kernel launch_tiles(const Job& job, const GemmProblem& problem, const TileSize& size, int threads,
                          std::string_view tiling, const std::function<void(Context&, const TilePlace&)>& sum_tile);

}  // namespace pumice::gpu
