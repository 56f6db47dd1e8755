// The one matrix-product kernel. A group takes a tile of the result, and walks the depth slab by slab.
#include "gpu/kernels/gemm.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/tiling.hpp"

namespace pumice::gpu {
namespace {

bool multiplies_bytes(const Job& job) { return job.dtype(job.operand(0).tensor) == DType::kU8; }

// One group's work.
class GemmTile {
 public:
  GemmTile(Context& context, const GemmProblem& problem, const Engine& engine, const Tiling& tiling, Expr group)
      : context_(context), k_(context.k), problem_(problem), engine_(engine), tiling_(tiling) {
    const auto next_index = [&](const Size& count) {
      const Expr index = group % context.size(count);
      group = group / context.size(count);
      return index;
    };
    first_column_ = next_index(ceil_div(problem.columns, columns_)) * columns_;
    first_row_ = next_index(ceil_div(problem.rows, rows_)) * rows_;
    batch_ = next_index(problem.batch);
    split_ = tiling.splits == 1 ? 0 : group;
  }

  void run() {
    const MatrixSource left = problem_.left(context_, batch_, engine_.cooperative);
    const MatrixSource right = problem_.right(context_, batch_, engine_.cooperative);
    const TileShape left_shape{rows_, depth_, left.along_depth, engine_.cooperative};
    const TileShape right_shape{columns_, depth_, right.along_depth, engine_.cooperative};
    const int stage_length = left_shape.length() + right_shape.length();

    // The results leave through the memory that the operands came through, in as few turns as that allows. The largest
    // tiles go band by band, since an epilogue for all their elements would not fit the instruction cache.
    const ProductShape& shape = tiling_.product;
    const bool is_exact = multiplies_bytes(context_.job);
    const int length =
        std::max(tiling_.stages * stage_length, shape.spill_length(engine_, is_exact ? shape.units_down : 1));
    const int elements_each = rows_ * columns_ / k_.threads();
    int bands = elements_each > kMaxUnrolledElements ? 1 : shape.units_down;
    while (shape.units_down % bands != 0 || shape.spill_length(engine_, bands) > length) --bands;
    const Memory shared = k_.shared(Type::kU32x4, length);

    const std::array loaders{TileLoader(context_, left, left_shape, first_row_),
                             TileLoader(context_, right, right_shape, first_column_)};
    const auto tiles_at = [&](Expr stage) {
      const Expr base = stage * stage_length;
      return std::array{SharedTile{left_shape, shared, base},
                        SharedTile{right_shape, shared, base + left_shape.length()}};
    };
    if (is_exact) {
      sum_exactly(loaders, tiles_at, shared);
      return;
    }
    TileProduct product(context_, engine_, shape);
    // A small tile has registers to spare, and latency to hide: its epilogue's loads start before all else.
    const bool is_small = bands == shape.units_down && elements_each <= kMaxEarlyElements;
    std::vector<Exit> exits = is_small ? prepare_exits(0, bands) : std::vector<Exit>();
    walk_depth(loaders, tiles_at, product, split_, tiling_.splits);

    k_.loop(0, shape.units_down, bands, [&](Expr band) {
      if (!is_small) exits = prepare_exits(band, bands);
      if (bands < shape.units_down || tiling_.stages > 1) k_.barrier();
      for (int first = 0; first < shape.units_down; first += bands) {  // registers have no index
        k_.when(band == first, [&] { product.spill(shared, 0, first, bands); });
      }
      k_.barrier();
      for (const Exit& exit : exits) exit.finish(product.read(exit.row, exit.column, run_));
    });
  }

 private:
  static constexpr int kMaxEarlyElements = 16;
  static constexpr int kMaxUnrolledElements = 32;

  // A run of results that this thread takes out of shared memory.
  struct Exit {
    Expr row;
    Expr column;
    std::function<void(const Lanes&)> finish;
  };

  using TilesAt = std::function<std::array<SharedTile, 2>(Expr stage)>;

  // Bytes are exact in f16, and sums of their products in f32 for this long: 512 * 255 * 128 is below 2^24.
  static constexpr int kExactDepth = 512;

