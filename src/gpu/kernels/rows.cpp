// Row kernels: reductions and the elementwise work around them, which covers softmax and every norm.
#include <fmt/format.h>

#include <algorithm>

#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/row_walk.hpp"

namespace pumice::gpu {
namespace {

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
  const int largest_group = std::min(1024, job.largest_group());
  const int max_threads = std::min(256, largest_group);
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
        is_plentiful ? std::max(std::min<int64_t>(runs, 32), ceil_div(runs * shape.width, RowShape::kMaxHeldElements))
                     : runs;
    // A few rows as long as a vocabulary take the largest groups there are.
    const bool is_long = rows <= job.target.cores && runs > int64_t{4} * max_threads;
    shape.team = {power_of_two_above(wanted, is_long ? largest_group : max_threads), 1};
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
    if (team < 1 || rows < 1 || team >= 2 * runs || team * rows > job.target.max_workgroup_threads) return;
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

}  // namespace

plan::Kernel generate_rows(const Job& job) {
  const plan::Step& step = job.step;
  const RowShape shape = job.pick(rank_shapes(job));
  Context context(job, shape.threads());
  Kernel& k = context.k;
  context.for_each_group(ceil_div(step.rows, shape.rows_per_group), [&](Expr group) {
    const Expr member = k.thread() / shape.team.stride % shape.team.size;
    const Expr wanted_row = group * shape.rows_per_group +
                            (shape.team.stride > 1 ? k.thread() % shape.team.stride : k.thread() / shape.team.size);
    // A team past the last row repeats that row and stores nothing, as it cannot leave before the barriers.
    const Expr row = min(wanted_row, context.size(step.rows) - 1);
    const Expr is_wanted = wanted_row == row;

    RowWalk walk(context, step, shape, row, member);
    if (!std::ranges::all_of(step.stores, &plan::Store::once_per_row)) {
      walk.for_each_run([&](Point& point, Expr is_inside) { point.store(is_wanted & is_inside); });
    }
    Point start(context, row, 0, 1);
    walk.with_totals(start).store(is_wanted & (member == 0), true);
  });
  return {{context.finish(fmt::format("rows {}x{}", shape.rows_per_group, shape.team.size))}};
}

}  // namespace pumice::gpu
