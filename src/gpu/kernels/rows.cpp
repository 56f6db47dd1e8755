// Row kernels: reductions and the elementwise work around them, which covers softmax and every norm.
//
// A team of threads shares a row. If it is short enough, each thread keeps its part in registers and memory is read
// once. If not, each reduction is a loop over the row that computes again what it needs.
#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "gpu/kernels/elements.hpp"
#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/scalar_ops.hpp"
#include "gpu/kernels/team.hpp"

namespace pumice::gpu {
namespace {

// The most elements of a row that a thread holds.
constexpr int kMaxHeldElements = 32;

struct RowShape {
  int width = 1;
  Team team;
  int rows_per_group = 1;
  int held_runs = 0;  ///< By each thread, or 0 if the row does not fit.

  int threads() const { return team.size * rows_per_group; }
};

int power_of_two_above(int64_t count, int limit) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(count, 1, limit))));
}

// Whether it is the rows that lie side by side in memory, as channels do when an image is averaged.
bool runs_across_rows(const plan::Step& step) {
  for (const plan::Instruction& instruction : step.body) {
    const auto* load = instruction.as<plan::body::Load>();
    if (load && !load->from.layout.is_uniform(1))
      return load->from.layout.stride(0) == 1 && load->from.layout.stride(1) != 1;
  }
  return false;
}

RowShape guess_shape(const Job& job) {
  const int max_threads =
      std::min(256, static_cast<int>(std::bit_floor(static_cast<unsigned>(job.target.max_group_threads))));
  const int64_t rows = job.typical(job.step.rows);
  const bool is_across = runs_across_rows(job.step);
  RowShape shape{.width = is_across ? 1 : natural_width(job)};
  const int64_t runs = ceil_div(job.typical(job.step.columns), shape.width);
  if (is_across) {
    // Wide groups read memory best, and narrow ones reach more cores.
    shape.rows_per_group = power_of_two_above(rows, rows >= int64_t{32} * job.target.cores ? 32 : 8);
    shape.team = {power_of_two_above(runs, max_threads / shape.rows_per_group), shape.rows_per_group};
  } else {
    // With rows enough to fill the device, one subgroup a row needs no barrier. With few, latency is what counts.
    const bool is_plentiful = rows >= int64_t{16} * job.target.cores;
    const int64_t wanted =
        is_plentiful ? std::max(std::min<int64_t>(runs, 32), ceil_div(runs * shape.width, kMaxHeldElements)) : runs;
    shape.team = {power_of_two_above(wanted, max_threads), 1};
    shape.rows_per_group = std::max(1, std::min(128, max_threads) / shape.team.size);
  }
  return shape;
}

// The guess, and its neighbours: other teams in groups of the same size, and the same team in other groups.
std::vector<RowShape> rank_shapes(const Job& job) {
  const RowShape guess = guess_shape(job);
  const int64_t runs = ceil_div(job.typical(job.step.columns), guess.width);
  std::vector<RowShape> shapes = {guess};
  const auto offer = [&](int team, int rows) {
    if (team < 1 || rows < 1 || team >= 2 * runs || team * rows > job.target.max_group_threads) return;
    shapes.push_back({guess.width, {team, guess.team.stride > 1 ? rows : 1}, rows});
  };
  const int team = guess.team.size;
  const int rows = guess.rows_per_group;
  for (const int factor : {2, 4}) {
    offer(team / factor, rows * factor);
    offer(team * factor, std::max(1, rows / factor));
    offer(team, rows * factor);
    offer(team, rows / factor);
  }
  return shapes;
}

RowShape choose_shape(const Job& job) {
  RowShape shape = job.pick(rank_shapes(job));
  const int64_t each = ceil_div(ceil_div(job.typical(job.step.columns), shape.width), shape.team.size);
  const bool may_be_empty = job.step.columns.bounds(job.capacity).low <= 0;
  if (each * shape.width <= kMaxHeldElements && !may_be_empty) shape.held_runs = static_cast<int>(each);
  return shape;
}

