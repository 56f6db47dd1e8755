// Flash attention on cooperative matrices of any layout. A workgroup takes a block of queries, and walks the keys in
// blocks.
//
//                   +------+-------+
//                   | K^T  |  -->  |  head size
//                   +------+-------+
//            +---+  +------+                          +-------+   +---+   +---------+
//    queries | Q |  |scores|  -- online softmax -->   |weights| x | V | = | results |
//            +---+  +------+                          +-------+   +---+   +---------+
//                     keys                               keys
//
// Both matmuls go through shared memory, as the tiled GEMM's do. Between them a lane group owns each query's row: it
// turns scores into weights, and keeps the row of results in registers, where rescaling it is simple.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "gpu/kernels/key_blocks.hpp"
#include "gpu/kernels/lane_group.hpp"
#include "gpu/kernels/tile_accumulator.hpp"

namespace pumice::gpu {
namespace {

struct Blocking {
  Engine engine;
  int queries = 0;
  int keys = 0;
  int lanes = 0;
  int head_size = 0;                 ///< Of queries and keys, in whole units.
  int value_size = 0;                ///< The head size of the values, likewise.
  std::array<bool, 3> along_k = {};  ///< How each operand lies.

  int threads() const { return queries * lanes; }
  TileShape query_tile() const { return {queries, head_size, along_k[0], engine.format}; }
  TileShape key_tile() const { return {keys, head_size, along_k[1], engine.format}; }
  TileShape value_tile() const { return {value_size, keys, along_k[2], engine.format}; }
  TileShape weight_tile() const { return {queries, keys, true, engine.format}; }

  // Partitions a result into as many subtiles as divide its units evenly.
  TilePartition partition(int columns) const {
    const auto largest_divisor = [](int number, int limit) {
      while (number % limit != 0) --limit;
      return limit;
    };
    const int subtiles = threads() / engine.subtile_threads;
    const int down = queries / engine.unit.m;
    const int across = columns / engine.unit.n;
    const int subtiles_across = largest_divisor(across, subtiles);
    const int subtiles_down = largest_divisor(down, subtiles / subtiles_across);
    return {down / subtiles_down, across / subtiles_across, subtiles_down, subtiles_across, 1};
  }

  int spill_length(int columns) const { return partition(columns).spill_length(engine, partition(columns).units_down); }

