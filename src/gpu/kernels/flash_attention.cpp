// Flash attention for any device: FlashAttention-2 with thread tiling. A workgroup takes a block of queries, and walks
// the keys in blocks.
//
//                     +-------+
//                     |##K^T##|  a slice of the head
//                     |       |
//                     +-------+
//            +--+--+  +-------+                        +---+---+   +-----+   +---------+
//    queries |#Q|  |  |scores |  -- online softmax --> |weights| x |##V##| = | results |
//            +--+--+  +-------+                        +---+---+   |     |   +---------+
//                       keys                                       +-----+
//
// Both matmuls are tiled GEMMs with their sums in registers. Their operands pass through shared memory a slice (#) at a
// time, so that any head size fits, and each slice is fetched while an earlier one is multiplied. One thread owns each
// row's maximum and total, and meets the others in shared memory. With no subgroup operation in the kernel, a driver is
// free to choose the subgroup size that suits the registers.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/check.hpp"
#include "gpu/kernels/key_blocks.hpp"
#include "gpu/kernels/tile_accumulator.hpp"

namespace pumice::gpu {
namespace {

constexpr int kUnit = 4;  // the side of a plain engine's unit

struct Blocking {
  Engine engine;
  TilePartition scores;
  TilePartition results;
  int head_size = 0;
  int head_slice = 0;
  int key_slice = 0;  ///< Of the values.

  int threads() const { return scores.subtiles(); }
  int queries() const { return scores.rows(engine); }
  int keys() const { return scores.columns(engine); }
  int columns() const { return results.columns(engine); }
  int head_slices() const { return ceil_div(head_size, head_slice); }

  // Shared memory holds a slice of the queries or else the weights, and then a slice of the keys or the values.
  TileShape weights(int count) const { return {queries(), count, false, engine.format}; }
  int right_start() const {
    return std::max(longest_tile(queries(), head_slice, engine.format), weights(keys()).length());
  }
  int length() const {
    const int right =
        std::max(longest_tile(keys(), head_slice, engine.format), longest_tile(columns(), key_slice, engine.format));
    return std::max(right_start() + right, results.spill_length(engine, 1));
  }
  // Beside that, each thread has a number for each of its rows, and each row has two.
  int row_pitch() const { return queries() + 1; }
  int shared_bytes() const { return 16 * length() + 4 * (scores.subtiles_across + 2) * row_pitch() + 16; }
};

int sums_of(const TilePartition& partition) { return partition.units_down * partition.units_across * kUnit * kUnit; }

class BlockingRanker {
 public:
  /// Unless it `is_choosy`, it offers all that the device can run, however badly.
  BlockingRanker(const Job& job, const op::Attention& attention, bool is_choosy)
      : job_(job), attention_(attention), is_choosy_(is_choosy) {}

  std::vector<Blocking> rank() const {
    std::vector<std::pair<double, Blocking>> ranked;
    for (const auto& [down, across] : {std::pair{1, 1}, {2, 1}, {2, 2}}) {
      if (target_.is_emulated && down > 1) continue;  // long code is slow to build there
      for (const int lanes : {8, 16, 32}) {
        for (int row_groups = 2; row_groups * lanes <= std::min(kMostThreads, target_.max_workgroup_threads);
             row_groups *= 2) {
          for (const bool pairs : {true, false})
            if (const std::optional<Blocking> blocking = fit({down, across, row_groups, lanes, 1, pairs}))
              ranked.emplace_back(estimate(*blocking) * (pairs ? 1 : 1.05), *blocking);
        }
      }
    }
    return best_first(std::move(ranked));
  }

 private:
  static constexpr int kMostThreads = 512;
  static constexpr int kOtherRegisters = 28;  // for indices, and what compilers keep beyond the least that they could

  // What things cost, in multiply-adds of one thread.
  static constexpr double kChunkCost = 5;   // reading a chunk of shared memory
  static constexpr double kStashCost = 24;  // bringing one there
  static constexpr double kScoreCost = 12;  // making a score a weight
  static constexpr double kSliceCycles = 250;
  static constexpr double kCyclesPerInstruction = 0.5;  // that a subgroup waits, beyond issuing it

