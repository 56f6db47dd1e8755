// Flash attention for any device. A workgroup takes a block of queries, and walks the keys in blocks.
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
#include <algorithm>
#include <cmath>

#include "base/check.hpp"
#include "gpu/kernels/attention.hpp"
#include "gpu/kernels/lane_group.hpp"
#include "gpu/kernels/tile_accumulator.hpp"

namespace pumice::gpu {
namespace {

struct Blocking {
  Engine engine;
  int queries = 0;
  int keys = 0;
  int lanes = 0;
  int head_size = 0;   ///< Of queries and keys, in whole units.
  int value_size = 0;  ///< The head size of the values, likewise.

  int threads() const { return queries * lanes; }
  TileShape tile(int outer, int tile_k, bool along_k = true) const {
    return {outer, tile_k, along_k, engine.cooperative};
  }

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

  int either_way(int outer, int tile_k) const { return longest_tile(outer, tile_k, engine.cooperative); }
  int spill_length(int columns) const { return partition(columns).spill_length(engine, partition(columns).units_down); }

  // Shared memory holds the queries, the keys or the values, the weights, and the scores or the block's results.
  int operand_start() const { return either_way(queries, head_size); }
  int weights_start() const {
    return operand_start() + std::max(either_way(keys, head_size), either_way(value_size, keys));
  }
  int spill_start() const { return weights_start() + tile(queries, keys).length(); }
  int length() const { return spill_start() + std::max(spill_length(keys), spill_length(value_size)); }
};

std::optional<Blocking> choose_blocking(const Job& job, const Engine& engine) {
  const Target& target = job.target;
  const plan::Layout& q = job.operand(0).layout;
  const int64_t batch = job.typical(q.extent(0));
  const int64_t queries = job.typical(q.extent(1));
  const int64_t keys = job.typical(job.operand(1).layout.extent(1));
  const auto padded = [](const Size& size, int unit) { return static_cast<int>(round_up(size.constant(), unit)); };

  // With more queries in a workgroup the keys are read fewer times, which pays while the workgroups fill the device.
  int most_queries = std::max(16, engine.unit.m);
  while (most_queries < 64 && most_queries < queries && batch * ceil_div(queries, 2 * most_queries) >= 2 * target.cores)
    most_queries *= 2;
  int most_keys = 32;
  while (most_keys < 128 && most_keys < keys) most_keys *= 2;
  const int most_lanes = most_queries < 64 ? 8 : 4;
  const int largest_workgroup = job.largest_workgroup();  // a lane group is a power of two

  for (int block_queries = most_queries; block_queries >= engine.unit.m; block_queries /= 2) {
    for (int block_keys = most_keys; block_keys >= std::max({block_queries, engine.unit.n, engine.unit.k});
         block_keys /= 2) {
      const int lanes =
          std::min({most_lanes, block_keys / chunk_size(engine.cooperative), largest_workgroup / block_queries});
      const Blocking blocking{engine,
                              block_queries,
                              block_keys,
                              lanes,
                              padded(q.extent(2), engine.unit.k),
                              padded(job.step.columns, engine.unit.n)};
      if (lanes == 0 || blocking.threads() % engine.subtile_threads != 0) continue;
      const bool can_shuffle = lanes <= target.subgroup_size && blocking.threads() % target.subgroup_size == 0;
      if (16 * blocking.length() + (can_shuffle ? 0 : 4 * blocking.threads()) <= target.shared_memory_bytes)
        return blocking;
    }
  }
  return std::nullopt;
}

// One workgroup's work.
class AttentionBlock {
 public:
  AttentionBlock(Context& context, const op::Attention& attention, const Blocking& blocking, Expr batch,
                 Expr first_query)
      : context_(context),
        k_(context.k),
        attention_(attention),
        blocking_(blocking),
        batch_(batch),
        first_query_(first_query) {
    for (int i = 0; i < 4 * ceil_div(blocking.value_size / 4, blocking.lanes); ++i) results_.push_back(k_.var(0.0));
  }

