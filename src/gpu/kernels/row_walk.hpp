// One thread's share of one row of a step: its reductions, and then its columns.
//
// A lane group shares a row. If it is short enough, each thread keeps its part in registers and memory is read
// once. If not, each reduction is a loop over the row that computes again what it needs.
//
// Where it is the rows that lie side by side in memory, a thread's run crosses several of them. Its points are then
// those of the transposed step.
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
  int rows_each = 1;  ///< Of a thread. Either this or `width` is 1.

  int threads() const { return lane_group.size * rows_per_workgroup / rows_each; }
};

class RowWalk {
 public:
  using Visit = std::function<void(Point& point, Expr is_inside)>;

  /// Does the step's reductions. They may hold barriers, so every thread of the workgroup must call this.
  /// `meanwhile` is called once the first loads have started.
  RowWalk(Context& context, const plan::Step& step, const RowShape& shape, Expr row, Expr lane,
          const std::function<void()>& meanwhile = {});
  RowWalk(const RowWalk&) = delete;  // its points refer to it
  RowWalk& operator=(const RowWalk&) = delete;

  void for_each_run(const Visit& visit);
  /// The point at which to store what is the same all along a row.
  Point start() const;

 private:
  int stride() const { return shape_.lane_group.size * shape_.width; }
  bool loads_ahead() const { return context_.job.target.architecture.has_spare_registers(); }
  Point point_at(Expr column, int width) const;
  Point& with_totals(Point& point) const;
  void reduce(plan::InstructionId id, const plan::body::Reduce& reduction, DType dtype);

  Context& context_;
  const plan::Step& step_;
  RowShape shape_;
  std::optional<plan::Step> transposed_;
  Expr row_;
  Expr first_column_;
  std::vector<std::pair<Point, Expr>> held_;
  std::vector<std::pair<plan::InstructionId, Exprs>> totals_;
};

}  // namespace pumice::gpu