  Engine choose_engine() const {
    const auto is_f16 = [&](const plan::Access& operand) { return job_.dtype(operand.tensor) == DType::kF16; };
    const bool gains = target_.dots.halves || architecture_.reads_halves;
    return Engine::plain(gains && std::ranges::all_of(job_.operands().first(3), is_f16) ? DType::kF16 : DType::kF32);
  }

  // A step of a matmul, for one thread.
  double step_cost(const TilePartition& partition) const {
    const double rate = engine_.multiply_adds_per_cycle(target_);
    return sums_of(partition) * engine_.unit.k * architecture_.multiply_adds_per_cycle / rate +
           kChunkCost * kUnit * (partition.units_down + partition.units_across);
  }

  // The results need not lie as the scores do, and may leave some threads idle.
  std::optional<TilePartition> partition_results(const TilePartition& scores) const {
    const int units_down = scores.units_down * scores.subtiles_down;
    const int units_across = ceil_div(static_cast<int>(job_.step.columns.constant()), kUnit);
    std::optional<TilePartition> best;
    for (const int down : {1, 2}) {
      const int across = ceil_div(units_across, scores.subtiles() / (units_down / down));
      const int rows = units_down / down;
      const TilePartition partition{
          down, across, rows, ceil_div(units_across, across), 1, scores.pairs_rows && rows % 2 == 0};
      if (!best || step_cost(partition) < step_cost(*best)) best = partition;
    }
    return best;
  }

  int chunks_each(const Blocking& blocking, int elements) const {
    return ceil_div(elements, engine_.format.per_chunk() * blocking.threads());
  }
  // A chunk in flight has its words as they were stored, and an address.
  int loading_registers(const Blocking& blocking, int elements) const {
    const int words = engine_.format.per_chunk() * static_cast<int>(size_of(job_.dtype(job_.operand(1).tensor))) / 4;
    return chunks_each(blocking, elements) * (words + 1);
  }

  int registers(const Blocking& blocking) const {
    const auto operands = [&](const TilePartition& partition) {
      const bool unpacks = engine_.format.per_word() > 1 && !target_.dots.halves;
      return (partition.units_across + 1) * kUnit * kUnit + (unpacks ? kUnit * kUnit : 0);
    };
    const int keys = loading_registers(blocking, (blocking.queries() + blocking.keys()) * blocking.head_slice);
    const int values = loading_registers(blocking, blocking.columns() * blocking.key_slice);
    const int scoring = sums_of(blocking.scores) + operands(blocking.scores) + (blocking.head_slices() > 1 ? keys : 0);
    const int weighing = sums_of(blocking.scores) + values + (job_.operands().size() > 3 ? kUnit * kUnit : 0);
    const int adding = operands(blocking.results) + keys + (blocking.key_slice < blocking.keys() ? values : 0);
    return kOtherRegisters + sums_of(blocking.results) + std::max({scoring, weighing, adding});
  }

  int resident(const Blocking& blocking) const {
    const int threads = round_up(blocking.threads(), architecture_.subgroup_size);
    return std::min({architecture_.shared_bytes_per_core / blocking.shared_bytes(),
                     architecture_.registers_per_core / (registers(blocking) * threads),
                     architecture_.threads_per_core / threads});
  }

  bool fits(const Blocking& blocking) const {
    const int subgroups = architecture_.shared_bytes_per_core / blocking.shared_bytes() *
                          ceil_div(blocking.threads(), architecture_.subgroup_size);
    const bool suits = registers(blocking) <= architecture_.registers_per_thread && resident(blocking) > 0 &&
                       subgroups >= 2 * architecture_.simd_units_per_core;
    return blocking.shared_bytes() <= target_.shared_memory_bytes && (suits || !is_choosy_);
  }

  // The longest slices that fit. They divide the head, and those of the values take no more memory than the keys'.
  std::optional<Blocking> fit(const TilePartition& scores) const {
    const std::optional<TilePartition> results = partition_results(scores);
    if (!results) return std::nullopt;
    const int step = engine_.unit.k;
    Blocking blocking{engine_, scores, *results, static_cast<int>(job_.operand(0).layout.extent(2).constant())};
    const int padded = round_up(blocking.head_size, blocking.head_size > 32 ? 8 : step);
    for (blocking.head_slice = padded; blocking.head_slice >= step; blocking.head_slice -= step) {
      if (padded % blocking.head_slice != 0) continue;
      blocking.key_slice = blocking.keys();
      while (blocking.key_slice > step &&
             blocking.key_slice * blocking.columns() > blocking.keys() * blocking.head_slice)
        blocking.key_slice /= 2;
      if (fits(blocking)) return blocking;
    }
    return std::nullopt;
  }

