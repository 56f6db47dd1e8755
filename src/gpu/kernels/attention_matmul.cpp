// A matmul by attention's weights, for any device. A workgroup takes a block of rows, and walks the columns in blocks.
//
//               +-----+     +-----+
//               | B^T |     | D^T |
//        +---+  +-----+     +-----+                       +-------+   +-------+   +---------+
//   rows | A |  |score|  ,  |C D^T|  ----- weigh ----->   |weights| x | right | = | results |
//        +---+  +-----+     +-----+                       +-------+   +-------+   +---------+
//               columns     for a gradient
//
// All three are tiled GEMMs, whose operands pass through shared memory a slice at a time. The statistics are known, so
// unlike in flash attention a weight depends on no other, and the results stay in their accumulator to the end.
#include "graph/attention_matmul.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/check.hpp"
#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/tile_accumulator.hpp"

namespace pumice::gpu {
namespace {

using Operands = AttentionMatMulOperands<plan::Access>;
constexpr int64_t kUnbounded = op::Attention::kUnbounded;

int head_size(const plan::Access& operand) { return static_cast<int>(operand.layout.extent(2).constant()); }

struct Blocking {
  Engine engine;
  int threads = 0;
  TilePartition scores;
  TilePartition results;
  int score_matrices = 1;  ///< Two for a gradient.
  int head_slice = 0;
  int column_slice = 0;  ///< Of the right operand.

  int rows() const { return scores.rows(engine); }
  int columns() const { return scores.columns(engine); }
  int width() const { return results.columns(engine); }
  /// Each slice of the weights is a tile of its own.
  TileShape weights() const { return {rows(), column_slice, true, engine.format}; }
  int spill_length() const { return scores.spill_length(engine, scores.units_down); }

  // Shared memory holds the weights, and after them in turn: slices of two factors, the scores, and a slice of the
  // right operand. In the end it holds a band of the results.
  int weights_length() const { return columns() / column_slice * weights().length(); }
  int second_factor_start() const { return weights_length() + longest_tile(rows(), head_slice, engine.format); }
  int length() const {
    return std::max({second_factor_start() + longest_tile(columns(), head_slice, engine.format),
                     weights_length() + score_matrices * spill_length(),
                     weights_length() + longest_tile(width(), column_slice, engine.format),
                     results.spill_length(engine, 1)});
  }
};

// Fits blockings to a device, and estimates their times.
class BlockingRanker {
 public:
  BlockingRanker(const Job& job, const op::AttentionMatMul& matmul) : job_(job), matmul_(matmul) {}

  std::vector<Blocking> rank() const {
    std::vector<std::pair<double, Blocking>> costed;
    for (int threads = std::max(engine_.subtile_threads, 32); threads <= std::min(256, job_.largest_workgroup());
         threads *= 2) {
      for (int rows = std::max(engine_.unit.m, 8); rows <= 128; rows *= 2) {
        for (int columns = std::max({engine_.unit.n, engine_.unit.k, 16}); columns <= 64; columns *= 2) {
          costed.push_back(with_best_slices({engine_, threads, partition(threads, rows, columns),
                                             partition(threads, rows, width_), matmul_.is_gradient ? 2 : 1}));
        }
      }
    }
    return best_first(std::move(costed));
  }

 private:
  // The constants are instructions of one thread, or cycles that it waits, fitted to timings on a Hopper GPU.
  static constexpr double kChunkCost = 3;    // reading a chunk of shared memory
  static constexpr double kStashCost = 24;   // bringing one there
  static constexpr double kWeightCost = 24;  // making a score a weight
  static constexpr double kSliceLatency = 400;
  static constexpr double kStarvedFactor = 8;  // where a SIMD unit has no second subgroup to run
  static constexpr int kOtherRegisters = 28;

  // Of one thread, for a unit of K.
  double step_cost(const TilePartition& shape) const {
    const auto [m, n, k] = engine_.unit;
    const double multiply_adds = 1.0 * shape.units_down * shape.units_across * m * n * k;
    const double chunks = 1.0 * (shape.units_down * m + shape.units_across * n) * k / engine_.format.per_chunk();
    const double rate = engine_.multiply_adds_per_cycle(job_.target);
    return (multiply_adds * architecture_.multiply_adds_per_cycle / rate + kChunkCost * chunks) /
           engine_.subtile_threads;
  }