// One thread's share of one row.
class RowWalk {
 public:
  using Visit = std::function<void(Point& point, Expr is_inside)>;

  RowWalk(Context& context, const RowShape& shape, Expr row, Expr member)
      : context_(context), shape_(shape), row_(row), first_column_(member * shape.width) {
    const Expr columns = context.size(context.job.step.columns);
    for (int i = 0; i < shape.held_runs; ++i) {
      const Expr column = first_column_ + i * stride();
      held_.emplace_back(Point(context, row, min(column, columns - shape.width), shape.width), column < columns)
          .first.prefetch();
    }
  }

  void for_each_run(const Visit& visit) {
    for (auto& [point, is_inside] : held_) visit(with_totals(point), is_inside);
    if (!held_.empty()) return;
    context_.k.loop(first_column_, context_.size(context_.job.step.columns), stride(), [&](Expr column) {
      Point point(context_, row_, column, shape_.width);
      visit(with_totals(point), true);
    });
  }

  void reduce(plan::InstructionId id, const plan::body::Reduce& reduction, DType dtype) {
    const auto merge = [&](Expr a, Expr b) { return combine(reduction.op, a, b, dtype); };
    const Var total = context_.k.var(constant(context_.k, identity_of(reduction.op, dtype)));
    for_each_run([&](Point& point, Expr is_inside) {
      Lanes lanes = point[reduction.operand];
      lanes.resize(shape_.width, Expr(lanes[0]));
      for (size_t half = lanes.size() / 2; half > 0; half /= 2) {
        for (size_t i = 0; i < half; ++i) lanes[i] = merge(lanes[i], lanes[i + half]);
      }
      total = select(is_inside, merge(total, lanes[0]), total);
    });
    totals_.emplace_back(id, reduce_across(context_, shape_.team, total, merge));
  }

  Point& with_totals(Point& point) const {
    for (const auto& [id, total] : totals_) point.set(id, {total});
    return point;
  }

 private:
  int stride() const { return shape_.team.size * shape_.width; }

  Context& context_;
  const RowShape& shape_;
  Expr row_;
  Expr first_column_;
  std::vector<std::pair<Point, Expr>> held_;
  std::vector<std::pair<plan::InstructionId, Expr>> totals_;
};

}  // namespace

plan::Kernel generate_rows(const Job& job) {
  const plan::Step& step = job.step;
  const RowShape shape = choose_shape(job);
  Context context(job, shape.threads());
  Kernel& k = context.k;
  context.for_each_group(ceil_div(step.rows, shape.rows_per_group), [&](Expr group) {
    const Expr member = k.thread() / shape.team.stride % shape.team.size;
    const Expr wanted_row = group * shape.rows_per_group +
                            (shape.team.stride > 1 ? k.thread() % shape.team.stride : k.thread() / shape.team.size);
    // A team past the last row repeats that row and stores nothing, as it cannot leave before the barriers.
    const Expr row = min(wanted_row, context.size(step.rows) - 1);
    const Expr is_wanted = wanted_row == row;

    RowWalk walk(context, shape, row, member);
    for (plan::InstructionId id = 0; id < step.body.size(); ++id) {
      if (const auto* reduction = step.body[id].as<plan::body::Reduce>())
        walk.reduce(id, *reduction, step.body[id].dtype);
    }
    if (!std::ranges::all_of(step.stores, &plan::Store::once_per_row)) {
      walk.for_each_run([&](Point& point, Expr is_inside) { point.store(is_wanted & is_inside); });
    }
    Point start(context, row, 0, 1);
    walk.with_totals(start).store(is_wanted & (member == 0), true);
  });
  return {{context.finish(fmt::format("rows {}x{}", shape.rows_per_group, shape.team.size))}};
}

}  // namespace pumice::gpu