  double estimate(const Blocking& blocking) const {
    const int key_slices = blocking.keys() / blocking.key_slice;
    const int head_steps = blocking.head_slices() * blocking.head_slice / engine_.unit.k;
    const int key_steps = blocking.keys() / engine_.unit.k;
    const int chunks =
        blocking.head_slices() * chunks_each(blocking, (blocking.queries() + blocking.keys()) * blocking.head_slice) +
        key_slices * chunks_each(blocking, blocking.columns() * blocking.key_slice);
    const double instructions = head_steps * step_cost(blocking.scores) + key_steps * step_cost(blocking.results) +
                                kStashCost * chunks + kScoreCost * sums_of(blocking.scores) + sums_of(blocking.results);
    const int threads = round_up(blocking.threads(), architecture_.subgroup_size);
    const BlockCost cost{
        instructions * threads / architecture_.multiply_adds_per_cycle,
        kCyclesPerInstruction * instructions + kSliceCycles * (blocking.head_slices() + key_slices + 1),
        resident(blocking)};
    return estimate_attention_cycles(job_, attention_, {blocking.queries(), blocking.keys()}, cost);
  }

  const Job& job_;
  const op::Attention& attention_;
  const bool is_choosy_;
  const Target& target_ = job_.target;
  const GpuArchitecture& architecture_ = target_.architecture;
  const Engine engine_ = choose_engine();
};

// One workgroup's work.
class AttentionBlock {
 public:
  AttentionBlock(Context& context, const Blocking& blocking, const KeyBlocks& blocks)
      : context_(context), k_(context.k), blocking_(blocking), blocks_(blocks) {}

  void run() {
    k_.when(blocks_.first() < blocks_.end(), [&] { fetch_slice(blocks_.first(), 0); });
    k_.loop(blocks_.first(), blocks_.end(), blocking_.keys(), [&](Expr first_key) {
      const TileAccumulator products = multiply_keys(first_key);
      value_loader_.fetch(value_registers_, first_key);
      weigh(products, first_key);
      add_values(first_key);
      as_owner([&](Expr row) { total_ += combine_parts(row, std::plus()); });
    });
    finish();
  }

 private:
  SharedTile tile(int outer, int tile_k, const MatrixSource& source, int base) const {
    return {{outer, tile_k, source.along_k, engine_.format}, shared_, base};
  }
  TileLoader key_loader(Expr first_key) const { return {context_, sources_.keys, keys_.shape, first_key}; }

  void fetch_slice(Expr first_key, Expr first_k) const {
    query_loader_.fetch(query_registers_, first_k);
    key_loader(first_key).fetch(key_registers_, first_k);
  }

  TileAccumulator multiply_keys(Expr first_key) {
    TileAccumulator products(context_, engine_, blocking_.scores);
    const auto multiply_slice = [&](Expr first_k) {
      query_loader_.stash(query_registers_, queries_);
      first_keys_.stash(key_registers_, keys_);
      const Expr next = first_k + blocking_.head_slice;
      k_.when(next < blocking_.head_size, [&] { fetch_slice(first_key, next); });
      k_.barrier();
      products.accumulate(queries_, keys_);
      if (blocking_.head_slices() > 1) k_.barrier();
    };
    k_.loop(0, blocking_.head_size, blocking_.head_slice, multiply_slice, Unrolling::kNone);
    return products;
  }

  // The first threads each own a row.
  void as_owner(const std::function<void(Expr)>& body) const {
    k_.when(blocking_.queries() == k_.threads() ? Expr(true) : k_.thread() < blocking_.queries(),
            [&] { body(k_.thread()); });
  }

  Expr combine_parts(Expr row, const std::function<Expr(Expr, Expr)>& combine) const {
    Expr all = parts_[row];
    for (int lane = 1; lane < blocking_.scores.subtiles_across; ++lane)
      all = combine(all, parts_[row + lane * blocking_.row_pitch()]);
    return all;
  }

