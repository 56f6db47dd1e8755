// Kernels whose threads work alone: elementwise steps, copies and gathers.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <tuple>

#include "gpu/kernels/kernels.hpp"
#include "plan/step_space.hpp"

namespace pumice::gpu {
namespace {

// A map that transposes has an operand whose neighbouring elements are `distance` runs apart in the map's own order.
// If threads took the runs in that order, each would use a few bytes of a line of memory and throw the rest away. So
// `lanes` threads take such neighbours, and the next as many take the runs that follow those.
//
//    threads   0  4  8     the operand lies down the columns,
//              1  5  9     and the result along the rows
//              2  6 10
//              3  7 11
struct Swizzle {
  int lanes = 1;
  Size distance = 1;

  Expr run_of(Context& context, Expr thread) const {
    if (lanes == 1) return thread;
    const Expr runs = context.size(distance);
    const Expr place = thread / lanes;
    return (place / runs * lanes + thread % lanes) * runs + place % runs;
  }
};

Swizzle swizzle_for(const plan::Layout& layout, int width) {
  constexpr int kMostLanes = 16;
  const plan::AxisLayout digits = layout.merged(std::array<size_t, 1>{2}).axes[0];
  // An operand that repeats is small, and stays in the caches.
  if (std::ranges::count(digits, Size(0), &plan::Digit::stride) > 0) return {};
  Size elements = 1;
  for (const plan::Digit& digit : digits | std::views::reverse) {
    if (digit.stride == 1) {
      const std::optional<Size> runs = exact_div(elements, width);
      return runs && !is_at_most(*runs, 2) ? Swizzle{longest_run(digit.extent, kMostLanes), *runs} : Swizzle{};
    }
    elements = elements * digit.extent;
  }
  return {};
}

Swizzle choose_swizzle(const Job& job, int width) {
  for (const plan::Instruction& instruction : job.step.body) {
    const auto* load = instruction.as<plan::body::Load>();
    const Swizzle swizzle = load && !job.step.anchor ? swizzle_for(load->from.layout, width) : Swizzle{};
    if (swizzle.lanes > 1) return swizzle;
  }
  return {};
}

// Each thread takes `turns` runs, spread evenly over the step, and starts the loads of all before it waits for any.
plan::Launch launch_in_turns(const Job& job, std::string name, int width, int turns, const AnchorFunction& anchor) {
  // Small workgroups spread a small step over more cores.
  Context context(job, std::min(128, job.target.max_workgroup_threads));
  const Size runs_per_row = floor_div(job.step.columns, width);
  const Size threads = floor_div(job.step.rows * runs_per_row, turns);
  const Swizzle swizzle = choose_swizzle(job, width);
  context.for_each_thread(threads, [&](Expr thread) {
    std::vector<std::tuple<Point, Expr, Expr>> points;
    for (int turn = 0; turn < turns; ++turn) {
      const Expr run = swizzle.run_of(context, thread + context.size(threads * turn));
      const Expr row = job.step.rows == 1 ? 0 : run / context.size(runs_per_row);
      const Expr column = (run - row * context.size(runs_per_row)) * width;
      std::get<Point>(points.emplace_back(Point(context, row, column, width), row, column)).prefetch();
    }
    for (auto& [point, row, column] : points) point.finish(anchor(context, row, column, width), true);
  });
  return context.finish(std::move(name));
}

// With one run a thread, a core gets through the workgroups of a cheap step faster than the device starts them.
int count_turns(const Job& job, int width) {
  constexpr int64_t kManyRunsPerCore = 8192;
  constexpr size_t kShortBody = 16;
  const Size runs = job.step.rows * floor_div(job.step.columns, width);
  const bool pays = !job.target.is_emulated && job.step.body.size() <= kShortBody &&
                    job.typical(runs) >= kManyRunsPerCore * job.target.cores;
  return pays ? longest_run(runs, 4) : 1;
}

// Rows that are too short for whole runs, as a group of channels may be, are joined until they are long enough.
std::optional<plan::Step> with_longer_rows(const Job& job) {
  constexpr int kLongestRun = 8;
  constexpr int64_t kManyElements = int64_t{1} << 16;
  const plan::Step& step = job.step;
  const int run = longest_run(step.columns, kLongestRun);
  if (run == kLongestRun || !step.columns.is_constant() || job.typical(step.rows * step.columns) < kManyElements)
    return std::nullopt;
  std::optional<plan::Step> joined = plan::with_columns(step, step.columns * (kLongestRun / run));
  const auto is_in_runs = [](const plan::Store& store) { return has_runs(store.to.layout, 1, kLongestRun); };
  return joined && std::ranges::all_of(joined->stores, is_in_runs) ? joined : std::nullopt;
}

}  // namespace

plan::Launch launch_pointwise(const Job& job, std::string name, int width, const AnchorFunction& anchor) {
  return launch_in_turns(job, std::move(name), width, 1, anchor);
}

plan::Kernel generate_map(const Job& job) {
  if (const std::optional<plan::Step> joined = with_longer_rows(job))
    return generate_map({job.plan, *joined, job.capacity, job.target});
  const int width = natural_width(job);
  const int turns = count_turns(job, width);
  const auto no_anchor = [](Context&, Expr, Expr, int) { return Exprs(); };
  return {{launch_in_turns(job, turns == 1 ? "map" : fmt::format("map by {}", turns), width, turns, no_anchor)}};
}

}  // namespace pumice::gpu