  // Each part of the depth is a product of floats, and the parts are added as integers.
  void sum_exactly(const std::array<TileLoader, 2>& loaders, const TilesAt& tiles_at, Memory shared) {
    const int bands = tiling_.product.units_down;
    const std::vector<Exit> exits = prepare_exits(0, bands);
    std::vector<Var> totals;
    while (totals.size() < exits.size() * run_) totals.push_back(k_.var(k_.constant(Type::kI32, 0)));
    const Size parts = ceil_div(ceil_div(problem_.depth, depth_), kExactDepth / depth_);
    k_.loop(0, context_.size(parts), 1, [&](Expr part) {
      TileProduct product(context_, engine_, tiling_.product);
      walk_depth(loaders, tiles_at, product, part, parts);
      k_.barrier();
      product.spill(shared, 0, 0, bands);
      k_.barrier();
      auto total = totals.begin();
      for (const Exit& exit : exits) {
        for (const Expr sum : product.read(exit.row, exit.column, run_)) *total++ += convert(round(sum), Type::kI32);
      }
      if (parts != 1) k_.barrier();
    });
    for (auto first = totals.begin(); const Exit& exit : exits) {
      exit.finish({first, first + run_});
      first += run_;
    }
  }

  // Takes one of `parts` even shares of the depth.
  void walk_depth(const std::array<TileLoader, 2>& loaders, const TilesAt& tiles_at, TileProduct& product, Expr part,
                  const Size& parts) {
    const Size all_slabs = ceil_div(problem_.depth, depth_);
    const Size share = ceil_div(all_slabs, max(parts, 1));
    const Expr first = part * context_.size(share);
    const bool is_even = share * parts == all_slabs;
    const Expr count = is_even ? context_.size(share)
                               : max(min(first + context_.size(share), context_.size(all_slabs)), first) - first;

    const int in_flight = tiling_.in_flight;
    std::vector<std::array<TileLoader::Slab, 2>> slabs;
    const auto fetch = [&](int slot, Expr slab) {
      k_.when(slab < count, [&] {
        for (size_t side = 0; side < 2; ++side) loaders.at(side).fetch(slabs[slot].at(side), (first + slab) * depth_);
      });
    };
    const auto multiply = [&](int slot, Expr slab) {
      const std::array<SharedTile, 2> tiles =
          tiles_at(in_flight % tiling_.stages == 0 ? slot % tiling_.stages : slab % tiling_.stages);
      for (size_t side = 0; side < 2; ++side) loaders.at(side).stash(slabs[slot].at(side), tiles.at(side));
      fetch(slot, slab + in_flight);
      k_.barrier();
      product.accumulate(tiles[0], tiles[1]);
      if (tiling_.stages == 1) k_.barrier();
    };
    for (int slot = 0; slot < in_flight; ++slot) {
      slabs.push_back({loaders[0].make_slab(), loaders[1].make_slab()});
      fetch(slot, slot);
    }
    const bool has_whole_rounds = is_even && share.is_multiple_of(in_flight);
    k_.loop(0, count, in_flight, [&](Expr round) {
      for (int slot = 0; slot < in_flight; ++slot) {
        k_.when(slot == 0 || has_whole_rounds ? Expr(true) : round + slot < count,
                [&] { multiply(slot, round + slot); });
      }
    });
  }

  std::vector<Exit> prepare_exits(Expr first_band, int bands) {
    const int band_rows = tiling_.product.band_rows(engine_);
    const int runs_per_row = columns_ / run_;
    const int runs = bands * band_rows * runs_per_row;
    const Expr matrix_rows = context_.size(problem_.rows);
    std::vector<Exit> exits;
    for (int first = 0; first < runs; first += k_.threads()) {
      const bool is_partial = first + k_.threads() > runs;
      const Expr index = is_partial ? min(first + k_.thread(), runs - 1) : first + k_.thread();
      const Expr local_row = index / runs_per_row;
      const Expr local_column =
          (!is_partial && k_.threads() % runs_per_row == 0 ? k_.thread() : index) % runs_per_row * run_;
      Expr row = first_row_ + first_band * band_rows + local_row;
      Expr is_wanted = is_partial ? first + k_.thread() < runs : true;
      if (!problem_.rows.is_multiple_of(rows_)) {
        is_wanted = is_wanted & (row < matrix_rows);
        row = min(row, matrix_rows - 1);
      }
      exits.push_back({local_row, local_column, destination(row, first_column_ + local_column, is_wanted)});
    }
    return exits;
  }