  // Shared memory holds the queries, the keys or the values, the weights, and the scores or the block's results.
  int operand_start() const { return query_tile().length(); }
  int weights_start() const { return operand_start() + std::max(key_tile().length(), value_tile().length()); }
  int spill_start() const { return weights_start() + weight_tile().length(); }
  int length() const { return spill_start() + std::max(spill_length(keys), spill_length(value_size)); }
  int shared_bytes() const { return 16 * length() + 4 * threads() + 16; }
};

// Of a thread.
int count_registers(const Job& job, const Blocking& blocking) {
  constexpr int kOtherRegisters = 28;  // for indices, and what compilers keep beyond the least that they could
  const GpuArchitecture& architecture = job.target.architecture;
  const auto [m, n, k] = blocking.engine.unit;
  const auto multiplying = [&](int columns) {
    const TilePartition partition = blocking.partition(columns);
    const int operands = (partition.units_across * n + partition.units_down * m) * k;  // of two steps, in f16
    return (partition.units_down * partition.units_across * m * n + operands * architecture.fragment_operand_copies) /
           blocking.engine.subtile_threads;
  };
  const int scores = blocking.keys / blocking.lanes;
  const int results = blocking.value_size / blocking.lanes;
  const int in_flight = architecture.has_spare_registers() ? blocking.head_size + blocking.value_size
                                                           : std::max(blocking.head_size, blocking.value_size);
  const int chunks = ceil_div(blocking.keys * in_flight, blocking.engine.format.per_chunk() * blocking.threads());
  const int loading = chunks * (2 * static_cast<int>(size_of(job.dtype(job.operand(1).tensor))) + 2);
  return kOtherRegisters + results + loading + (job.operands().size() > 3 ? scores : 0) +
         std::max({multiplying(blocking.keys), multiplying(blocking.value_size), 2 * scores, results});
}

// It has no workgroups resident if it does not fit. The constants are instructions for an element, and cycles for the
// barriers of a block.
BlockCost block_cost(const Job& job, const Blocking& blocking) {
  const GpuArchitecture& architecture = job.target.architecture;
  const int threads = blocking.threads();
  const int registers = count_registers(job, blocking);
  const int resident = std::min(architecture.shared_bytes_per_core / blocking.shared_bytes(),
                                architecture.registers_per_core / (registers * threads));
  if (blocking.shared_bytes() > job.target.shared_memory_bytes || registers > most_registers(job.target, threads) ||
      resident * threads < 2 * architecture.simd_units_per_core * architecture.subgroup_size)
    return {.resident = 0};

  const auto multiplying = [&](int columns, int depth) {
    const int subgroups = std::min(blocking.partition(columns).subtiles(), architecture.simd_units_per_core);
    return 1.0 * blocking.queries * columns * depth * architecture.simd_units_per_core /
           (subgroups * architecture.fragment_multiply_adds_per_cycle);
  };
  const double instructions = blocking.queries * (16.0 * blocking.keys + 6.0 * blocking.value_size) +
                              2.0 * blocking.keys * (blocking.head_size + blocking.value_size) + 60.0 * threads;
  return {multiplying(blocking.keys, blocking.head_size) + multiplying(blocking.value_size, blocking.keys) +
              instructions / architecture.multiply_adds_per_cycle,
          600 + 3 * instructions / threads, resident};
}

std::vector<Blocking> rank_blockings(const Job& job, const op::Attention& attention, const Engine& engine) {
  const auto [m, n, k] = engine.unit;
  const int head_size = static_cast<int>(round_up(job.operand(0).layout.extent(2).constant(), k));
  const int value_size = static_cast<int>(round_up(job.step.columns.constant(), n));
  const std::array along_k = {lies_along_k(job, job.operand(0)), lies_along_k(job, job.operand(1)),
                              lies_along_k(job, AttentionSources::transposed_values(job))};
  const AttentionCostModel model(job, attention);
  std::vector<std::pair<double, Blocking>> ranked;
  for (int queries = m; queries <= 64; queries *= 2) {
    for (int keys = std::max({32, n, k}); keys <= 128; keys *= 2) {
      for (int lanes = 4; lanes <= keys / engine.format.per_chunk(); lanes *= 2) {
        const Blocking blocking{engine, queries, keys, lanes, head_size, value_size, along_k};
        if (blocking.threads() % engine.subtile_threads != 0 || blocking.threads() > job.target.max_workgroup_threads)
          continue;
        if (const BlockCost cost = block_cost(job, blocking); cost.resident > 0)
          ranked.emplace_back(model.estimate({queries, keys}, cost).in_turn(), blocking);
      }
    }
  }
  return best_first(std::move(ranked));
}

// One workgroup's work.
class AttentionBlock {
 public:
  AttentionBlock(Context& context, const Blocking& blocking, const KeyBlocks& blocks)
      : context_(context), k_(context.k), blocking_(blocking), blocks_(blocks) {
    for (int i = 0; i < 4 * ceil_div(blocking.value_size / 4, blocking.lanes); ++i) results_.push_back(k_.var(0.0));
  }

  void run() {
    const AttentionSources sources = AttentionSources::of(context_, blocks_.batch());
    const SharedTile queries{blocking_.query_tile(), shared_, 0};
    const SharedTile keys{blocking_.key_tile(), shared_, blocking_.operand_start()};
    const SharedTile values{blocking_.value_tile(), shared_, blocking_.operand_start()};
    const SharedTile weights{blocking_.weight_tile(), shared_, blocking_.weights_start()};
    const AttentionFeed feed(context_, sources, {queries, keys, values}, blocks_,
                             !context_.job.target.architecture.has_spare_registers());

    k_.loop(blocks_.first(), blocks_.end(), blocking_.keys, [&](Expr first_key) {
      const Scorer scorer = fetch_scorer(first_key);
      feed.advance_keys(first_key);
      const TileAccumulator scores = multiply(queries, keys);

      feed.advance_values(first_key);
      const Expr rescale = weigh(scores, scorer, first_key, weights);
      add_results(multiply(weights, values), rescale);
    });
    finish();
  }

 private:
  int chunk() const { return blocking_.engine.format.per_chunk(); }
  int keys_per_thread() const { return blocking_.keys / blocking_.lanes; }
  // A thread's keys and result columns come in runs, and the runs of a lane group's lanes alternate.
  Expr key_of(int i) const { return (i / chunk() * blocking_.lanes + lane_) * chunk() + i % chunk(); }
  Expr column_of(int i) const { return (i / 4 * blocking_.lanes + lane_) * 4; }

  // Waits for the tiles, and leaves their product ready to read.
  TileAccumulator multiply(const SharedTile& left, const SharedTile& right) {
    const TilePartition shape = blocking_.partition(right.shape.outer);
    TileAccumulator accumulator(context_, blocking_.engine, shape);
    k_.barrier();
    accumulator.accumulate(left, right);
    accumulator.spill(shared_, blocking_.spill_start(), 0, shape.units_down);
    k_.barrier();
    return accumulator;
  }