  TilePartition partition(int threads, int rows, int columns) const {
    const int subtiles = threads / engine_.subtile_threads;
    const int down = rows / engine_.unit.m, across = ceil_div(columns, engine_.unit.n);
    TilePartition best{down, across};
    for (int subtiles_down = 1; subtiles_down <= std::min(subtiles, down); subtiles_down *= 2) {
      const int units_across = ceil_div(across, subtiles / subtiles_down);
      const TilePartition shape{down / subtiles_down, units_across, subtiles_down, ceil_div(across, units_across)};
      if (step_cost(shape) < step_cost(best)) best = shape;
    }
    return best;
  }

  int sums(const TilePartition& shape) const {
    return shape.units_down * shape.units_across * engine_.unit.m * engine_.unit.n / engine_.subtile_threads;
  }
  int chunks(const Blocking& blocking, int outer, int depth) const {
    return ceil_div(outer * depth, engine_.format.per_chunk() * blocking.threads);
  }
  int factor_chunks(const Blocking& blocking) const {
    return chunks(blocking, blocking.rows(), blocking.head_slice) +
           chunks(blocking, blocking.columns(), blocking.head_slice);
  }

  // Of a thread. A chunk in flight has its words as stored, and an address.
  int registers(const Blocking& blocking) const {
    const int in_flight = std::max(factor_chunks(blocking), chunks(blocking, blocking.width(), blocking.column_slice));
    const int words = engine_.format.per_chunk() * static_cast<int>(size_of(job_.dtype(in_.a.tensor))) / 4;
    const auto operands = [&](const TilePartition& shape) {
      const auto [m, n, k] = engine_.unit;
      return (m + shape.units_across * n) * k / engine_.format.per_word() * architecture_.fragment_operand_copies /
             engine_.subtile_threads;
    };
    return kOtherRegisters + sums(blocking.results) + in_flight * (words + 2) +
           std::max(blocking.score_matrices * sums(blocking.scores) + operands(blocking.scores),
                    operands(blocking.results));
  }

  double cycles(const Blocking& blocking) const {
    const int bytes = 16 * blocking.length();
    if (bytes > job_.target.shared_memory_bytes) return INFINITY;
    const int factor_slices = ceil_div(head_size(in_.a), blocking.head_slice) +
                              (in_.c ? ceil_div(head_size(*in_.c), blocking.head_slice) : 0);
    const int column_slices = blocking.columns() / blocking.column_slice;
    // A spilled register is stored and loaded in every step. Long code is slow to build on an emulator.
    const int spills = std::max(0, registers(blocking) - architecture_.registers_per_thread) +
                       (job_.target.is_emulated ? registers(blocking) : 0);
    const auto slice_cost = [&](const TilePartition& shape, int depth, int chunks) {
      return (step_cost(shape) + 8 * kChunkCost * spills) * depth / engine_.unit.k + kStashCost * chunks;
    };
    const double instructions =
        factor_slices * slice_cost(blocking.scores, blocking.head_slice, factor_chunks(blocking)) +
        column_slices * slice_cost(blocking.results, blocking.column_slice,
                                   chunks(blocking, blocking.width(), blocking.column_slice)) +
        kWeightCost * blocking.rows() * blocking.columns() / blocking.threads;

    const int lanes = round_up(blocking.threads, architecture_.subgroup_size);
    const int resident = std::max(1, std::min({architecture_.shared_bytes_per_core / bytes,
                                               architecture_.registers_per_core / (registers(blocking) * lanes),
                                               architecture_.threads_per_core / lanes}));
    const plan::Layout& a = in_.a.layout;
    const int64_t workgroups =
        ceil_div(job_.typical(a.extent(0)) * ceil_div(job_.typical(a.extent(1)), blocking.rows()), job_.target.cores);
    const double work = static_cast<double>(workgroups) * instructions * lanes / architecture_.multiply_adds_per_cycle;
    const double latency = static_cast<double>(ceil_div(workgroups, resident)) *
                           (2 * instructions + kSliceLatency * (factor_slices + column_slices + 1));
    // A bound cuts off a triangle, but for the blocks on its diagonal.
    const bool has_bound = std::min(matmul_.columns_before, matmul_.columns_after) != kUnbounded;
    const int64_t columns = job_.typical(in_.b.layout.extent(1));
    const int64_t seen = has_bound ? std::min(columns, (columns + blocking.rows() + blocking.columns()) / 2) : columns;
    const auto blocks = static_cast<double>(std::max<int64_t>(1, ceil_div(seen, blocking.columns())));
    const bool starves = resident * lanes < 2 * architecture_.simd_units_per_core * architecture_.subgroup_size;
    return blocks * std::hypot(work, latency) * (starves ? kStarvedFactor : 1);
  }