  // The epilogue, or for a part of the depth, its own copy of the step's space in scratch memory.
  std::function<void(const Lanes&)> destination(Expr row, Expr column, Expr is_wanted) {
    const Expr step_row = problem_.is_convolution ? row : batch_ * context_.size(problem_.rows) + row;
    const Expr columns = context_.size(problem_.columns);
    const Expr first_column = problem_.is_convolution ? batch_ * columns : 0;
    if (tiling_.splits == 1) {
      return [outlet = Outlet(context_, step_row, is_wanted, first_column, column, run_, problem_.columns)](
                 const Lanes& sums) mutable { outlet.finish(sums); };
    }
    const plan::Step& step = context_.job.step;
    const Expr start =
        (split_ * context_.size(step.rows) + step_row) * context_.size(step.columns) + first_column + column;
    return [=, this, width = longest_run(problem_.columns, run_)](const Lanes& sums) {
      for (int lane = 0; lane < run_; lane += width) {
        k_.when(is_wanted & (column + lane < columns), [&] {
          context_.store(plan::kScratch, start + lane, {sums.begin() + lane, sums.begin() + lane + width});
        });
      }
    };
  }

  Context& context_;
  Kernel& k_;
  const GemmProblem& problem_;
  const Engine& engine_;
  const Tiling& tiling_;
  const int rows_ = tiling_.product.rows(engine_);
  const int columns_ = tiling_.product.columns(engine_);
  const int depth_ = tiling_.depth(engine_);
  // Results a thread takes at once: 16 bytes of f16 where every thread gets some.
  const int run_ = engine_.cooperative && rows_ * columns_ >= 8 * k_.threads() ? 8 : 4;
  Expr first_row_ = 0;
  Expr first_column_ = 0;
  Expr batch_ = 0;
  Expr split_ = 0;
};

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

plan::Kernel generate_gemm(const Job& job, const GemmProblem& problem) {
  const Engine engine = Engine::for_job(job, 2);
  const GemmSizes sizes{job.typical(problem.batch), job.typical(problem.rows), job.typical(problem.columns),
                        job.typical(problem.depth), problem.is_convolution,    multiplies_bytes(job)};
  Tiling tiling = choose_tiling(sizes, engine, job.target);
  const uint64_t scratch_bytes = job.most(job.step.rows * job.step.columns) * sizeof(float) * tiling.splits;
  if (scratch_bytes > job.target.max_binding_bytes) tiling.splits = 1;

  Context context(job, tiling.threads(engine));
  const Size tiles =
      ceil_div(problem.rows, tiling.product.rows(engine)) * ceil_div(problem.columns, tiling.product.columns(engine));
  context.for_each_group(tiles * problem.batch * tiling.splits,
                         [&](Expr group) { GemmTile(context, problem, engine, tiling, group).run(); });
  const plan::Launch launch =
      context.finish(fmt::format("{} {}x{}x{}x{} {}", problem.is_convolution ? "convolution" : "matmul", sizes.batch,
                                 sizes.rows, sizes.columns, sizes.depth, describe(tiling, engine)));
  if (tiling.splits == 1) return {{launch}};
  return {{launch, sum_splits(job, tiling.splits)}, scratch_bytes};
}

plan::Kernel generate_matmul(const Job& job) {
  const plan::Access& a = job.operand(0);
  const plan::Access b{job.operand(1).tensor, job.operand(1).layout.transposed({0, 2, 1})};
  const auto source = [](const plan::Access& access) {
    return [&access](Context& context, Expr batch, bool cooperative) {
      return strided_source(context, access, batch, cooperative);
    };
  };
  return generate_gemm(job, {a.layout.extent(0), a.layout.extent(1), b.layout.extent(1), a.layout.extent(2), false,
                             source(a), source(b)});
}

}  // namespace pumice::gpu