  // A thread's scores in one row.
  struct Row {
    Expr index;
    std::vector<Var> scores;
  };

  std::vector<Row> score(const TileAccumulator& products, Expr first_key) const {
    const auto key_of = [&](int i) { return first_key + products.unit_column(i / kUnit) + i % kUnit; };
    std::vector<Row> rows;
    for (int own = 0; own < blocking_.scores.units_down * kUnit; ++own) {
      Row& row = rows.emplace_back(Row{products.unit_row(own / kUnit) + own % kUnit, {}});
      Scorer scorer = blocks_.scorer(row.index);
      for (int unit = 0; unit < blocking_.scores.units_across; ++unit) {
        scorer.fetch(key_of(unit * kUnit), kUnit);
        for (const Expr product : products.own_row(own / kUnit, unit, own % kUnit))
          row.scores.push_back(k_.var(scorer.score(row.scores.size(), product)));
      }
    }
    k_.when(blocks_.is_edge(first_key), [&] {
      for (const Row& row : rows) {
        const KeyRange counted = blocks_.counted(row.index);
        for (int i = 0; const Var& score : row.scores) score = select(counted.contains(key_of(i++)), score, -INFINITY);
      }
    });
    return rows;
  }

  // Brings the sums to the new maxima, and stores the weights, and each thread's part of their totals.
  void weigh(const TileAccumulator& products, Expr first_key) const {
    const std::vector<Row> rows = score(products, first_key);
    const Expr own_parts = products.unit_column(0) / kUnit * blocking_.row_pitch();
    for (const Row& row : rows) {
      Expr highest = row.scores[0];  // a NaN that this drops still reaches the total
      for (const Var& score : std::span(row.scores).subspan(1)) highest = max(highest, score);
      parts_.store(own_parts + row.index, highest);
    }
    k_.barrier();
    as_owner([&](Expr row) {
      const Expr highest = max(maximum_, combine_parts(row, max));
      const Expr factor = exp(maximum_ - highest);
      maximum_ = highest;
      total_ = total_ * factor;
      maxima_.store(row, highest);
      factors_.store(row, factor);
    });
    k_.barrier();

    for (const Row& row : rows) {
      const Expr highest = maxima_[row.index];
      for (const Var& score : row.scores) score = exp(score - highest);
      Expr total = row.scores[0];
      for (const Var& weight : std::span(row.scores).subspan(1)) total = total + weight;
      parts_.store(own_parts + row.index, total);
    }
    store_weights(products, rows);
    for (int own = 0; own < blocking_.results.units_down * kUnit; ++own)
      results_.scale_row(own / kUnit, own % kUnit, factors_[results_.unit_row(own / kUnit) + own % kUnit]);
  }

  // The tile lies along the queries, so a chunk is a word of keys from each of a unit's rows.
  void store_weights(const TileAccumulator& products, std::span<const Row> rows) const {
    const SharedTile weights{blocking_.weights(blocking_.keys()), shared_, 0};
    const int depth = weights.shape.line_depth();
    for (; !rows.empty(); rows = rows.subspan(kUnit)) {
      for (int key = 0; key < std::ssize(rows[0].scores); key += depth) {
        Exprs chunk;
        for (const Row& row : rows.first(kUnit))
          chunk.insert(chunk.end(), row.scores.begin() + key, row.scores.begin() + key + depth);
        const Expr line = products.unit_column(key / kUnit) / depth + key % kUnit / depth;
        weights.store(context_, line, rows[0].index / kUnit, chunk);
      }
    }
  }

  void add_values(Expr first_key) {
    // The last block fetches itself again. Under a branch, the registers would count as in use all through the loop.
    const Expr next_key = first_key + blocking_.keys();
    if (const Expr has_next = next_key < blocks_.end(); has_next.known() != 0)
      fetch_slice(select(has_next, next_key, first_key), 0);

    const TileShape weights = blocking_.weights(blocking_.key_slice);
    const Expr keys =
        blocking_.key_slice == blocking_.keys() ? blocking_.keys() : min(blocks_.end() - first_key, blocking_.keys());
    const auto multiply_slice = [&](Expr key) {
      value_loader_.stash(value_registers_, values_);
      const Expr next = key + blocking_.key_slice;
      k_.when(next < keys, [&] { value_loader_.fetch(value_registers_, first_key + next); });
      blocks_.withhold_values(value_loader_, values_, first_key);
      k_.barrier();
      results_.accumulate({weights, shared_, key / blocking_.key_slice * weights.length()}, values_);
      k_.barrier();
    };
    k_.loop(0, keys, blocking_.key_slice, multiply_slice, Unrolling::kNone);
  }

