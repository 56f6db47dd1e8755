// Attention for any device. A group takes some queries, and walks the keys in blocks.
//
// Both products are tile products. Between them a team of threads owns each query's row: it turns scores into
// weights, and keeps the row of results in registers, where rescaling it is simple.
#include <algorithm>
#include <cmath>

#include "base/check.hpp"
#include "gpu/kernels/attention.hpp"
#include "gpu/kernels/team.hpp"
#include "gpu/kernels/tile_product.hpp"

namespace pumice::gpu {
namespace {

struct Blocking {
  Engine engine;
  int queries = 0;
  int keys = 0;
  int team = 0;
  int depth = 0;        ///< Of queries and keys, in whole units.
  int value_depth = 0;  ///< Likewise.

  int threads() const { return queries * team; }
  TileShape tile(int outer, int deep, bool along_depth = true) const {
    return {outer, deep, along_depth, engine.cooperative};
  }

  // Deals a result's units out to as many workers as divide them.
  ProductShape product(int columns) const {
    const auto largest_divisor = [](int number, int limit) {
      while (number % limit != 0) --limit;
      return limit;
    };
    const int workers = threads() / engine.worker_threads;
    const int down = queries / engine.unit.m;
    const int across = columns / engine.unit.n;
    const int workers_across = largest_divisor(across, workers);
    const int workers_down = largest_divisor(down, workers / workers_across);
    return {down / workers_down, across / workers_across, workers_down, workers_across, 1};
  }

  int either_way(int outer, int deep) const { return longest_tile(outer, deep, engine.cooperative); }
  int spill_length(int columns) const { return product(columns).spill_length(engine, product(columns).units_down); }

  // Shared memory holds the queries, the keys or the values, the weights, and the scores or the block's results.
  int operand_start() const { return either_way(queries, depth); }
  int weights_start() const {
    return operand_start() + std::max(either_way(keys, depth), either_way(value_depth, keys));
  }
  int spill_start() const { return weights_start() + tile(queries, keys).length(); }
  int length() const { return spill_start() + std::max(spill_length(keys), spill_length(value_depth)); }
};

std::optional<Blocking> choose_blocking(const Job& job, const Engine& engine) {
  const Target& target = job.target;
  const plan::Layout& q = job.operand(0).layout;
  const int64_t batch = job.typical(q.extent(0));
  const int64_t queries = job.typical(q.extent(1));
  const int64_t keys = job.typical(job.operand(1).layout.extent(1));
  const auto padded = [](const Size& size, int unit) { return static_cast<int>(round_up(size.constant(), unit)); };

  // More queries a group read the keys fewer times, as long as the groups still fill the device.
  int most_queries = std::max(16, engine.unit.m);
  while (most_queries < 64 && most_queries < queries && batch * ceil_div(queries, 2 * most_queries) >= 2 * target.cores)
    most_queries *= 2;
  int most_keys = 32;
  while (most_keys < 128 && most_keys < keys) most_keys *= 2;
  const int most_team = most_queries < 64 ? 8 : 4;
  const int largest_group = job.largest_group();  // a team is a power of two

  for (int block_queries = most_queries; block_queries >= engine.unit.m; block_queries /= 2) {
    for (int block_keys = most_keys; block_keys >= std::max({block_queries, engine.unit.n, engine.unit.k});
         block_keys /= 2) {
      const int team =
          std::min({most_team, block_keys / chunk_size(engine.cooperative), largest_group / block_queries});
      const Blocking blocking{engine,
                              block_queries,
                              block_keys,
                              team,
                              padded(q.extent(2), engine.unit.k),
                              padded(job.step.columns, engine.unit.n)};
      if (team == 0 || blocking.threads() % engine.worker_threads != 0) continue;
      const bool can_shuffle = team <= target.subgroup_size && blocking.threads() % target.subgroup_size == 0;
      if (16 * blocking.length() + (can_shuffle ? 0 : 4 * blocking.threads()) <= target.shared_memory_bytes)
        return blocking;
    }
  }
  return std::nullopt;
}

// One group's work.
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
    for (int i = 0; i < 4 * ceil_div(blocking.value_depth / 4, blocking.team); ++i) results_.push_back(k_.var(0.0));
  }

  void run() {
    const AttentionSources sources = AttentionSources::of(context_, batch_, blocking_.engine.cooperative);
    const SharedTile queries{blocking_.tile(blocking_.queries, blocking_.depth, sources.queries.along_depth), shared_,
                             0};
    const SharedTile keys{blocking_.tile(blocking_.keys, blocking_.depth, sources.keys.along_depth), shared_,
                          blocking_.operand_start()};
    const SharedTile values{blocking_.tile(blocking_.value_depth, blocking_.keys, sources.values.along_depth), shared_,
                            blocking_.operand_start()};
    const SharedTile weights{blocking_.tile(blocking_.queries, blocking_.keys), shared_, blocking_.weights_start()};

    const Expr key_count = context_.size(key_count_);
    const AttentionFeed feed(context_, sources, {queries, keys, values}, first_query_, key_count);

    k_.loop(0, key_count, blocking_.keys, [&](Expr first_key) {
      const Expr next_key = first_key + blocking_.keys;
      const Scorer scorer = fetch_scorer(first_key);
      feed.advance_keys(next_key);
      const TileProduct scores = multiply(queries, keys);

      feed.advance_values(next_key);
      const Expr rescale = weigh(scores, scorer, first_key, weights);
      add_results(multiply(weights, values), rescale);
    });
    finish();
  }

