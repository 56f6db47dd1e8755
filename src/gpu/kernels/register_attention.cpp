// Attention for devices whose fragment layout is known. Scores become weights in the registers that summed them, so
// only keys and values pass through shared memory.
//
// A worker is a subgroup with one unit of queries. Those of a group take different queries, and where queries are few,
// different keys too.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "gpu/kernels/attention.hpp"
#include "gpu/kernels/elements.hpp"
#include "gpu/kernels/fragment_layout.hpp"
#include "gpu/kernels/team.hpp"
#include "gpu/kernels/tile_product.hpp"

namespace pumice::gpu {
namespace {

struct Blocking {
  int unit = 0;
  int depth = 0;  ///< Of queries and keys, in whole units.
  int value_depth = 0;
  int key_units = 1;  ///< Of each worker, in a block.
  int workers_down = 1;
  int workers_deep = 1;

  int queries() const { return workers_down * unit; }
  int keys() const { return key_units * workers_deep * unit; }

  // Shared memory holds first the queries, then keys and values, and in the end the results.
  int values_start() const { return longest_tile(keys(), depth, true); }
  int result_pitch() const { return (value_depth / 4) | 1; }
  int length() const {
    return std::max({longest_tile(queries(), depth, true), values_start() + longest_tile(value_depth, keys(), true),
                     workers_deep * queries() * result_pitch()});
  }
  int shared_bytes() const { return 16 * length() + 8 * workers_deep * queries(); }
};

// The constants are cycles for a unit of scores, and for the loads and barriers of a block.
double estimate_cycles(const Job& job, const Blocking& blocking) {
  const plan::Layout& q = job.operand(0).layout;
  const auto count = [&](const Size& size, int part) { return static_cast<double>(ceil_div(job.typical(size), part)); };
  const double groups = count(q.extent(0), 1) * count(q.extent(1), blocking.queries());
  const double groups_per_core = std::ceil(groups / job.target.cores);
  const double blocks = count(job.operand(1).layout.extent(1), blocking.keys());
  const double workers = blocking.workers_down * blocking.workers_deep;
  const double deep = static_cast<double>(blocking.depth + blocking.value_depth) / blocking.unit;
  const double unit_work = 4.5 * deep + 20;
  const double each = blocking.key_units;
  const double work = blocks * (workers * each * unit_work + 0.8 * blocking.keys() * deep);
  const double latency = 1500 + blocks * (200 + each * unit_work * 3);
  const double resident = std::max(1.0, std::floor(16 / workers));
  return groups_per_core * work + std::ceil(groups_per_core / resident) * latency;
}

std::vector<Blocking> rank_blockings(const Job& job) {
  const Target& target = job.target;
  const int unit = job.fragment_layout->size;
  const auto padded = [&](const Size& size) { return static_cast<int>(round_up(size.constant(), unit)); };
  const auto fits = [&](const Blocking& blocking) {
    const int threads = blocking.workers_down * blocking.workers_deep * target.subgroup_size;
    const int held = (blocking.key_units * unit + blocking.value_depth + blocking.depth / 2) * unit +
                     blocking.keys() * (blocking.depth + blocking.value_depth) / 2 * target.subgroup_size / threads;
    const int registers = held / target.subgroup_size + 48;
    return threads <= std::min(512, target.max_workgroup_threads) &&
           blocking.shared_bytes() <= target.shared_memory_bytes &&
           (target.is_emulated ? blocking.key_units == 1 : registers <= std::min(255, 65536 / threads));
  };
  std::vector<std::pair<double, Blocking>> ranked;
  for (const int key_units : {1, 2, 4, 8}) {
    for (const int down : {1, 2, 3, 4, 5, 6, 8}) {
      for (const int deep : {1, 2, 4}) {
        const Blocking blocking{
            unit, padded(job.operand(0).layout.extent(2)), padded(job.step.columns), key_units, down, deep};
        if (fits(blocking)) ranked.emplace_back(estimate_cycles(job, blocking), blocking);
      }
    }
  }
  return best_first(std::move(ranked));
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
    for (int line = 0; line < layout_.lines(); ++line) rows_.push_back({k_.var(kNoMaximum), k_.var(0.0)});
    for (int column = 0; column < blocking.value_depth; column += size_) results_.push_back(k_.var(zero()));
  }