  std::pair<double, Blocking> with_best_slices(Blocking blocking) const {
    std::pair<double, Blocking> best{INFINITY, blocking};
    const int step = engine_.unit.k;
    const int padded = round_up(head_size(in_.a), step);
    for (blocking.head_slice = padded; blocking.head_slice >= step; blocking.head_slice -= step) {
      if (padded % blocking.head_slice != 0) continue;
      for (blocking.column_slice = blocking.columns(); blocking.column_slice >= step; blocking.column_slice /= 2) {
        if (const double time = cycles(blocking); time < best.first) best = {time, blocking};
      }
    }
    return best;
  }

  const Job& job_;
  const op::AttentionMatMul& matmul_;
  const GpuArchitecture& architecture_ = job_.target.architecture;
  const Operands in_ = Operands::of(matmul_, job_.operands());
  const Engine engine_ = Engine::for_job(job_, 3);
  const int width_ = head_size(in_.right);
};

// One workgroup's work.
class RowBlock {
 public:
  RowBlock(Context& context, const op::AttentionMatMul& matmul, const Blocking& blocking, Expr batch, Expr first_row)
      : context_(context), matmul_(matmul), blocking_(blocking), batch_(batch), first_row_(first_row) {}

  void run() {
    const int step = blocking_.columns();
    const Expr first = (first_row_ - min(first_row_, matmul_.columns_before)) / step * step;
    const Expr end = min(columns_, first_row_ + (blocking_.rows() + matmul_.columns_after));
    const auto add_block = [&](Expr first_column) {
      std::vector<TileAccumulator> products = {multiply(in_.a, in_.b, first_column)};
      if (in_.c) products.push_back(multiply(*in_.c, *in_.d, first_column));
      for (int start = blocking_.weights_length(); TileAccumulator& product : products) {
        product.spill(shared_, start, 0, blocking_.scores.units_down);
        start += blocking_.spill_length();
      }
      right_loader_.fetch(right_registers_, first_column);
      k_.barrier();
      store_weights(products, first_column);
      k_.barrier();
      add_results(first_column);
    };
    k_.loop(matmul_.columns_before == kUnbounded ? 0 : first, matmul_.columns_after == kUnbounded ? columns_ : end,
            step, add_block, Unrolling::kNone);
    finish();
  }

 private:
  SharedTile tile(const MatrixSource& source, int outer, int tile_k, int base) const {
    return {{outer, tile_k, source.along_k, engine_.format}, shared_, base};
  }

  TileAccumulator multiply(const plan::Access& left, const plan::Access& right, Expr first_column) const {
    const MatrixSource rows = strided_source(context_, left, batch_), columns = strided_source(context_, right, batch_);
    const int slice = blocking_.head_slice;
    const SharedTile row_tile = tile(rows, blocking_.rows(), slice, blocking_.weights_length());
    const SharedTile column_tile = tile(columns, blocking_.columns(), slice, blocking_.second_factor_start());
    const TileLoader row_loader(context_, rows, row_tile.shape, first_row_);
    const TileLoader column_loader(context_, columns, column_tile.shape, first_column);
    const TileLoader::Registers row_registers = row_loader.make_registers();
    const TileLoader::Registers column_registers = column_loader.make_registers();
    const auto fetch = [&](Expr first_k) {
      row_loader.fetch(row_registers, first_k);
      column_loader.fetch(column_registers, first_k);
    };

    TileAccumulator product(context_, engine_, blocking_.scores);
    fetch(0);
    const auto multiply_slice = [&](Expr first_k) {
      row_loader.stash(row_registers, row_tile);
      column_loader.stash(column_registers, column_tile);
      k_.when(first_k + slice < head_size(left), [&] { fetch(first_k + slice); });
      k_.barrier();
      product.accumulate(row_tile, column_tile);
      k_.barrier();
    };
    k_.loop(0, head_size(left), slice, multiply_slice, Unrolling::kNone);
    return product;
  }

