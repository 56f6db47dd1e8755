// One thread's share of one row of a step: its reductions, and then its columns.
//
// A lane group shares a row. If it is short enough, each thread keeps its part in registers and memory is read
// once. If not, each reduction is a loop over the row that computes again what it needs.
#pragma once

#include <algorithm>

#include "gpu/kernels/lane_group.hpp"
#include "gpu/kernels/point.hpp"

namespace pumice::gpu {

struct RowShape {
  /// The most elements of a row that a thread holds.
  static int most_held(const Target& target) { return std::min(32, most_registers(target, 1) / 4); }

  int width = 1;
  LaneGroup lane_group;
  int rows_per_workgroup = 1;

  int threads() const { return lane_group.size * rows_per_workgroup; }
};

class RowWalk {
 public:
  using Visit = std::function<void(Point& point, Expr is_inside)>;

  /// Does the step's reductions. They may hold barriers, so every thread of the workgroup must call this.
  RowWalk(Context& context, const plan::Step& step, const RowShape& shape, Expr row, Expr lane);

  void for_each_run(const Visit& visit);
  /// Gives the point the results of the reductions.
  Point& with_totals(Point& point) const;

 private:
  int stride() const { return shape_.lane_group.size * shape_.width; }
  bool loads_ahead() const { return context_.job.target.architecture.has_spare_registers(); }
  void reduce(plan::InstructionId id, const plan::body::Reduce& reduction, DType dtype);

  Context& context_;
  const plan::Step& step_;
  RowShape shape_;
  Expr row_;
  Expr first_column_;
  std::vector<std::pair<Point, Expr>> held_;
  std::vector<std::pair<plan::InstructionId, Expr>> totals_;
};

}  // namespace pumice::gpu
