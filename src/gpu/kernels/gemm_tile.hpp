// Where one workgroup's tile of a GEMM lies, which part of K it sums, and where its results go.
#pragma once

#include "gpu/kernels/gemm.hpp"

namespace pumice::gpu {

struct TileSize {
  int rows = 0;
  int columns = 0;
  int splits = 1;                 ///< Workgroups that share a tile's K (split-K). A second launch adds their sums.
  bool adds_column_sums = false;  ///< See Engine::has_column_sums.
};

/// One of `parts` even shares of K, in K tiles.
struct KShare {
  KShare(Context& context, const Size& k_extent, int tile_k, Expr part, const Size& parts);

  Size most;  ///< The K tiles of a full share.
  bool is_even;
  Expr first;
  Expr count;
};

class TilePlace {
 public:
  /// Takes a run of results through the epilogue. With split-K, it stores them in scratch memory instead.
  using Exit = std::function<void(const Exprs&)>;

  TilePlace(Context& context, const GemmProblem& problem, const TileSize& size, Expr workgroup);

  /// For `run` results from this row and column of the tile. It starts the epilogue's loads.
  Exit exit(Expr tile_row, Expr tile_column, int run, Expr is_wanted) const;

  Expr first_row = 0;
  Expr first_column = 0;
  Expr batch = 0;
  Expr split = 0;

 private:
  Exprs load_column_sums(Expr matrix_start, Expr column, int run) const;

  Context& context_;
  const GemmProblem& problem_;
  TileSize size_;
};

/// A kernel with a workgroup for each tile and split.
plan::Kernel launch_tiles(const Job& job, const GemmProblem& problem, const TileSize& size, int threads,
                          std::string_view tiling, const std::function<void(Context&, const TilePlace&)>& sum_tile);

}  // namespace pumice::gpu
