// Flash attention for devices whose fragment layout is known, in the manner of FlashAttention-2: scores become weights
// in the registers that summed them, so only keys and values pass through shared memory.
//
//                          one block of keys
//                     +------------+------------+
//    a unit of        | subgroup 0 | subgroup 2 |  -->
//    queries each     +------------+------------+
//                     | subgroup 1 | subgroup 3 |  -->
//                     +------------+------------+
//                      key share 0  key share 1
//
// A workgroup's subgroups take different queries. Where queries are few, they also take different shares of each block
// of keys, and their results are merged at the end.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "gpu/kernels/elements.hpp"
#include "gpu/kernels/fragment_layout.hpp"
#include "gpu/kernels/key_blocks.hpp"
#include "gpu/kernels/lane_group.hpp"
#include "gpu/kernels/tile_accumulator.hpp"

namespace pumice::gpu {
namespace {

struct Blocking {
  int unit = 0;
  int head_size = 0;  ///< Of queries and keys, in whole units.
  int value_size = 0;
  int key_units = 1;  ///< Of each subgroup, in a block.
  int query_subgroups = 1;
  int key_subgroups = 1;

  int queries() const { return query_subgroups * unit; }
  int keys() const { return key_units * key_subgroups * unit; }
  BlockSize size() const { return {queries(), keys()}; }