  void run() {
    const AttentionSources sources = AttentionSources::of(context_, batch_, true);
    const SharedTile queries{{blocking_.queries(), blocking_.depth, sources.queries.along_depth, true}, shared_, 0};
    const SharedTile keys{{blocking_.keys(), blocking_.depth, sources.keys.along_depth, true}, shared_, 0};
    const SharedTile values{
        {blocking_.value_depth, blocking_.keys(), sources.values.along_depth, true}, shared_, blocking_.values_start()};

    const AttentionFeed feed(context_, sources, {queries, keys, values}, first_query_, key_count_);
    k_.barrier();
    Lanes own_queries;
    for (int depth = 0; depth < blocking_.depth; depth += size_)
      own_queries.push_back(queries.load_fragment(Type::kLeftFragment, first_row_, depth));
    k_.barrier();

    k_.loop(0, key_count_, blocking_.keys(), [&](Expr first_key) {
      const Expr next_key = first_key + blocking_.keys();
      const std::vector<Scorer> scorers = fetch_scorers(first_key + own_keys_);
      feed.advance_keys(next_key);
      k_.barrier();
      const Lanes scores = score(own_queries, keys);
      feed.advance_values(next_key);
      k_.barrier();
      add_values(weigh(scores, scorers, first_key), values);
    });
    k_.barrier();
    finish();
  }

 private:
  struct Row {
    Var maximum;
    Var total;  // of this thread's weights
  };

  Expr zero() const { return k_.constant(Type::kSumFragment, 0); }
  Expr multiply(Expr left, Expr right, Expr sum) const {
    return k_.add(Op::kMultiplyFragments, Type::kSumFragment, {left, right, sum});
  }
  int keys_each() const { return blocking_.key_units * layout_.items(); }
  Expr key_of(int i) const { return i / layout_.items() * size_ + layout_.along(member_, i % layout_.items()); }

  // By line.
  std::vector<Scorer> fetch_scorers(Expr first_key) const {
    std::vector<Scorer> scorers;
    for (int line = 0; line < layout_.lines(); ++line) {
      const Expr query = min(first_query_ + first_row_ + layout_.across(team_, line), query_count_ - 1);
      Scorer& scorer = scorers.emplace_back(context_, attention_, batch_, query);
      for (int i = 0; i < keys_each(); i += layout_.run) scorer.fetch(first_key + key_of(i), layout_.run);
    }
    return scorers;
  }

  // A fragment for each unit of keys.
  Lanes score(const Lanes& queries, const SharedTile& keys) const {
    Lanes scores(blocking_.key_units, zero());
    for (int deep = 0; deep < std::ssize(queries); ++deep) {
      for (int unit = 0; unit < blocking_.key_units; ++unit) {
        const Expr right = keys.load_fragment(Type::kRightFragment, own_keys_ + unit * size_, deep * size_);
        scores[unit] = multiply(queries[deep], right, scores[unit]);
      }
    }
    return scores;
  }

  // Brings the sums to the new maxima, and gives the weights as left fragments.
  Lanes weigh(const Lanes& products, const std::vector<Scorer>& scorers, Expr first_key) const {
    std::vector<Var> scores;  // by line and key
    for (int line = 0; line < layout_.lines(); ++line) {
      for (int i = 0; i < keys_each(); ++i) {
        const Expr product = layout_.element(products[i / layout_.items()], {line, i % layout_.items()});
        scores.push_back(k_.var(scorers[line].score(i, product)));
      }
    }
    const bool is_whole = context_.job.operand(1).layout.extent(1).is_multiple_of(blocking_.keys());
    k_.when(is_whole ? Expr(false) : key_count_ < first_key + blocking_.keys(), [&] {
      for (int i = 0; const Var& score : scores)
        score = select(first_key + own_keys_ + key_of(i++ % keys_each()) < key_count_, score, -INFINITY);
    });

    Lanes weights;
    Lanes factors;
    for (int line = 0; line < layout_.lines(); ++line) {
      const auto& [maximum, total] = rows_[line];
      const std::span<const Var> row = std::span(scores).subspan(static_cast<size_t>(line) * keys_each(), keys_each());
      Expr highest = maximum;
      for (const Var& score : row) highest = max(highest, score);  // a NaN that this drops still reaches the sum
      highest = reduce_across(context_, {layout_.members}, highest, max);
      total = total * factors.emplace_back(exp(maximum - highest));
      maximum = highest;
      for (const Var& score : row) total += weights.emplace_back(exp(score - highest));
    }
    for (const Var& result : results_) {
      Lanes elements;
      for (const FragmentLayout::Place place : layout_.sum)
        elements.push_back(layout_.element(result, place) * factors[place.line]);
      result = k_.add(Op::kCompose, Type::kSumFragment, elements);
    }

    Lanes fragments;
    for (int unit = 0; unit < blocking_.key_units; ++unit) {
      Lanes elements;
      for (const auto [line, item] : layout_.left)
        elements.push_back(weights[line * keys_each() + unit * layout_.items() + item]);
      const std::vector<Expr> words = encode(DType::kF16, elements, context_.job.target);
      std::vector<Half> halves;
      for (int i = 0; i < std::ssize(elements); ++i) halves.push_back({words[i / 2], i % 2});
      fragments.push_back(compose_fragment(Type::kLeftFragment, halves));
    }
    return fragments;
  }

