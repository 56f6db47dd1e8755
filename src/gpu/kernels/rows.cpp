// Row kernels: reductions and the elementwise work around them, which covers softmax and every norm.
#include <fmt/format.h>

#include <algorithm>

#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/row_walk.hpp"

namespace pumice::gpu {
namespace {

constexpr int kMostThreads = 1024;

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
  const GpuArchitecture& architecture = job.target.architecture;
  int largest_workgroup = std::min(kMostThreads, job.largest_workgroup());
  const int held = RowShape::most_held(job.target);
  // A thread needs twice as many registers as it holds elements.
  while (largest_workgroup * 2 * held > architecture.registers_per_core) largest_workgroup /= 2;
  const int max_threads = std::min(256, largest_workgroup);
  const int64_t rows = job.typical(job.step.rows);
  const bool is_across = runs_across_rows(job.step);
  RowShape shape{.width = is_across ? 1 : natural_width(job)};
  const int64_t runs = ceil_div(job.typical(job.step.columns), shape.width);
  if (is_across) {
    // Wide workgroups read memory best, and narrow ones reach more cores.
    shape.rows_per_workgroup = power_of_two_above(rows, rows >= int64_t{32} * job.target.cores ? 32 : 8);
    shape.lane_group = {power_of_two_above(runs, max_threads / shape.rows_per_workgroup), shape.rows_per_workgroup};
  } else {
    // With rows enough to fill the device, one subgroup a row needs no barrier. With few, latency is what counts.
    const bool is_plentiful = rows >= int64_t{16} * job.target.cores;
    const int64_t wanted =
        is_plentiful ? std::max(std::min<int64_t>(runs, architecture.subgroup_size), ceil_div(runs * shape.width, held))
                     : runs;
    // A few rows as long as a vocabulary take the largest workgroups there are.
    const bool is_long = rows <= job.target.cores && runs > int64_t{4} * max_threads;
    shape.lane_group = {power_of_two_above(wanted, is_long ? largest_workgroup : max_threads), 1};
    shape.rows_per_workgroup = std::max(1, std::min(128, max_threads) / shape.lane_group.size);
  }
  return shape;
}

// The guess, and its neighbours: other sizes of lane group, and other sizes of workgroup.
std::vector<RowShape> rank_shapes(const Job& job) {
  const RowShape guess = guess_shape(job);
  const int64_t runs = ceil_div(job.typical(job.step.columns), guess.width);
  std::vector<RowShape> shapes = {guess};
  const auto offer = [&](int lanes, int rows) {
    if (lanes < 1 || rows < 1 || lanes >= 2 * runs || lanes * rows > job.target.max_workgroup_threads) return;
    shapes.push_back({guess.width, {lanes, guess.lane_group.stride > 1 ? rows : 1}, rows});
  };
  const int lanes = guess.lane_group.size;
  const int rows = guess.rows_per_workgroup;
  for (const int factor : {2, 4}) {
    offer(lanes / factor, rows * factor);
    offer(lanes * factor, std::max(1, rows / factor));
    offer(lanes, rows * factor);
    offer(lanes, rows / factor);
  }
  return shapes;
}

}  // namespace

plan::Kernel generate_rows(const Job& job) {
  const plan::Step& step = job.step;
  const RowShape shape = job.pick(rank_shapes(job));
  Context context(job, shape.threads());
  Kernel& k = context.k;
  context.for_each_workgroup(ceil_div(step.rows, shape.rows_per_workgroup), [&](Expr workgroup) {
    const Expr lane = k.thread() / shape.lane_group.stride % shape.lane_group.size;
    const Expr wanted_row =
        workgroup * shape.rows_per_workgroup +
        (shape.lane_group.stride > 1 ? k.thread() % shape.lane_group.stride : k.thread() / shape.lane_group.size);
    // A lane group past the last row repeats that row and stores nothing, as it cannot leave before the barriers.
    const Expr row = min(wanted_row, context.size(step.rows) - 1);
    const Expr is_wanted = wanted_row == row;

    RowWalk walk(context, step, shape, row, lane);
    if (!std::ranges::all_of(step.stores, &plan::Store::once_per_row)) {
      walk.for_each_run([&](Point& point, Expr is_inside) { point.store(is_wanted & is_inside); });
    }
    Point start(context, row, 0, 1);
    walk.with_totals(start).store(is_wanted & (lane == 0), true);
  });
  return {{context.finish(fmt::format("rows {}x{}", shape.rows_per_workgroup, shape.lane_group.size))}};
}

}  // namespace pumice::gpu
