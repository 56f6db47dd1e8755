// Row kernels: reductions and the elementwise work around them, which covers softmax and every norm.
#include <fmt/format.h>

#include <algorithm>

#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/row_walk.hpp"
#include "gpu/kernels/tiles.hpp"

namespace pumice::gpu {
namespace {

constexpr int kMostThreads = 1024;

// If it is the rows that lie side by side in memory, as channels do when an image is averaged: how many a run has.
std::optional<int> run_across_rows(const Job& job) {
  for (const plan::Instruction& instruction : job.step.body) {
    const auto* load = instruction.as<plan::body::Load>();
    if (!load || load->from.layout.is_uniform(1)) continue;
    const auto& [tensor, layout] = load->from;
    if (layout.stride(0) != 1 || layout.stride(1) == 1) return std::nullopt;
    return longest_run(layout, 0, is_half(job.dtype(tensor)) ? 8 : 4);
  }
  return std::nullopt;
}

// Wide runs and workgroups read memory best, and narrow ones reach more cores.
RowShape guess_shape_across(const Job& job, int run, int max_threads) {
  constexpr int kThreadsAcross = 8;  // with the longest runs, a cache line
  constexpr int kFewRuns = 4;
  const int64_t rows = job.typical(job.step.rows);
  const int64_t columns = job.typical(job.step.columns);
  while (run > 1 && rows < int64_t{run} * kThreadsAcross * job.target.cores) run /= 2;
  const int across = power_of_two_above(rows, kThreadsAcross);
  const int lanes = power_of_two_above(run == 1 ? columns : ceil_div(columns, kFewRuns), max_threads / across);
  return {.lane_group = {lanes, across}, .rows_per_workgroup = across * run, .rows_each = run};
}

RowShape guess_shape(const Job& job) {
  const GpuArchitecture& architecture = job.target.architecture;
  int largest_workgroup = std::min(kMostThreads, job.largest_workgroup());
  const int held = RowShape::most_held(job.target);
  // A thread needs twice as many registers as it holds elements.
  while (largest_workgroup * 2 * held > architecture.registers_per_core) largest_workgroup /= 2;
  const int max_threads = std::min(256, largest_workgroup);
  if (const std::optional<int> run = run_across_rows(job)) return guess_shape_across(job, *run, max_threads);

  const int64_t rows = job.typical(job.step.rows);
  RowShape shape{.width = natural_width(job)};
  const int64_t runs = ceil_div(job.typical(job.step.columns), shape.width);
  // Few rows get a lane for each run, since latency is what counts. More rows share the threads that fill the device,
  // down to a subgroup each, which needs no barrier. They keep enough lanes to hold a row in registers.
  constexpr int64_t kBusySubgroups = 16;  // of a core
  const int64_t share =
      architecture.subgroup_size * ceil_div(kBusySubgroups * job.target.cores, std::max<int64_t>(rows, 1));
  const int64_t wanted = std::max(std::min(runs, share), ceil_div(runs * shape.width, held));
  // A few rows as long as a vocabulary take the largest workgroups there are.
  const bool is_long = rows <= job.target.cores && runs > int64_t{4} * max_threads;
  shape.lane_group = {power_of_two_above(wanted, is_long ? largest_workgroup : max_threads), 1};
  shape.rows_per_workgroup = std::max(1, std::min(128, max_threads) / shape.lane_group.size);
  return shape;
}

// The guess, and its neighbours: other sizes of lane group, and other sizes of workgroup.
std::vector<RowShape> rank_shapes(const Job& job) {
  constexpr int kMostExchanged = 2048;  // totals, which cross shared memory
  const RowShape guess = guess_shape(job);
  const int64_t runs = ceil_div(job.typical(job.step.columns), guess.width);
  std::vector<RowShape> shapes = {guess};
  const auto offer = [&](int lanes, int groups) {
    if (lanes < 1 || groups < 1 || lanes >= 2 * runs || lanes * groups > job.target.max_workgroup_threads) return;
    if (lanes * groups * guess.rows_each > kMostExchanged) return;
    const int stride = guess.lane_group.stride > 1 ? groups : 1;
    shapes.push_back({guess.width, {lanes, stride}, groups * guess.rows_each, guess.rows_each});
  };
  const int lanes = guess.lane_group.size;
  const int groups = guess.rows_per_workgroup / guess.rows_each;
  for (const int factor : {2, 4}) {
    offer(lanes / factor, groups * factor);
    offer(lanes * factor, std::max(1, groups / factor));
    offer(lanes, groups * factor);
    offer(lanes, groups / factor);
    offer(lanes / factor, groups);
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
    const Expr group =
        shape.lane_group.stride > 1 ? k.thread() % shape.lane_group.stride : k.thread() / shape.lane_group.size;
    const Expr wanted_row = workgroup * shape.rows_per_workgroup + group * shape.rows_each;
    // A lane group past the last row repeats that row and stores nothing, as it cannot leave before the barriers.
    const Expr row = min(wanted_row, context.size(step.rows) - shape.rows_each);
    const Expr is_wanted = wanted_row == row;

    RowWalk walk(context, step, shape, row, lane);
    if (!std::ranges::all_of(step.stores, &plan::Store::once_per_row)) {
      walk.for_each_run([&](Point& point, Expr is_inside) { point.store(is_wanted & is_inside); });
    }
    walk.start().store(is_wanted & (lane == 0), true);
  });
  return {{context.finish(fmt::format("rows {}x{}", shape.rows_per_workgroup, shape.lane_group.size))}};
}

}  // namespace pumice::gpu