  // Some neighbours in a row of an operand of m by n. Those past its edges repeat others.
  Exprs load(const plan::Access& operand, Expr row, Expr column, int count) const {
    const auto& [tensor, layout] = operand;
    const Expr start = context_.offset(layout, batch_, min(row, rows_ - 1));
    if (layout.is_uniform(2)) return Exprs(count, context_.load(tensor, start, 1)[0]);
    const int run = longest_run(layout, 2, 4);
    Exprs values;
    for (int i = 0; i < count; i += run) {
      const Expr offset = start + context_.offset(layout.axes[2], min(column + i, columns_ - run));
      std::ranges::copy(context_.load(tensor, offset, run), std::back_inserter(values));
    }
    return values;
  }

  Expr is_seen(Expr row, Expr column) const {
    Expr is_seen = has_whole_blocks_ ? Expr(true) : column < columns_;
    if (matmul_.columns_before != kUnbounded) is_seen = is_seen & (row <= column + matmul_.columns_before);
    if (matmul_.columns_after != kUnbounded) is_seen = is_seen & (column <= row + matmul_.columns_after);
    return is_seen;
  }

  Expr is_dropped(Expr seed) const {
    for (const auto [shift, factor] : kDropoutHash) seed = (seed ^ (seed >> shift)) * factor;
    return seed < dropout_threshold(matmul_);
  }

  // `products` has a b^T, and for a gradient c d^T.
  Exprs weigh(std::span<const Exprs> products, Expr row, Expr column) const {
    const int count = static_cast<int>(products[0].size());
    const auto values = [&](const std::optional<plan::Access>& operand) {
      return operand ? load(*operand, row, column, count) : Exprs();
    };
    const Exprs maxima = values(in_.maxima), factors = values(in_.factors), deltas = values(in_.deltas),
                bias = values(in_.bias), row_seeds = values(in_.row_seeds), column_seeds = values(in_.column_seeds);
    Exprs weights;
    for (int i = 0; i < count; ++i) {
      const auto dropped = [&](Expr x) {
        return in_.row_seeds ? select(is_dropped(row_seeds[i] + column_seeds[i]), 0.0, x) : x;
      };
      const Expr score = in_.bias ? fma(products[0][i], matmul_.scale, bias[i]) : products[0][i] * matmul_.scale;
      const Expr weight = relaxed_mul(exp(score - maxima[i]), factors[i]);
      const Expr term = in_.c ? relaxed_mul(weight, dropped(products[1][i]) - deltas[i]) : dropped(weight);
      weights.push_back(select(is_seen(row, column + i), term, 0.0));
    }
    return weights;
  }

  SharedTile weight_tile(Expr slice) const {
    return {blocking_.weights(), shared_, slice * blocking_.weights().length()};
  }

  void store_weights(std::span<const TileAccumulator> accumulators, Expr first_column) const {
    const int chunk = engine_.format.per_chunk();
    const int chunks_per_row = blocking_.columns() / chunk;
    const auto store_chunk = [&](Expr index) {
      const Expr row = index / chunks_per_row, column = index % chunks_per_row * chunk;
      std::vector<Exprs> products;
      for (const TileAccumulator& accumulator : accumulators) products.push_back(accumulator.read(row, column, chunk));
      weight_tile(column / blocking_.column_slice)
          .store(context_, row, column % blocking_.column_slice / chunk,
                 weigh(products, first_row_ + row, first_column + column));
    };
    k_.loop(k_.thread(), blocking_.rows() * chunks_per_row, k_.threads(), store_chunk, Unrolling::kNone);
  }

