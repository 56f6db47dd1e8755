// A group's running product of two tiles, on cooperative matrices or on plain registers.
//
// The work is shared among *workers*, each of which holds a grid of *units*. With cooperative matrices a worker is a
// subgroup and a unit is a fragment. Without, a worker is a thread and a unit is a block of 4 x 4. Fragments hide
// which thread has which element, so in both cases results come out through shared memory.
#pragma once

#include <optional>

#include "gpu/kernels/tiles.hpp"

namespace pumice::gpu {

struct Engine {
  bool cooperative = false;
  FragmentShape unit = {4, 4, 4};
  int worker_threads = 1;

  /// Cooperative if the device is and one of the step's first `operands` is i8, or is f16, which permits rounding the
  /// others.
  static Engine for_job(const Job& job, size_t operands);
};

struct ProductShape {
  int units_down = 1;  ///< Of each worker.
  int units_across = 1;
  int workers_down = 1;
  int workers_across = 1;
  int workers_deep = 1;  ///< Workers that take turns along the depth, and whose sums are added as they are read.

  int workers() const { return workers_down * workers_across * workers_deep; }
  /// A band is the rows of one unit of each worker.
  int band_rows(const Engine& engine) const { return workers_down * engine.unit.m; }
  int rows(const Engine& engine) const { return units_down * band_rows(engine); }
  int columns(const Engine& engine) const { return units_across * workers_across * engine.unit.n; }
  /// The chunks of shared memory that spilling `bands` takes.
  int spill_length(const Engine& engine, int bands) const {
    return workers_deep * bands * band_rows(engine) * spill_pitch(engine);
  }
  int spill_pitch(const Engine& engine) const { return (columns(engine) / 4) | 1; }
  bool operator==(const ProductShape&) const = default;
};

class TileProduct {
 public:
  /// Starts at zero. The group may have more threads than the workers need.
  TileProduct(Context& context, const Engine& engine, const ProductShape& shape);

  void accumulate(const SharedTile& left, const SharedTile& right);

  /// Writes some bands of the result to `memory`. After a barrier, `read` gives any of their elements.
  void spill(Memory memory, Expr base, int first_band, int bands);
  /// `row` counts from the first spilled band. `column` and `count` are multiples of 4.
  Lanes read(Expr row, Expr column, int count) const;

 private:
  struct Spill {
    Memory memory;
    Expr base;
    int rows;
  };

  Expr unit_row(int unit) const { return (unit * shape_.workers_down + down_) * engine_.unit.m; }
  Expr unit_column(int unit) const { return (unit * shape_.workers_across + across_) * engine_.unit.n; }
  const Var& sum(int down, int across, int element = 0) const;
  void multiply_fragments(const SharedTile& left, const SharedTile& right, Expr depth) const;
  void multiply_blocks(const SharedTile& left, const SharedTile& right, Expr depth) const;

  Context& context_;
  Engine engine_;
  ProductShape shape_;
  Expr worker_;
  Expr down_;
  Expr across_;
  Expr deep_;
  Expr is_working_;
  std::vector<Var> sums_;
  std::optional<Spill> spill_;
};

}  // namespace pumice::gpu