  void run() {
    const AttentionSources sources = AttentionSources::of(context_, batch_, blocking_.engine.cooperative);
    const SharedTile queries{blocking_.tile(blocking_.queries, blocking_.head_size, sources.queries.along_k), shared_,
                             0};
    const SharedTile keys{blocking_.tile(blocking_.keys, blocking_.head_size, sources.keys.along_k), shared_,
                          blocking_.operand_start()};
    const SharedTile values{blocking_.tile(blocking_.value_size, blocking_.keys, sources.values.along_k), shared_,
                            blocking_.operand_start()};
    const SharedTile weights{blocking_.tile(blocking_.queries, blocking_.keys), shared_, blocking_.weights_start()};

    const Expr key_count = context_.size(key_count_);
    const AttentionFeed feed(context_, sources, {queries, keys, values}, first_query_, key_count);

    k_.loop(0, key_count, blocking_.keys, [&](Expr first_key) {
      const Expr next_key = first_key + blocking_.keys;
      const Scorer scorer = fetch_scorer(first_key);
      feed.advance_keys(next_key);
      const TileAccumulator scores = multiply(queries, keys);

      feed.advance_values(next_key);
      const Expr rescale = weigh(scores, scorer, first_key, weights);
      add_results(multiply(weights, values), rescale);
    });
    finish();
  }

 private:
  int chunk() const { return chunk_size(blocking_.engine.cooperative); }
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
    Scorer scorer(context_, attention_, batch_, query_, range_);
    for (int i = 0; i < keys_per_thread(); i += chunk()) scorer.fetch(first_key + key_of(i), chunk());
    return scorer;
  }

  // Stores the block's weights, and gives the factor that brings earlier sums to the new maximum.
  Expr weigh(const TileAccumulator& accumulator, const Scorer& scorer, Expr first_key, const SharedTile& weights) {
    Exprs scores;
    for (int i = 0; i < keys_per_thread(); i += chunk())
      std::ranges::copy(accumulator.read(row_, key_of(i), chunk()), std::back_inserter(scores));
    Expr highest = maximum_;
    for (int i = 0; i < keys_per_thread(); ++i) {
      scores[i] = scorer.score(i, scores[i]);
      if (!key_count_.is_multiple_of(blocking_.keys))
        scores[i] = select(first_key + key_of(i) < context_.size(key_count_), scores[i], -INFINITY);
      highest = max(highest, scores[i]);  // a NaN that this drops still reaches the sum
    }
    highest = reduce_across(context_, {blocking_.lanes}, highest, max);
    const Expr rescale = exp(maximum_ - highest);
    maximum_ = highest;
    total_ = total_ * rescale;
    for (Expr& score : scores) total_ += score = exp(score - highest);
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

  void finish() {
    const Expr total = reduce_across(context_, {blocking_.lanes}, total_, std::plus());
    const Expr step_row = batch_ * context_.size(query_count_) + query_;
    for (int i = 0; i < std::ssize(results_); i += 4) {
      const PartialAttention all{maximum_, total, {results_.begin() + i, results_.begin() + i + 4}};
      Outlet(context_, step_row, query_ == first_query_ + row_, 0, column_of(i), 4, context_.job.step.columns)
          .finish(all.results(context_, attention_, step_row));
    }
  }

  Context& context_;
  Kernel& k_;
  const op::Attention& attention_;
  const Blocking& blocking_;
  const Expr batch_;
  const Expr first_query_;
  const Size query_count_ = context_.job.operand(0).layout.extent(1);
  const Size key_count_ = context_.job.operand(1).layout.extent(1);
  const Memory shared_ = k_.shared(Type::kU32x4, blocking_.length());
  const Expr row_ = k_.thread() / blocking_.lanes;
  const Expr lane_ = k_.thread() % blocking_.lanes;
  const Expr query_ = min(first_query_ + row_, context_.size(query_count_) - 1);
  const std::optional<KeyRange> range_ = KeyRange::of(context_, attention_, batch_, query_);
  const Var maximum_ = k_.var(kNoMaximum);
  const Var total_ = k_.var(0.0);  // of this thread's weights
  std::vector<Var> results_;
};

}  // namespace

plan::Kernel generate_flash_attention(const Job& job, const op::Attention& attention) {
  const std::optional<Blocking> chosen = choose_blocking(job, Engine::for_job(job, 3));
  if (!chosen) fail<UnsupportedError>("the device has too little shared memory for attention of this head size");
  const Blocking& blocking = *chosen;
  const plan::Layout& q = job.operand(0).layout;
  const Size blocks = ceil_div(q.extent(1), blocking.queries);
  Context context(job, blocking.threads());
  context.for_each_workgroup(q.extent(0) * blocks, [&](Expr workgroup) {
    AttentionBlock(context, attention, blocking, workgroup / context.size(blocks),
                   workgroup % context.size(blocks) * blocking.queries)
        .run();
  });
  return {{context.finish(fmt::format("flash attention {} {}x{} by {}",
                                      blocking.engine.cooperative ? "cooperative" : "plain", blocking.queries,
                                      blocking.keys, blocking.lanes))}};
}

}  // namespace pumice::gpu