  void add_results(Expr first_column) {
    const int slice = blocking_.column_slice;
    const bool takes_every_slice = has_whole_blocks_ || slice == blocking_.columns();
    const Expr end = takes_every_slice ? blocking_.columns() : min(columns_ - first_column, blocking_.columns());
    const auto multiply_slice = [&](Expr column) {
      right_loader_.stash(right_registers_, right_tile_);
      k_.when(column + slice < end, [&] { right_loader_.fetch(right_registers_, first_column + column + slice); });
      k_.barrier();
      results_.accumulate(weight_tile(column / slice), right_tile_);
      k_.barrier();
    };
    k_.loop(0, end, slice, multiply_slice, Unrolling::kNone);
  }

  // The results cross shared memory a band at a time, so that one short loop has the epilogue.
  void finish() {
    constexpr int kRun = 4;
    const int bands = blocking_.results.units_down;
    const int band_rows = blocking_.results.band_rows(engine_);
    const int runs_per_row = blocking_.width() / kRun;
    const auto finish_band = [&](Expr band) {
      for (int known = 0; known < bands; ++known) k_.when(band == known, [&] { results_.spill(shared_, 0, known, 1); });
      k_.barrier();
      const auto finish_run = [&](Expr run) {
        const Expr row = first_row_ + band * band_rows + run / runs_per_row;
        const Expr column = run % runs_per_row * kRun;
        Outlet(context_, batch_ * rows_ + min(row, rows_ - 1), row < rows_, 0, column, kRun, context_.job.step.columns)
            .finish(results_.read(run / runs_per_row, column, kRun));
      };
      k_.loop(k_.thread(), band_rows * runs_per_row, k_.threads(), finish_run, Unrolling::kNone);
      if (bands > 1) k_.barrier();
    };
    k_.loop(0, bands, 1, finish_band, Unrolling::kNone);
  }

  Context& context_;
  const op::AttentionMatMul& matmul_;
  const Blocking& blocking_;
  const Expr batch_;
  const Expr first_row_;
  Kernel& k_ = context_.k;
  const Engine& engine_ = blocking_.engine;
  const Operands in_ = Operands::of(matmul_, context_.job.operands());
  const Expr rows_ = context_.size(in_.a.layout.extent(1));
  const Expr columns_ = context_.size(in_.b.layout.extent(1));
  const bool has_whole_blocks_ = in_.b.layout.extent(1).is_multiple_of(blocking_.columns());
  const Memory shared_ = k_.shared(Type::kU32x4, blocking_.length());

  const MatrixSource right_ =
      strided_source(context_, {in_.right.tensor, in_.right.layout.transposed({0, 2, 1})}, batch_);
  const SharedTile right_tile_ = tile(right_, blocking_.width(), blocking_.column_slice, blocking_.weights_length());
  const TileLoader right_loader_{context_, right_, right_tile_.shape, 0};
  const TileLoader::Registers right_registers_ = right_loader_.make_registers();
  TileAccumulator results_{context_, engine_, blocking_.results};
};

}  // namespace

plan::Kernel generate_attention_matmul(const Job& job, const op::AttentionMatMul& matmul) {
  const std::vector<Blocking> ranked = BlockingRanker(job, matmul).rank();
  require<UnsupportedError>(!ranked.empty(), "the device's workgroups are too small for attention of this head size");
  const Blocking blocking = job.pick(ranked);

  const plan::Layout& a = job.operand(0).layout;
  const Size blocks = ceil_div(a.extent(1), blocking.rows());
  Context context(job, blocking.threads);
  context.for_each_workgroup(a.extent(0) * blocks, [&](Expr workgroup) {
    // The rows that see the most columns go first.
    const Expr count = context.size(blocks), turn = workgroup % count;
    const Expr block = matmul.columns_after == kUnbounded ? turn : count - 1 - turn;
    RowBlock(context, matmul, blocking, workgroup / count, block * blocking.rows()).run();
  });
  return {{context.finish(fmt::format("attention {} {}x{}x{}x{} {} {}x{} by {} slices {},{}",
                                      matmul.is_gradient ? "gradient" : "matmul", job.typical(a.extent(0)),
                                      job.typical(a.extent(1)), job.typical(job.operand(1).layout.extent(1)),
                                      a.extent(2), blocking.engine.name(), blocking.rows(), blocking.columns(),
                                      blocking.threads, blocking.head_slice, blocking.column_slice))}};
}

}  // namespace pumice::gpu
