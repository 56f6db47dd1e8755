// Accumulates a workgroup's tile of A x B from tiles in shared memory, on cooperative matrices or on plain registers.
//
// The tile is partitioned into *subtiles*, each a grid of *units*. With cooperative matrices a subgroup owns a subtile
// and a unit is a fragment (warp tiling). Without, a thread owns one and a unit is a block of 4 x 4 (thread tiling).
// The subtiles interleave. With 2 x 2 subtiles of 2 x 2 units, the owner of each unit is:
//
//    0 1 0 1   band 0
//    2 3 2 3
//    0 1 0 1   band 1
//    2 3 2 3
//
// Fragments hide which thread has which element, and slices of K must be added up, so such results come out through
// shared memory. Otherwise each thread has whole results of its own.
#pragma once

#include <optional>

#include "gpu/kernels/engine.hpp"

namespace pumice::gpu {

struct TilePartition {
  int units_down = 1;  ///< Of each subtile.
  int units_across = 1;
  int subtiles_down = 1;
  int subtiles_across = 1;
  int k_slices = 1;  ///< Copies of the tile that each sum a slice of K (sliced-K), and are added as they are read.
  /// Neighbouring threads take two rows of subtiles in turn. Then of each operand, every other thread or pair of
  /// threads reads the same chunk, which some GPUs serve at twice the rate. It needs an even number of such rows.
  bool pairs_rows = false;

  int subtiles() const { return subtiles_down * subtiles_across * k_slices; }
  /// A band is the rows of one unit of each subtile.
  int band_rows(const Engine& engine) const { return subtiles_down * engine.unit.m; }
  int rows(const Engine& engine) const { return units_down * band_rows(engine); }
  int columns(const Engine& engine) const { return units_across * subtiles_across * engine.unit.n; }
  /// The chunks of shared memory that spilling `bands` takes.
  int spill_length(const Engine& engine, int bands) const {
    return k_slices * bands * band_rows(engine) * spill_pitch(engine);
  }
  int spill_pitch(const Engine& engine) const { return (columns(engine) / 4) | 1; }
  bool operator==(const TilePartition&) const = default;
};

class TileAccumulator {
 public:
  /// Starts at zero. The workgroup may have more threads than the subtiles need.
  TileAccumulator(Context& context, const Engine& engine, const TilePartition& shape);

  void accumulate(const SharedTile& left, const SharedTile& right);

  /// Where this thread's units start in the tile.
  Expr unit_row(int band) const { return (band * shape_.subtiles_down + down_) * engine_.unit.m; }
  Expr unit_column(int unit) const { return (unit * shape_.subtiles_across + across_) * engine_.unit.n; }
  /// A row of one of a plain thread's units.
  Exprs own_row(int band, int across, int row) const;
  /// Multiplies that row in all of the band's units.
  void scale_row(int band, int row, Expr factor) const;

  /// Writes some bands of the result to `memory`. After a barrier, `read` gives any of their elements.
  void spill(Memory memory, Expr base, int first_band, int bands);
  /// `row` counts from the first spilled band. `column` and `count` are multiples of 4.
  Exprs read(Expr row, Expr column, int count) const;

 private:
  struct Spill {
    Memory memory;
    Expr base;
    int rows;
  };
  /// A unit's words along K of one row or column, and for scaled bytes their scale and its partner.
  struct Line {
    Exprs words;
    Expr scale = 1;
    Expr minimum = 0;
  };

  Type sum_type() const;
  const Var& sum(int down, int across, int element = 0) const;
  void multiply_fragments(const SharedTile& left, const SharedTile& right, Expr k_index) const;
  Line load_line(const SharedTile& tile, Expr outer, int line, Expr k_index) const;
  std::vector<Line> load_block(const SharedTile& tile, Expr outer, Expr k_index) const;
  void multiply_lines(const SharedTile& left, const SharedTile& right, Expr k_index) const;
  void multiply_blocks(const SharedTile& left, const SharedTile& right, Expr k_index) const;
  void multiply_row(const Line& row, std::span<const Line> columns, int down, int across, int place) const;
  Expr multiply_words(Expr left, Expr right, Expr total) const;

  Context& context_;
  Engine engine_;
  TilePartition shape_;
  Expr subtile_;
  Expr down_;
  Expr across_;
  Expr k_slice_;
  Expr is_working_;
  std::vector<Var> sums_;
  std::vector<Var> column_sums_;  // of the right operand, where the left one is held less 128
  std::optional<Spill> spill_;
};

}  // namespace pumice::gpu