 private:
  int chunk() const { return chunk_size(blocking_.engine.cooperative); }
  int keys_per_thread() const { return blocking_.keys / blocking_.team; }
  // A thread's keys and result columns come in runs, and the runs of a team's members alternate.
  Expr key_of(int i) const { return (i / chunk() * blocking_.team + member_) * chunk() + i % chunk(); }
  Expr column_of(int i) const { return (i / 4 * blocking_.team + member_) * 4; }

  // Waits for the tiles, and leaves their product ready to read.
  TileProduct multiply(const SharedTile& left, const SharedTile& right) {
    const ProductShape shape = blocking_.product(right.shape.outer);
    TileProduct product(context_, blocking_.engine, shape);
    k_.barrier();
    product.accumulate(left, right);
    product.spill(shared_, blocking_.spill_start(), 0, shape.units_down);
    k_.barrier();
    return product;
  }

  Scorer fetch_scorer(Expr first_key) {
    Scorer scorer(context_, attention_, batch_, query_);
    for (int i = 0; i < keys_per_thread(); i += chunk()) scorer.fetch(first_key + key_of(i), chunk());
    return scorer;
  }

  // Stores the block's weights, and gives the factor that brings earlier sums to the new maximum.
  Expr weigh(const TileProduct& product, const Scorer& scorer, Expr first_key, const SharedTile& weights) {
    Lanes scores;
    for (int i = 0; i < keys_per_thread(); i += chunk())
      std::ranges::copy(product.read(row_, key_of(i), chunk()), std::back_inserter(scores));
    Expr highest = maximum_;
    for (int i = 0; i < keys_per_thread(); ++i) {
      scores[i] = scorer.score(i, scores[i]);
      if (!key_count_.is_multiple_of(blocking_.keys))
        scores[i] = select(first_key + key_of(i) < context_.size(key_count_), scores[i], -INFINITY);
      highest = max(highest, scores[i]);  // a NaN that this drops still reaches the sum
    }
    highest = reduce_across(context_, {blocking_.team}, highest, max);
    const Expr rescale = exp(maximum_ - highest);
    maximum_ = highest;
    total_ = total_ * rescale;
    for (Expr& score : scores) total_ += score = exp(score - highest);
    for (int i = 0; i < keys_per_thread(); i += chunk()) {
      weights.store(context_, row_, key_of(i) / chunk(), {scores.begin() + i, scores.begin() + i + chunk()});
    }
    return rescale;
  }

  void add_results(const TileProduct& product, Expr rescale) {
    for (int i = 0; i < std::ssize(results_); i += 4) {
      const Lanes block = product.read(row_, min(column_of(i), blocking_.value_depth - 4), 4);
      for (int lane = 0; lane < 4; ++lane) results_[i + lane] = fma(results_[i + lane], rescale, block[lane]);
    }
  }

  void finish() {
    const Expr total = reduce_across(context_, {blocking_.team}, total_, std::plus());
    const Expr step_row = batch_ * context_.size(query_count_) + query_;
    for (int i = 0; i < std::ssize(results_); i += 4) {
      const PartialAttention all{maximum_, total, {results_.begin() + i, results_.begin() + i + 4}};
      Outlet(context_, step_row, query_ == first_query_ + row_, 0, column_of(i), 4, context_.job.step.columns)
          .finish(all.results(context_, attention_));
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
  const Expr row_ = k_.thread() / blocking_.team;
  const Expr member_ = k_.thread() % blocking_.team;
  const Expr query_ = min(first_query_ + row_, context_.size(query_count_) - 1);
  const Var maximum_ = k_.var(kNoMaximum);
  const Var total_ = k_.var(0.0);  // of this thread's weights
  std::vector<Var> results_;
};

}  // namespace

plan::Kernel generate_tiled_attention(const Job& job, const op::Attention& attention) {
  const std::optional<Blocking> chosen = choose_blocking(job, Engine::for_job(job, 3));
  if (!chosen) fail<UnsupportedError>("the device has too little shared memory for attention of this depth");
  const Blocking& blocking = *chosen;
  const plan::Layout& q = job.operand(0).layout;
  const Size blocks = ceil_div(q.extent(1), blocking.queries);
  Context context(job, blocking.threads());
  context.for_each_group(q.extent(0) * blocks, [&](Expr group) {
    AttentionBlock(context, attention, blocking, group / context.size(blocks),
                   group % context.size(blocks) * blocking.queries)
        .run();
  });
  return {{context.finish(fmt::format("attention {} {}x{} by {}", blocking.engine.cooperative ? "cooperative" : "plain",
                                      blocking.queries, blocking.keys, blocking.team))}};
}

}  // namespace pumice::gpu
