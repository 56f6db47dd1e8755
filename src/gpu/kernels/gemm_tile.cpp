// Where one group's tile of a matrix product lies, which part of the depth it sums, and where its results go.
#include "gpu/kernels/gemm_tile.hpp"

#include <fmt/format.h>

#include "gpu/kernels/kernels.hpp"

namespace pumice::gpu {
namespace {

plan::Launch sum_splits(const Job& job, int splits) {
  return launch_pointwise(
      job, "sum of splits", longest_run(job.step.columns, 4), [&](Context& context, Expr row, Expr column, int width) {
        const Expr start = row * context.size(job.step.columns) + column;
        Lanes sums = context.load(plan::kScratch, start, width);
        for (int split = 1; split < splits; ++split) {
          const Lanes part =
              context.load(plan::kScratch, start + split * context.size(job.step.rows * job.step.columns), width);
          for (int lane = 0; lane < width; ++lane) sums[lane] = sums[lane] + part[lane];
        }
        return sums;
      });
}

}  // namespace

DepthShare::DepthShare(Context& context, const Size& depth, int slab, Expr part, const Size& parts)
    : most(ceil_div(ceil_div(depth, slab), max(parts, 1))),
      is_even(most * parts == ceil_div(depth, slab)),
      first(part * context.size(most)),
      count(is_even ? context.size(most)
                    : min(context.size(most),
                          context.size(ceil_div(depth, slab)) - min(first, context.size(ceil_div(depth, slab))))) {}

TilePlace::TilePlace(Context& context, const GemmProblem& problem, const TileSize& size, Expr group)
    : context_(context), problem_(problem), size_(size) {
  const auto next_index = [&](const Size& count) {
    const Expr index = group % context.size(count);
    group = group / context.size(count);
    return index;
  };
  first_column = next_index(ceil_div(problem.columns, size.columns)) * size.columns;
  first_row = next_index(ceil_div(problem.rows, size.rows)) * size.rows;
  batch = next_index(problem.batch);
  split = size.splits == 1 ? 0 : group;
}

TilePlace::Exit TilePlace::exit(Expr tile_row, Expr tile_column, int run, Expr is_wanted) const {
  const Expr rows = context_.size(problem_.rows);
  const Expr columns = context_.size(problem_.columns);
  const Expr column = first_column + tile_column;
  Expr row = first_row + tile_row;
  if (!problem_.rows.is_multiple_of(size_.rows)) {
    is_wanted = is_wanted & (row < rows);
    row = min(row, rows - 1);
  }
  const Expr step_row = problem_.is_convolution ? row : batch * rows + row;
  const Expr matrix_start = problem_.is_convolution ? batch * columns : 0;
  if (size_.splits == 1) {
    const bool may_overhang = !problem_.columns.is_multiple_of(size_.columns);
    return [outlet = Outlet(context_, step_row, is_wanted, matrix_start, column, run, problem_.columns, may_overhang)](
               const Lanes& sums) mutable { outlet.finish(sums); };
  }
  // Each part has its own copy of the step's space.
  const plan::Step& step = context_.job.step;
  const Expr start =
      (split * context_.size(step.rows) + step_row) * context_.size(step.columns) + matrix_start + column;
  return [=, &context = context_, width = longest_run(problem_.columns, run)](const Lanes& sums) {
    for (int lane = 0; lane < run; lane += width) {
      context.k.when(is_wanted & (column + lane < columns), [&] {
        context.store(plan::kScratch, start + lane, {sums.begin() + lane, sums.begin() + lane + width});
      });
    }
  };
}

plan::Kernel launch_tiles(const Job& job, const GemmProblem& problem, const TileSize& size, int threads,
                          std::string_view tiling, const std::function<void(Context&, const TilePlace&)>& sum_tile) {
  Context context(job, threads);
  const Size tiles = ceil_div(problem.rows, size.rows) * ceil_div(problem.columns, size.columns);
  context.for_each_group(tiles * problem.batch * size.splits,
                         [&](Expr group) { sum_tile(context, TilePlace(context, problem, size, group)); });
  const plan::Launch launch = context.finish(
      fmt::format("{} {}x{}x{}x{} {}", problem.is_convolution ? "convolution" : "matmul", job.typical(problem.batch),
                  job.typical(problem.rows), job.typical(problem.columns), job.typical(problem.depth), tiling));
  if (size.splits == 1) return {{launch}};
  return {{launch, sum_splits(job, size.splits)},
          job.most(job.step.rows * job.step.columns) * sizeof(float) * size.splits};
}

}  // namespace pumice::gpu
