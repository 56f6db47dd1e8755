// Where one workgroup's tile of a GEMM lies, which part of K it sums, and where its results go.
#include "gpu/kernels/gemm_tile.hpp"

#include <fmt/format.h>

#include "gpu/kernels/kernels.hpp"

namespace pumice::gpu {
namespace {

plan::Launch sum_splits(const Job& job, const GemmProblem& problem, int splits) {
  return launch_pointwise(
      job, "sum of splits", longest_run(job.step.columns, 4), [&](Context& context, Expr row, Expr column, int width) {
        const Expr start = context.size(problem.scratch_words) + row * context.size(job.step.columns) + column;
        Exprs sums = context.load(plan::kScratch, start, width);
        for (int split = 1; split < splits; ++split) {
          const Exprs part =
              context.load(plan::kScratch, start + split * context.size(job.step.rows * job.step.columns), width);
          for (int component = 0; component < width; ++component)
            sums[component] = relaxed_add(sums[component], part[component]);
        }
        return sums;
      });
}

// The workgroups that run at one time should share rows and columns, so that the cache serves most of their loads. So
// where weights are too wide for it, workgroups go down a band of this many tiles before they go across (swizzling).
int count_band_rows(const Job& job, const GemmProblem& problem, const TileSize& size) {
  constexpr int kBandRows = 1024;
  constexpr int64_t kWide = 2048;
  const bool pays = job.typical(problem.columns) > kWide && job.typical(problem.rows) > kBandRows;
  return pays ? kBandRows / size.rows : 1;
}

}  // namespace

KShare::KShare(Context& context, const Size& k_extent, int tile_k, Expr part, const Size& parts)
    : most(ceil_div(ceil_div(k_extent, tile_k), max(parts, 1))),
      is_even(most * parts == ceil_div(k_extent, tile_k)),
      first(part * context.size(most)),
      count(is_even ? context.size(most)
                    : min(context.size(most), context.size(ceil_div(k_extent, tile_k)) -
                                                  min(first, context.size(ceil_div(k_extent, tile_k))))) {}

TilePlace::TilePlace(Context& context, const GemmProblem& problem, const TileSize& size, Expr workgroup)
    : context_(context), problem_(problem), size_(size) {
  const auto next_index = [&](const Size& count) {
    const Expr index = workgroup % context.size(count);
    workgroup = workgroup / context.size(count);
    return index;
  };
  const Size tile_rows = ceil_div(problem.rows, size.rows), tile_columns = ceil_div(problem.columns, size.columns);
  if (const int band = count_band_rows(context.job, problem, size); band > 1) {
    const Expr tile = next_index(tile_rows * tile_columns);
    const Expr top = tile / context.size(tile_columns * band) * band;
    const Expr place = tile - top * context.size(tile_columns);
    const Expr height = tile_rows.is_multiple_of(band) ? band : min(context.size(tile_rows) - top, band);
    first_column = place / height * size.columns;
    first_row = (top + place % height) * size.rows;
  } else {
    first_column = next_index(tile_columns) * size.columns;
    first_row = next_index(tile_rows) * size.rows;
  }
  batch = next_index(problem.batch);
  split = size.splits == 1 ? 0 : workgroup;
}

Exprs TilePlace::load_column_sums(Expr matrix_start, Expr column, int run) const {
  const int width = longest_run(problem_.columns, run);
  Exprs sums;
  for (int first = 0; first < run; first += width) {
    const Expr inside = min(column + first, context_.size(problem_.columns) - width);
    std::ranges::copy(context_.load(context_.job.operand(2).tensor, matrix_start + inside, width),
                      std::back_inserter(sums));
  }
  return sums;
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
    Outlet outlet(context_, step_row, is_wanted, matrix_start, column, run, problem_.columns, may_overhang);
    const Exprs offsets = size_.adds_column_sums ? load_column_sums(matrix_start, column, run) : Exprs();
    return [outlet, offsets](Exprs sums) mutable {
      for (size_t i = 0; i < offsets.size(); ++i) sums[i] = sums[i] + offsets[i] * 128;
      outlet.finish(sums);
    };
  }
  // Each split stores its partial sums in a copy of the step's space of its own.
  const plan::Step& step = context_.job.step;
  const Expr start = context_.size(problem_.scratch_words) +
                     (split * context_.size(step.rows) + step_row) * context_.size(step.columns) + matrix_start +
                     column;
  return [=, &context = context_, width = longest_run(problem_.columns, run)](const Exprs& sums) {
    for (int component = 0; component < run; component += width) {
      context.k.when(is_wanted & (column + component < columns), [&] {
        context.store(plan::kScratch, start + component, {sums.begin() + component, sums.begin() + component + width});
      });
    }
  };
}

plan::Kernel launch_tiles(const Job& job, const GemmProblem& problem, const TileSize& size, int threads,
                          std::string_view tiling, const std::function<void(Context&, const TilePlace&)>& sum_tile) {
  Context context(job, threads);
  const Size tiles = ceil_div(problem.rows, size.rows) * ceil_div(problem.columns, size.columns);
  context.for_each_workgroup(tiles * problem.batch * size.splits,
                             [&](Expr workgroup) { sum_tile(context, TilePlace(context, problem, size, workgroup)); });
  const plan::Launch launch = context.finish(
      fmt::format("{} {}x{}x{}x{} {}", problem.is_convolution ? "convolution" : "matmul", job.typical(problem.batch),
                  job.typical(problem.rows), job.typical(problem.columns), job.typical(problem.k_extent), tiling));
  const uint64_t filled = job.most(problem.scratch_words) * sizeof(float);
  if (size.splits == 1) return {{launch}, filled};
  return {{launch, sum_splits(job, problem, size.splits)},
          filled + job.most(job.step.rows * job.step.columns) * sizeof(float) * size.splits};
}

}  // namespace pumice::gpu