  // The results cross shared memory a band at a time, so that one short loop has the epilogue.
  void finish() {
    const Memory totals = factors_;
    as_owner([&](Expr row) {
      maxima_.store(row, maximum_);
      totals.store(row, total_);
    });
    const int bands = blocking_.results.units_down;
    const int band_rows = blocking_.results.band_rows(engine_);
    const int runs_per_row = blocking_.columns() / kUnit;
    const auto finish_band = [&](Expr band) {
      for (int known = 0; known < bands; ++known) k_.when(band == known, [&] { results_.spill(shared_, 0, known, 1); });
      k_.barrier();
      const auto finish_run = [&](Expr run) {
        const Expr row = band * band_rows + run / runs_per_row;
        const Expr column = run % runs_per_row * kUnit;
        blocks_.finish({maxima_[row], totals[row], results_.read(run / runs_per_row, column, kUnit)}, row, column);
      };
      k_.loop(k_.thread(), band_rows * runs_per_row, k_.threads(), finish_run, Unrolling::kNone);
      if (bands > 1) k_.barrier();
    };
    k_.loop(0, bands, 1, finish_band, Unrolling::kNone);
  }

  Context& context_;
  Kernel& k_;
  const Blocking& blocking_;
  const KeyBlocks& blocks_;
  const Engine& engine_ = blocking_.engine;
  const Memory shared_ = k_.shared(Type::kU32x4, blocking_.length());
  const Memory parts_ = k_.shared(Type::kF32, (blocking_.scores.subtiles_across * blocking_.row_pitch()));
  const Memory maxima_ = k_.shared(Type::kF32, blocking_.queries());
  const Memory factors_ = k_.shared(Type::kF32, blocking_.queries());

  const AttentionSources sources_ = AttentionSources::of(context_, blocks_.batch());
  const SharedTile queries_ = tile(blocking_.queries(), blocking_.head_slice, sources_.queries, 0);
  const SharedTile keys_ = tile(blocking_.keys(), blocking_.head_slice, sources_.keys, blocking_.right_start());
  const SharedTile values_ = tile(blocking_.columns(), blocking_.key_slice, sources_.values, blocking_.right_start());
  const TileLoader query_loader_{context_, sources_.queries, queries_.shape, blocks_.first_query()};
  const TileLoader first_keys_ = key_loader(blocks_.first());
  const TileLoader value_loader_{context_, sources_.values, values_.shape, 0};
  const TileLoader::Registers query_registers_ = query_loader_.make_registers();
  const TileLoader::Registers key_registers_ = first_keys_.make_registers();
  const TileLoader::Registers value_registers_ = value_loader_.make_registers();

  TileAccumulator results_{context_, engine_, blocking_.results};
  const Var maximum_ = k_.var(kNoMaximum);  // of the row that this thread owns
  const Var total_ = k_.var(0.0);
};

}  // namespace

plan::Kernel generate_flash_attention(const Job& job, const op::Attention& attention) {
  std::vector<Blocking> ranked = BlockingRanker(job, attention, true).rank();
  if (ranked.empty()) ranked = BlockingRanker(job, attention, false).rank();
  require<UnsupportedError>(!ranked.empty(), "the device's workgroups are too small for attention of this head size");
  const Blocking blocking = job.pick(ranked);
  const std::string variant =
      fmt::format("{} {}x{} by {}x{}{} slices {},{}", blocking.engine.name(), blocking.queries(), blocking.keys(),
                  blocking.scores.subtiles_down, blocking.scores.subtiles_across, blocking.scores.pairs_rows ? "z" : "",
                  blocking.head_slice, blocking.key_slice);
  return launch_query_blocks(
      job, attention, {blocking.queries(), blocking.keys()}, blocking.threads(), variant,
      [&](Context& context, const KeyBlocks& blocks) { AttentionBlock(context, blocking, blocks).run(); });
}

}  // namespace pumice::gpu