  Scorer fetch_scorer(Expr first_key) {
    Scorer scorer = blocks_.scorer(row_);
    for (int i = 0; i < keys_per_thread(); i += chunk()) scorer.fetch(first_key + key_of(i), chunk());
    return scorer;
  }

  // Stores the block's weights, and gives the factor that brings earlier sums to the new maximum.
  Expr weigh(const TileAccumulator& accumulator, const Scorer& scorer, Expr first_key, const SharedTile& weights) {
    std::vector<Var> scores;
    for (int i = 0; i < keys_per_thread(); i += chunk()) {
      for (const Expr product : accumulator.read(row_, key_of(i), chunk()))
        scores.push_back(k_.var(scorer.score(scores.size(), product)));
    }
    k_.when(blocks_.is_edge(first_key), [&] {
      const KeyRange counted = blocks_.counted(row_);
      for (int i = 0; const Var& score : scores)
        score = select(counted.contains(first_key + key_of(i++)), score, -INFINITY);
    });
    Expr highest = maximum_;
    for (const Var& score : scores) highest = max(highest, score);  // a NaN that this drops still reaches the sum
    highest = reduce_across(context_, {blocking_.lanes}, highest, max);
    const Expr rescale = exp(maximum_ - highest);
    maximum_ = highest;
    total_ = relaxed_mul(total_, rescale);
    for (const Var& score : scores) {
      score = exp(score - highest);
      total_ = relaxed_add(total_, score);
    }
    for (int i = 0; i < keys_per_thread(); i += chunk()) {
      weights.store(context_, row_, key_of(i) / chunk(), {scores.begin() + i, scores.begin() + i + chunk()});
    }
    return rescale;
  }

  void add_results(const TileAccumulator& accumulator, Expr rescale) {
    for (int i = 0; i < std::ssize(results_); i += 4) {
      const Exprs block = accumulator.read(row_, min(column_of(i), blocking_.value_size - 4), 4);
      for (int component = 0; component < 4; ++component)
        results_[i + component] = fma(results_[i + component], rescale, block[component]);
    }
  }

  // The results go back to shared memory, so that one short loop has the epilogue.
  void finish() {
    const Expr total = reduce_across(context_, {blocking_.lanes}, total_, std::plus());
    const int pitch = blocking_.partition(blocking_.value_size).spill_pitch(blocking_.engine);
    const Expr start = blocking_.spill_start() + row_ * pitch;
    k_.barrier();
    for (int i = 0; i < std::ssize(results_); i += 4) {
      Exprs words;
      for (const Var& result : std::span(results_).subspan(i, 4)) words.push_back(bitcast(result, Type::kU32));
      const Expr chunk = k_.add(Op::kCompose, Type::kU32x4, words);
      k_.when(column_of(i) < blocking_.value_size, [&] { shared_.store(start + column_of(i) / 4, chunk); });
    }
    const auto finish_run = [&](Expr column) {
      const Expr chunk = shared_[start + column / 4];
      PartialAttention all{maximum_, total, {}};
      for (int i = 0; i < 4; ++i) all.values.push_back(bitcast(extract(chunk, i), Type::kF32));
      blocks_.finish(all, row_, column);
    };
    k_.loop(column_of(0), blocking_.value_size, 4 * blocking_.lanes, finish_run, Unrolling::kNone);
  }

  Context& context_;
  Kernel& k_;
  const Blocking& blocking_;
  const KeyBlocks& blocks_;
  const Memory shared_ = k_.shared(Type::kU32x4, blocking_.length());
  const Expr row_ = k_.thread() / blocking_.lanes;
  const Expr lane_ = k_.thread() % blocking_.lanes;
  const Var maximum_ = k_.var(kNoMaximum);
  const Var total_ = k_.var(0.0);  // of this thread's weights
  std::vector<Var> results_;
};

}  // namespace

std::optional<plan::Kernel> generate_cooperative_attention(const Job& job, const op::Attention& attention) {
  const Engine engine = Engine::for_job(job, 3);
  if (!engine.cooperative()) return std::nullopt;
  const std::vector<Blocking> ranked = rank_blockings(job, attention, engine);
  if (ranked.empty()) return std::nullopt;
  const Blocking blocking = job.pick(ranked);
  return launch_query_blocks(
      job, attention, {blocking.queries, blocking.keys}, blocking.threads(),
      fmt::format("cooperative {}x{} by {}", blocking.queries, blocking.keys, blocking.lanes),
      [&](Context& context, const KeyBlocks& blocks) { AttentionBlock(context, blocking, blocks).run(); });
}

}  // namespace pumice::gpu