  // Shared memory holds first the queries, then keys and values, and in the end the results.
  int values_start() const { return longest_tile(keys(), head_size, kFragmentTiles); }
  int result_pitch() const { return (value_size / 4) | 1; }
  int length() const {
    return std::max({longest_tile(queries(), head_size, kFragmentTiles),
                     values_start() + longest_tile(value_size, keys(), kFragmentTiles),
                     key_subgroups * queries() * result_pitch()});
  }
  int shared_bytes() const { return 16 * length() + 8 * key_subgroups * queries() + 16; }
};

// The constants are cycles for a unit of scores, and for the loads and barriers of a block.
BlockCost block_cost(const Job& job, const Blocking& blocking) {
  constexpr int kUsualRegisters = 128;
  const GpuArchitecture& architecture = job.target.architecture;
  const int subgroups = blocking.query_subgroups * blocking.key_subgroups;
  const double head_units = static_cast<double>(blocking.head_size + blocking.value_size) / blocking.unit;
  const double own_work = blocking.key_units * (4.5 * head_units + 20);
  return {subgroups * own_work + 0.8 * blocking.keys() * head_units, 200 + 3 * own_work,
          architecture.registers_per_core / (kUsualRegisters * architecture.subgroup_size * subgroups)};
}

std::vector<Blocking> rank_blockings(const Job& job, const op::Attention& attention) {
  const Target& target = job.target;
  const int unit = job.fragment_layout->size;
  const auto padded = [&](const Size& size) { return static_cast<int>(round_up(size.constant(), unit)); };
  const auto fits = [&](const Blocking& blocking) {
    const int threads = blocking.query_subgroups * blocking.key_subgroups * target.subgroup_size;
    const int held = (blocking.key_units * unit + blocking.value_size + blocking.head_size / 2) * unit +
                     blocking.keys() * (blocking.head_size + blocking.value_size) / 2 * target.subgroup_size / threads;
    const int registers = held / target.subgroup_size + 48;
    return threads <= std::min(512, target.max_workgroup_threads) &&
           blocking.shared_bytes() <= target.shared_memory_bytes &&
           (target.is_emulated ? blocking.key_units == 1 : registers <= most_registers(target, threads));
  };
  const AttentionCostModel model(job, attention);
  std::vector<std::pair<double, Blocking>> ranked;
  for (const int key_units : {1, 2, 4, 8}) {
    for (const int down : {1, 2, 3, 4, 5, 6, 8}) {
      for (const int key_share : {1, 2, 4}) {
        const Blocking blocking{
            unit, padded(job.operand(0).layout.extent(2)), padded(job.step.columns), key_units, down, key_share};
        if (!fits(blocking)) continue;
        ranked.emplace_back(model.estimate(blocking.size(), block_cost(job, blocking)).in_turn(), blocking);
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
    for (int line = 0; line < layout_.lines(); ++line) {
      rows_.push_back({k_.var(kNoMaximum), k_.var(0.0)});
      counted_.push_back(blocks.counted(row_of(line)));
    }
    for (int column = 0; column < blocking.value_size; column += size_) results_.push_back(k_.var(zero()));
  }

  void run() {
    const AttentionSources sources = AttentionSources::of(context_, blocks_.batch());
    const TileFormat format = fragment_tiles(context_.job.target);
    const SharedTile queries{{blocking_.queries(), blocking_.head_size, sources.queries.along_k, format}, shared_, 0};
    const SharedTile keys{{blocking_.keys(), blocking_.head_size, sources.keys.along_k, format}, shared_, 0};
    const SharedTile values{
        {blocking_.value_size, blocking_.keys(), sources.values.along_k, format}, shared_, blocking_.values_start()};

    const AttentionFeed feed(context_, sources, {queries, keys, values}, blocks_);
    k_.barrier();
    Exprs own_queries;
    for (int k_index = 0; k_index < blocking_.head_size; k_index += size_)
      own_queries.push_back(queries.load_fragment(Type::kLeftFragment, first_row_, k_index));
    k_.barrier();

    k_.loop(blocks_.first(), blocks_.end(), blocking_.keys(), [&](Expr first_key) {
      const std::vector<Scorer> scorers = fetch_scorers(first_key + own_keys_);
      feed.advance_keys(first_key);
      k_.barrier();
      const Exprs scores = score(own_queries, keys);
      feed.advance_values(first_key);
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
  Expr key_of(int i) const { return i / layout_.items() * size_ + layout_.along(lane_, i % layout_.items()); }

  Expr row_of(int line) const { return first_row_ + layout_.across(lane_group_, line); }

  // One for each line.
  std::vector<Scorer> fetch_scorers(Expr first_key) const {
    std::vector<Scorer> scorers;
    for (int line = 0; line < layout_.lines(); ++line) {
      Scorer& scorer = scorers.emplace_back(blocks_.scorer(row_of(line)));
      for (int i = 0; i < keys_each(); i += layout_.run) scorer.fetch(first_key + key_of(i), layout_.run);
    }
    return scorers;
  }

  // A fragment for each unit of keys.
  Exprs score(const Exprs& queries, const SharedTile& keys) const {
    Exprs scores(blocking_.key_units, zero());
    for (int k_unit = 0; k_unit < std::ssize(queries); ++k_unit) {
      for (int unit = 0; unit < blocking_.key_units; ++unit) {
        const Expr right = keys.load_fragment(Type::kRightFragment, own_keys_ + unit * size_, k_unit * size_);
        scores[unit] = multiply(queries[k_unit], right, scores[unit]);
      }
    }
    return scores;
  }

  // Brings the sums to the new maxima, and gives the weights as left fragments.
  Exprs weigh(const Exprs& products, const std::vector<Scorer>& scorers, Expr first_key) const {
    std::vector<Var> scores;  // by line and key
    for (int line = 0; line < layout_.lines(); ++line) {
      for (int i = 0; i < keys_each(); ++i) {
        const Expr product = layout_.element(products[i / layout_.items()], {line, i % layout_.items()});
        scores.push_back(k_.var(scorers[line].score(i, product)));
      }
    }
    k_.when(blocks_.is_edge(first_key), [&] {
      for (int i = 0; i < std::ssize(scores); ++i) {
        const Expr counts = counted_[i / keys_each()].contains(first_key + own_keys_ + key_of(i % keys_each()));
        scores[i] = select(counts, scores[i], -INFINITY);
      }
    });

    Exprs weights;
    Exprs factors;
    for (int line = 0; line < layout_.lines(); ++line) {
      const auto& [maximum, total] = rows_[line];
      const std::span<const Var> row = std::span(scores).subspan(static_cast<size_t>(line) * keys_each(), keys_each());
      Expr highest = maximum;
      for (const Var& score : row) highest = max(highest, score);  // a NaN that this drops still reaches the sum
      highest = reduce_across(context_, {layout_.lanes}, highest, max);
      total = relaxed_mul(total, factors.emplace_back(exp(maximum - highest)));
      maximum = highest;
      for (const Var& score : row) total = relaxed_add(total, weights.emplace_back(exp(score - highest)));
    }
    for (const Var& result : results_) {
      Exprs elements;
      for (const FragmentLayout::Place place : layout_.sum)
        elements.push_back(relaxed_mul(layout_.element(result, place), factors[place.line]));
      result = k_.add(Op::kCompose, Type::kSumFragment, elements);
    }

    Exprs fragments;
    for (int unit = 0; unit < blocking_.key_units; ++unit) {
      Exprs elements;
      for (const auto [line, item] : layout_.left)
        elements.push_back(weights[line * keys_each() + unit * layout_.items() + item]);
      fragments.push_back(compose_fragment(Type::kLeftFragment, narrow_weights(elements)));
    }
    return fragments;
  }

  // Weights lie between 0 and 1, so one addition rounds them to bf16. A NaN that it spoils is in the total already.
  std::vector<Half> narrow_weights(const Exprs& weights) const {
    const Target& target = context_.job.target;
    std::vector<Half> halves;
    if (target.fragment_dtype == DType::kBF16) {
      for (const Expr weight : weights) halves.push_back({bitcast(weight, Type::kU32) + 0x8000, 1});
      return halves;
    }
    const std::vector<Expr> words = encode(DType::kF16, weights, target);
    for (int i = 0; i < std::ssize(weights); ++i) halves.push_back({words[i / 2], i % 2});
    return halves;
  }

  void add_values(const Exprs& weights, const SharedTile& values) const {
    for (int unit = 0; unit < blocking_.key_units; ++unit) {
      for (int across = 0; across < blocking_.value_size / size_; ++across) {
        const Expr right = values.load_fragment(Type::kRightFragment, across * size_, own_keys_ + unit * size_);
        results_[across] = multiply(weights[unit], right, results_[across]);
      }
    }
  }

  // The results cross shared memory, which merges the subgroups that share queries and makes runs for the epilogue.
  void finish() const {
    const int queries = blocking_.queries();
    const int pitch = blocking_.result_pitch();
    const Memory sums = k_.shared(Type::kF32, 2 * blocking_.key_subgroups * queries);
    const Expr own = key_share_ * queries + first_row_;
    for (int i = 0; const Var& result : results_) shared_.store_fragment(own * pitch + i++ * size_ / 4, pitch, result);
    for (int line = 0; line < layout_.lines(); ++line) {
      const Expr total = reduce_across(context_, {layout_.lanes}, rows_[line].total, std::plus());
      k_.when(lane_ == 0, [&] {
        sums.store(2 * (own + layout_.across(lane_group_, line)), rows_[line].maximum);
        sums.store(2 * (own + layout_.across(lane_group_, line)) + 1, total);
      });
    }
    k_.barrier();

    const int run = queries * blocking_.value_size >= 8 * k_.threads() ? 8 : 4;
    const int runs_per_row = blocking_.value_size / run;
    k_.loop(k_.thread(), blocks_.rows() * runs_per_row, k_.threads(), [&](Expr index) {
      const Expr row = index / runs_per_row;
      const Expr column = index % runs_per_row * run;
      std::vector<PartialAttention> parts;
      for (int key_share = 0; key_share < blocking_.key_subgroups; ++key_share) {
        const Expr place = key_share * queries + row;
        Exprs& values = parts.emplace_back(PartialAttention{sums[2 * place], sums[2 * place + 1], {}}).values;
        for (int first = 0; first < run; first += 4) {
          const Expr chunk = shared_[place * pitch + (column + first) / 4];
          for (int i = 0; i < 4; ++i) values.push_back(bitcast(extract(chunk, i), Type::kF32));
        }
      }
      blocks_.finish(PartialAttention::merge(parts), row, column);
    });
  }

  Context& context_;
  Kernel& k_;
  const Blocking& blocking_;
  const KeyBlocks& blocks_;
  const FragmentLayout& layout_ = *context_.job.fragment_layout;
  const int size_ = layout_.size;
  const Memory shared_ = k_.shared(Type::kU32x4, blocking_.length());
  const Expr lane_ = k_.thread() % layout_.lanes;
  const Expr lane_group_ = k_.thread() / layout_.lanes % layout_.lane_groups;
  const Expr subgroup_ = k_.thread() / (layout_.lanes * layout_.lane_groups);
  const Expr first_row_ = subgroup_ % blocking_.query_subgroups * size_;
  const Expr key_share_ = subgroup_ / blocking_.query_subgroups % blocking_.key_subgroups;
  const Expr own_keys_ = key_share_ * blocking_.key_units * size_;  // where this subgroup's keys start in a block
  std::vector<Row> rows_;                                           // by line
  std::vector<KeyRange> counted_;                                   // likewise
  std::vector<Var> results_;
};

}  // namespace

std::optional<plan::Kernel> generate_register_attention(const Job& job, const op::Attention& attention) {
  if (!job.fragment_layout || !Engine::for_job(job, 3).cooperative()) return std::nullopt;
  const std::vector<Blocking> ranked = rank_blockings(job, attention);
  if (ranked.empty()) return std::nullopt;
  const Blocking blocking = job.pick(ranked);
  const std::string variant = fmt::format("registers {}x{} by {}x{}", blocking.queries(), blocking.keys(),
                                          blocking.query_subgroups, blocking.key_subgroups);
  return launch_query_blocks(
      job, attention, blocking.size(), blocking.query_subgroups * blocking.key_subgroups * job.target.subgroup_size,
      variant, [&](Context& context, const KeyBlocks& blocks) { AttentionBlock(context, blocking, blocks).run(); });
}

}  // namespace pumice::gpu
