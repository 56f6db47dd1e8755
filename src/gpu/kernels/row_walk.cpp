// One thread's share of one row of a step: its reductions, and then its columns.
#include "gpu/kernels/row_walk.hpp"

#include "gpu/kernels/elements.hpp"
#include "gpu/kernels/scalar_ops.hpp"
#include "plan/step_space.hpp"

namespace pumice::gpu {

RowWalk::RowWalk(Context& context, const plan::Step& step, const RowShape& shape, Expr row, Expr lane,
                 const std::function<void()>& meanwhile)
    : context_(context), step_(step), shape_(shape), row_(row), first_column_(lane * shape.width) {
  if (shape.rows_each > 1) transposed_ = plan::transposed(step);
  const int64_t runs = ceil_div(context.job.typical(step.columns), stride());
  const bool may_be_empty = step.columns.bounds(context.job.capacity).low <= 0;
  const Expr columns = context.size(step.columns);
  const bool holds_row =
      !may_be_empty && runs * shape.width * shape.rows_each <= RowShape::most_held(context.job.target);
  for (int i = 0; holds_row && i < runs; ++i) {
    const Expr column = first_column_ + i * stride();
    const bool is_inside = is_at_most(int64_t{i + 1} * stride(), step.columns);
    const Point point = point_at(is_inside ? column : min(column, columns - shape.width), shape.width);
    held_.emplace_back(point, is_inside ? Expr(true) : column < columns);
    if (loads_ahead()) held_.back().first.prefetch();
  }
  if (meanwhile) meanwhile();
  for (plan::InstructionId id = 0; id < step.body.size(); ++id) {
    if (const auto* reduction = step.body[id].as<plan::body::Reduce>()) reduce(id, *reduction, step.body[id].dtype);
  }
}

void RowWalk::for_each_run(const Visit& visit) {
  for (auto& [point, is_inside] : held_) visit(with_totals(point), is_inside);
  if (!held_.empty()) return;
  const auto visit_run = [&](Expr column) {
    Point point = point_at(column, shape_.width);
    visit(with_totals(point), true);
  };
  context_.k.loop(first_column_, context_.size(step_.columns), stride(), visit_run,
                  loads_ahead() ? Unrolling::kAny : Unrolling::kNone);
}

Point RowWalk::start() const {
  Point point = point_at(0, 1);
  return with_totals(point);
}

Point RowWalk::point_at(Expr column, int width) const {
  if (transposed_) return {context_, *transposed_, column, row_, shape_.rows_each};
  return {context_, step_, row_, column, width};
}

Point& RowWalk::with_totals(Point& point) const {
  for (const auto& [id, total] : totals_) point.set(id, total);
  return point;
}

void RowWalk::reduce(plan::InstructionId id, const plan::body::Reduce& reduction, DType dtype) {
  const auto merge = [&](Expr a, Expr b) { return accumulate(reduction.op, a, b, dtype); };
  const auto merge_lanes = [&](Expr a, Expr b) { return combine(reduction.op, a, b, dtype); };
  std::vector<Var> totals;  // by row
  while (std::ssize(totals) < shape_.rows_each)
    totals.push_back(context_.k.var(constant(context_.k, identity_of(reduction.op, dtype))));
  for_each_run([&](Point& point, Expr is_inside) {
    Exprs components = point[reduction.operand];
    components.resize(std::max(shape_.width, shape_.rows_each), Expr(components[0]));
    for (int half = shape_.width / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) components[i] = merge(components[i], components[i + half]);
    }
    for (size_t i = 0; i < totals.size(); ++i)
      totals[i] = select(is_inside, merge(totals[i], components[i]), totals[i]);
  });
  totals_.emplace_back(id,
                       reduce_each_across(context_, shape_.lane_group, {totals.begin(), totals.end()}, merge_lanes));
}

}  // namespace pumice::gpu