  void add_values(const Lanes& weights, const SharedTile& values) const {
    for (int unit = 0; unit < blocking_.key_units; ++unit) {
      for (int across = 0; across < blocking_.value_depth / size_; ++across) {
        const Expr right = values.load_fragment(Type::kRightFragment, across * size_, own_keys_ + unit * size_);
        results_[across] = multiply(weights[unit], right, results_[across]);
      }
    }
  }

  // The results cross shared memory, which merges the workers that share queries and makes runs for the epilogue.
  void finish() const {
    const int queries = blocking_.queries();
    const int pitch = blocking_.result_pitch();
    const Memory sums = k_.shared(Type::kF32, 2 * blocking_.workers_deep * queries);
    const Expr own = deep_ * queries + first_row_;
    for (int i = 0; const Var& result : results_) shared_.store_fragment(own * pitch + i++ * size_ / 4, pitch, result);
    for (int line = 0; line < layout_.lines(); ++line) {
      const Expr total = reduce_across(context_, {layout_.members}, rows_[line].total, std::plus());
      k_.when(member_ == 0, [&] {
        sums.store(2 * (own + layout_.across(team_, line)), rows_[line].maximum);
        sums.store(2 * (own + layout_.across(team_, line)) + 1, total);
      });
    }
    k_.barrier();

    const int run = queries * blocking_.value_depth >= 8 * k_.threads() ? 8 : 4;
    const int runs_per_row = blocking_.value_depth / run;
    k_.loop(k_.thread(), min(query_count_ - first_query_, queries) * runs_per_row, k_.threads(), [&](Expr index) {
      const Expr row = index / runs_per_row;
      const Expr column = index % runs_per_row * run;
      std::vector<PartialAttention> parts;
      for (int deep = 0; deep < blocking_.workers_deep; ++deep) {
        const Expr place = deep * queries + row;
        Lanes& values = parts.emplace_back(PartialAttention{sums[2 * place], sums[2 * place + 1], {}}).values;
        for (int first = 0; first < run; first += 4) {
          const Expr chunk = shared_[place * pitch + (column + first) / 4];
          for (int i = 0; i < 4; ++i) values.push_back(bitcast(extract(chunk, i), Type::kF32));
        }
      }
      Outlet(context_, batch_ * query_count_ + first_query_ + row, true, 0, column, run, context_.job.step.columns)
          .finish(PartialAttention::merge(parts).results(context_, attention_));
    });
  }

  Context& context_;
  Kernel& k_;
  const op::Attention& attention_;
  const Blocking& blocking_;
  const Expr batch_;
  const Expr first_query_;
  const FragmentLayout& layout_ = *context_.job.fragment_layout;
  const int size_ = layout_.size;
  const Expr query_count_ = context_.size(context_.job.operand(0).layout.extent(1));
  const Expr key_count_ = context_.size(context_.job.operand(1).layout.extent(1));
  const Memory shared_ = k_.shared(Type::kU32x4, blocking_.length());
  const Expr member_ = k_.thread() % layout_.members;
  const Expr team_ = k_.thread() / layout_.members % layout_.teams;
  const Expr worker_ = k_.thread() / (layout_.members * layout_.teams);
  const Expr first_row_ = worker_ % blocking_.workers_down * size_;
  const Expr deep_ = worker_ / blocking_.workers_down % blocking_.workers_deep;
  const Expr own_keys_ = deep_ * blocking_.key_units * size_;  // where this worker's start in a block
  std::vector<Row> rows_;                                      // by line
  std::vector<Var> results_;
};

}  // namespace

std::optional<plan::Kernel> generate_register_attention(const Job& job, const op::Attention& attention) {
  if (!job.fragment_layout || !Engine::for_job(job, 3).cooperative) return std::nullopt;
  const std::vector<Blocking> ranked = rank_blockings(job);
  if (ranked.empty()) return std::nullopt;
  const Blocking blocking = job.pick(ranked);
  const plan::Layout& q = job.operand(0).layout;
  const Size blocks = ceil_div(q.extent(1), blocking.queries());
  Context context(job, blocking.workers_down * blocking.workers_deep * job.target.subgroup_size);
  context.for_each_group(q.extent(0) * blocks, [&](Expr group) {
    const Expr count = context.size(blocks);
    AttentionBlock(context, attention, blocking, group / count, group % count * blocking.queries()).run();
  });
  return plan::Kernel{{context.finish(
      fmt::format("attention {}x{}x{}x{} registers {}x{} by {}x{}", job.typical(q.extent(0)), job.typical(q.extent(1)),
                  job.typical(job.operand(1).layout.extent(1)), blocking.depth, blocking.queries(), blocking.keys(),
                  blocking.workers_down, blocking.workers_deep))}};
}

}  // namespace pumice::gpu
