// Kernels whose threads work alone: elementwise steps, copies and gathers.
#include <algorithm>

#include "gpu/kernels/kernels.hpp"

namespace pumice::gpu {

plan::Launch launch_pointwise(const Job& job, std::string name, int width, const AnchorFunction& anchor) {
  // Small groups spread a small step over more cores, and a large step does not mind.
  Context context(job, std::min(128, job.target.max_group_threads));
  const Size runs_per_row = floor_div(job.step.columns, width);
  context.for_each_thread(job.step.rows * runs_per_row, [&](Expr run) {
    const Expr row = job.step.rows == 1 ? 0 : run / context.size(runs_per_row);
    const Expr column = (run - row * context.size(runs_per_row)) * width;
    Point point(context, row, column, width);
    point.prefetch();
    point.finish(anchor(context, row, column, width), true);
  });
  return context.finish(std::move(name));
}

plan::Kernel generate_map(const Job& job) {
  return {{launch_pointwise(job, "map", natural_width(job), [](Context&, Expr, Expr, int) { return Lanes(); })}};
}

}  // namespace pumice::gpu
