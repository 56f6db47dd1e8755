// Flash attention for devices whose fragment layout is known, in the manner of FlashAttention-2: scores become weights
// in the registers that summed them, so only keys and values pass through shared memory.
//
//                          one block of keys
//                     +------------+------------+
//    one or two       | subgroup 0 | subgroup 2 |  -->
//    units of         +------------+------------+
//    queries each     | subgroup 1 | subgroup 3 |  -->
//                     +------------+------------+
//                      key share 0  key share 1
//
// A workgroup's subgroups take different queries. Where queries are few, they also take different shares of each block
// of keys, and their results are merged at the end.
//
// Softmax needs its weights relative to some score near the greatest, not to the greatest itself. So a block is first
// weighed against the maximum that earlier blocks left, which takes no maximum, shuffle or rescaling (lazy rescaling).
// Only if a weight comes out too large is the block weighed again, by the usual online softmax.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "gpu/kernels/elements.hpp"
#include "gpu/kernels/fragment_layout.hpp"
#include "gpu/kernels/key_blocks.hpp"
#include "gpu/kernels/lane_group.hpp"
#include "gpu/kernels/tile_accumulator.hpp"

namespace pumice::gpu {
namespace {

// Lazy weights may sum to this in a thread, which f16 holds with room to spare.
constexpr double kMostLazyWeight = 4096;
// Beyond this, the rounding of a maximum would show in lazy weights.
constexpr double kLargestLazyMaximum = 1024;
// Lazy rescaling doubles a kernel's code, which a walk of fewer blocks than this does not repay.
constexpr int kMinLazyBlocks = 4;

struct Blocking {
  int unit = 0;
  int head_size = 0;  ///< Of queries and keys, in whole units.
  int value_size = 0;
  int query_units = 1;  ///< Of each subgroup. With two, each fragment of keys and values is used twice.
  int key_units = 1;    ///< Of each subgroup, in a block.
  int query_subgroups = 1;
  int key_subgroups = 1;
  int shared_bands = 0;  ///< Those of a subgroup's units of queries that stay in shared memory, for want of registers.
  int result_columns = value_size;  ///< How many cross shared memory at once, in the end.

  int subgroups() const { return query_subgroups * key_subgroups; }
  int queries() const { return query_subgroups * query_units * unit; }
  int keys() const { return key_units * key_subgroups * unit; }
  BlockSize size() const { return {queries(), keys()}; }
  bool is_lazy(const Job& job) const {
    return job.typical(job.operand(1).layout.extent(1)) >= int64_t{kMinLazyBlocks} * keys();
  }

  // Shared memory holds first the queries, then keys and values, and in the end the results.
  int keys_start() const {
    return TileShape{shared_bands * query_subgroups * unit, head_size, true, kFragmentTiles}.length();
  }
  int values_start() const { return keys_start() + longest_tile(keys(), head_size, kFragmentTiles); }
  int result_pitch() const { return (result_columns / 4) | 1; }
  int length() const {
    return std::max({longest_tile(queries(), head_size, kFragmentTiles),
                     values_start() + longest_tile(value_size, keys(), kFragmentTiles),
                     key_subgroups * queries() * result_pitch()});
  }
  int shared_bytes() const { return 16 * length() + 8 * key_subgroups * queries() + 16; }

  // Of a thread: scores, results and queries, and its share of the keys or values that are on their way.
  int registers(int subgroup_size) const {
    constexpr int kOthers = 24;
    const int held =
        ((key_units * unit + value_size) * query_units + head_size / 2 * (query_units - shared_bands)) * unit;
    return (held + keys() * std::max(head_size, value_size) / 2 / subgroups()) / subgroup_size + kOthers;
  }
};

// How a workgroup's subgroups share a block.
struct Arrangement {
  int query_units;
  int query_subgroups;
  int key_subgroups;
};

// The best few of those that were timed on Hopper GPUs.
constexpr auto kArrangements = std::to_array<Arrangement>(
    {{2, 4, 1}, {1, 8, 1}, {1, 4, 1}, {1, 6, 2}, {1, 4, 2}, {1, 3, 2}, {1, 2, 2}, {1, 1, 4}, {1, 1, 2}, {1, 1, 1}});

// The constants are cycles, fitted to the same timings.
BlockCost block_cost(const Job& job, const Blocking& blocking) {
  constexpr int kSpareRegisters = 78;  // that a compiler takes where it can
  const GpuArchitecture& architecture = job.target.architecture;
  const int registers =
      std::min(architecture.registers_per_thread, blocking.registers(architecture.subgroup_size) + kSpareRegisters);
  const int resident =
      architecture.registers_per_core / (registers * architecture.subgroup_size * blocking.subgroups());
  const double head_units = static_cast<double>(blocking.head_size + blocking.value_size) / blocking.unit;
  const double weighing = blocking.query_units * (blocking.is_lazy(job) ? 18 : 8.8);
  const double own_work = blocking.key_units * (head_units * (2.2 * blocking.query_units + 0.59) + weighing);
  const double work =
      round_up(blocking.subgroups(), architecture.simd_units_per_core) * own_work + 1.1 * blocking.keys() * head_units;
  // Of two workgroups on a core, one multiplies while the other weighs.
  const plan::Layout& q = job.operand(0).layout;
  const bool is_alone =
      resident <= 1 ||
      job.typical(q.extent(0)) * ceil_div(job.typical(q.extent(1)), blocking.queries()) <= job.target.cores;
  return {.work = work * (is_alone ? 1.2 : 1),
          .latency = 690 + 4.6 * own_work,
          .resident = resident,
          .epilogue = 39.0 * blocking.query_units * blocking.value_size + 33.0 * blocking.key_subgroups};
}

// Nothing if the device cannot hold it.
std::optional<Blocking> fit(Blocking blocking, const Job& job) {
  const Target& target = job.target;
  const AttentionExtras<plan::Access> extras = job.step.anchor->attention_extras();
  const int scores = blocking.query_units * blocking.key_units * blocking.unit * blocking.unit / target.subgroup_size;
  const int registers =
      blocking.registers(target.subgroup_size) + (extras.bias ? scores : 0) + (extras.mask ? scores / 2 : 0);
  while (blocking.shared_bytes() > target.shared_memory_bytes && blocking.result_columns > blocking.unit)
    blocking.result_columns = round_up(blocking.result_columns / 2, blocking.unit);
  const int threads = blocking.subgroups() * target.subgroup_size;
  const bool has_registers =
      target.is_emulated ? blocking.key_units == 1 : registers <= most_registers(target, threads);
  const bool fits = has_registers && threads <= std::min(512, target.max_workgroup_threads) &&
                    blocking.shared_bytes() <= target.shared_memory_bytes;
  return fits ? std::optional(blocking) : std::nullopt;
}

std::vector<Blocking> rank_blockings(const Job& job, const op::Attention& attention) {
  const int unit = job.fragment_layout->size;
  const auto padded = [&](const Size& size) { return static_cast<int>(round_up(size.constant(), unit)); };
  const int head_size = padded(job.operand(0).layout.extent(2)), value_size = padded(job.step.columns);
  const AttentionCostModel model(job, attention);
  std::vector<std::pair<double, Blocking>> ranked;
  const auto offer = [&](const Arrangement& arrangement, int key_units) {
    const auto [query_units, down, across] = arrangement;
    // A band can stay where it is only in a tile that lies along K.
    const int most_shared = lies_along_k(job, job.operand(0)) ? query_units - 1 : 0;
    for (int shared_bands = 0; shared_bands <= most_shared; ++shared_bands) {
      const std::optional<Blocking> blocking =
          fit({unit, head_size, value_size, query_units, key_units, down, across, shared_bands}, job);
      if (!blocking) continue;
      ranked.emplace_back(model.estimate(blocking->size(), block_cost(job, *blocking)).overlapped(), *blocking);
      if (!job.target.is_emulated) return;  // an emulator is there to test them all
    }
  };
  for (const Arrangement& arrangement : kArrangements) {
    // Longer blocks gain little with two units of queries, and their code takes microseconds more to fetch.
    for (const int key_units : {2, 3, 4, 8}) {
      if (key_units == 2 || arrangement.query_units == 1) offer(arrangement, key_units);
    }
  }
  if (ranked.empty()) {
    for (const Arrangement& arrangement : kArrangements) offer(arrangement, 1);
  }
  return best_first(std::move(ranked));
}

// One workgroup's work.
class AttentionBlock {
 public:
  AttentionBlock(Context& context, const Blocking& blocking, const KeyBlocks& blocks)
      : context_(context), k_(context.k), blocking_(blocking), blocks_(blocks) {
    for (int line = 0; line < lines_; ++line) {
      rows_.push_back({k_.var(kNoMaximum), k_.var(0.0)});
      counted_.push_back(blocks.counted(row_of(line)));
    }
    for (int band = 0; band < blocking.query_units; ++band) {
      std::vector<Var>& results = results_.emplace_back();
      for (int column = 0; column < blocking.value_size; column += size_) results.push_back(k_.var(zero()));
    }
  }

  void run() {
    const AttentionSources sources = AttentionSources::of(context_, blocks_.batch());
    const TileFormat format = fragment_tiles(context_.job.target);
    const SharedTile queries{{blocking_.queries(), blocking_.head_size, sources.queries.along_k, format}, shared_, 0};
    const SharedTile keys{
        {blocking_.keys(), blocking_.head_size, sources.keys.along_k, format}, shared_, blocking_.keys_start()};
    const SharedTile values{
        {blocking_.value_size, blocking_.keys(), sources.values.along_k, format}, shared_, blocking_.values_start()};

    const AttentionFeed feed(context_, sources, {queries, keys, values}, blocks_, /*takes_turns=*/true);
    k_.barrier();
    Queries own_queries{queries, Fragments(blocking_.query_units)};
    for (int band = blocking_.shared_bands; band < blocking_.query_units; ++band) {
      for (int k_index = 0; k_index < blocking_.head_size; k_index += size_)
        own_queries.held[band].push_back(queries.load_fragment(Type::kLeftFragment, first_row(band), k_index));
    }
    k_.barrier();

    blocking_.is_lazy(context_.job) ? walk_lazily(feed, own_queries, keys, values)
                                    : walk(feed, own_queries, keys, values);
    finish();
  }

 private:
  using Fragments = std::vector<Exprs>;  // by band, which is a unit of queries, and then along the other axis

  struct Queries {
    SharedTile tile;
    Fragments held;  // none for a band that stays in the tile
  };

  struct LazyWeights {
    Fragments weights;
    Exprs sums;  // by line
    Expr is_too_heavy = false;
  };

  struct Row {
    Var maximum;
    Var total;  // of this thread's weights
  };

  void walk(const AttentionFeed& feed, const Queries& queries, const SharedTile& keys, const SharedTile& values) const {
    k_.loop(blocks_.first(), blocks_.end(), blocking_.keys(), [&](Expr first_key) {
      const std::vector<Scorer> scorers = fetch_scorers(first_key + own_keys_);
      feed.advance_keys(first_key);
      k_.barrier();
      const Fragments products = score(queries, keys);
      feed.advance_values(first_key);
      k_.barrier();
      add_values(weigh(products, scorers, first_key), values);
    });
  }

  // One block by online softmax, and then as many as can be lazily. Those have a loop of their own, since compilers
  // copy all the results wherever a path that rescales them meets one that does not. The loops hold barriers, so the
  // whole workgroup goes the same way: a thread that objects writes the number of the block to shared memory.
  void walk_lazily(const AttentionFeed& feed, const Queries& queries, const SharedTile& keys,
                   const SharedTile& values) const {
    enum Objection : uint8_t { kLargeMaximum, kHeavyWeights };
    const Memory objections = k_.shared(Type::kU32, 2);
    k_.when(k_.thread() < 2, [&] { objections.store(k_.thread(), 0); });
    const auto is_raised = [&](Objection objection, Expr condition, Expr first_key) {
      k_.when(condition, [&] { objections.store(objection + 0, first_key + 1); });
      k_.barrier();
      return objections[objection + 0] == first_key + 1;
    };

    const Var next_key = k_.var(blocks_.first());
    const Var is_staged = k_.var(false);
    const auto take_lazily = [&](Expr first_key) {
      k_.break_if(blocks_.is_edge(first_key));
      const std::vector<Scorer> scorers = fetch_scorers(first_key + own_keys_);
      feed.advance_keys(first_key);
      k_.barrier();
      const LazyWeights lazy = weigh_lazily(score(queries, keys), scorers);
      feed.advance_values(first_key, /*may_be_edge=*/false);
      is_staged = is_raised(kHeavyWeights, lazy.is_too_heavy, first_key);
      k_.break_if(is_staged);
      for (int line = 0; line < lines_; ++line) rows_[line].total = relaxed_add(rows_[line].total, lazy.sums[line]);
      add_values(lazy.weights, values);
      next_key = first_key + blocking_.keys();
    };
    const auto take_some = [&](Expr /*turn*/) {
      const Expr first_key = next_key;
      k_.break_if(first_key >= blocks_.end());
      const std::vector<Scorer> scorers = fetch_scorers(first_key + own_keys_);
      k_.when(~is_staged, [&] {
        feed.advance_keys(first_key);
        k_.barrier();
        feed.advance_values(first_key);
      });
      const Fragments weights = weigh(score(queries, keys), scorers, first_key);
      const Expr is_large = is_raised(kLargeMaximum, has_large_maximum(), first_key);
      add_values(weights, values);
      is_staged = false;
      next_key = first_key + blocking_.keys();
      k_.loop(next_key, select(is_large, 0, blocks_.end()), blocking_.keys(), take_lazily, Unrolling::kNone);
    };
    k_.loop(blocks_.first(), blocks_.end(), blocking_.keys(), take_some, Unrolling::kNone);
  }

  Expr zero() const { return k_.constant(Type::kSumFragment, 0); }
  Expr multiply(Expr left, Expr right, Expr sum) const {
    return k_.add(Op::kMultiplyFragments, Type::kSumFragment, {left, right, sum});
  }
  int keys_each() const { return blocking_.key_units * layout_.items(); }
  Expr key_of(int i) const { return i / layout_.items() * size_ + layout_.along(lane_, i % layout_.items()); }

  Expr first_row(int band) const {
    return (band * blocking_.query_subgroups + subgroup_ % blocking_.query_subgroups) * size_;
  }
  // A thread's lines are counted over all its bands.
  Expr row_of(int line) const {
    return first_row(line / layout_.lines()) + layout_.across(lane_group_, line % layout_.lines());
  }
  Expr element_of(const Fragments& products, int line, int i) const {
    return layout_.element(products[line / layout_.lines()][i / layout_.items()],
                           {line % layout_.lines(), i % layout_.items()});
  }

  // One for each line.
  std::vector<Scorer> fetch_scorers(Expr first_key) const {
    std::vector<Scorer> scorers;
    for (int line = 0; line < lines_; ++line) {
      Scorer& scorer = scorers.emplace_back(blocks_.scorer(row_of(line)));
      for (int i = 0; i < keys_each(); i += layout_.run) scorer.fetch(first_key + key_of(i), layout_.run);
    }
    return scorers;
  }

  Fragments score(const Queries& queries, const SharedTile& keys) const {
    Fragments products(blocking_.query_units, Exprs(blocking_.key_units, zero()));
    for (int k_unit = 0; k_unit < blocking_.head_size / size_; ++k_unit) {
      Exprs left;
      for (int band = 0; band < blocking_.query_units; ++band) {
        left.push_back(band < blocking_.shared_bands
                           ? queries.tile.load_fragment(Type::kLeftFragment, first_row(band), k_unit * size_)
                           : queries.held[band][k_unit]);
      }
      for (int unit = 0; unit < blocking_.key_units; ++unit) {
        const Expr right = keys.load_fragment(Type::kRightFragment, own_keys_ + unit * size_, k_unit * size_);
        for (int band = 0; band < blocking_.query_units; ++band)
          products[band][unit] = multiply(left[band], right, products[band][unit]);
      }
    }
    return products;
  }

  LazyWeights weigh_lazily(const Fragments& products, const std::vector<Scorer>& scorers) const {
    LazyWeights lazy;
    Exprs weights;
    for (int line = 0; line < lines_; ++line) {
      const Expr maximum = rows_[line].maximum;
      for (int i = 0; i < keys_each(); ++i)
        weights.push_back(scorers[line].weight(i, element_of(products, line, i), maximum));
      const auto row = weights.end() - keys_each();
      lazy.sums.push_back(std::accumulate(row + 1, weights.end(), *row, relaxed_add));
      lazy.is_too_heavy = lazy.is_too_heavy | (lazy.sums.back() > kMostLazyWeight);
    }
    lazy.weights = as_fragments(weights);
    return lazy;
  }

  Expr has_large_maximum() const {
    Expr is_large = false;
    for (const Row& row : rows_) is_large = is_large | (abs(row.maximum) > kLargestLazyMaximum);
    return is_large;
  }

  // Online softmax: it also brings the totals and results to the new maxima.
  Fragments weigh(const Fragments& products, const std::vector<Scorer>& scorers, Expr first_key) const {
    std::vector<Var> scores;  // by line and key
    for (int line = 0; line < lines_; ++line) {
      for (int i = 0; i < keys_each(); ++i)
        scores.push_back(k_.var(scorers[line].score(i, element_of(products, line, i))));
    }
    k_.when(blocks_.is_edge(first_key), [&] {
      for (int i = 0; i < std::ssize(scores); ++i) {
        const Expr counts = counted_[i / keys_each()].contains(first_key + own_keys_ + key_of(i % keys_each()));
        scores[i] = select(counts, scores[i], -INFINITY);
      }
    });

    Exprs weights;
    Exprs factors;
    for (int line = 0; line < lines_; ++line) {
      const auto& [maximum, total] = rows_[line];
      const std::span<const Var> row = std::span(scores).subspan(static_cast<size_t>(line) * keys_each(), keys_each());
      Expr highest = maximum;
      for (const Var& score : row) highest = max(highest, score);  // a NaN that this drops still reaches the sum
      highest = reduce_across(context_, {layout_.lanes}, highest, max);
      total = relaxed_mul(total, factors.emplace_back(exp(maximum - highest)));
      maximum = highest;
      for (const Var& score : row) total = relaxed_add(total, weights.emplace_back(exp(score - highest)));
    }
    for (int band = 0; band < blocking_.query_units; ++band) {
      for (const Var& result : results_[band]) {
        Exprs elements;
        for (const FragmentLayout::Place place : layout_.sum)
          elements.push_back(relaxed_mul(layout_.element(result, place), factors[band * layout_.lines() + place.line]));
        result = k_.add(Op::kCompose, Type::kSumFragment, elements);
      }
    }
    return as_fragments(weights);
  }

  // They come by line and key.
  Fragments as_fragments(const Exprs& weights) const {
    Fragments fragments(blocking_.query_units);
    for (int band = 0; band < blocking_.query_units; ++band) {
      for (int unit = 0; unit < blocking_.key_units; ++unit) {
        Exprs elements;
        for (const auto [line, item] : layout_.left)
          elements.push_back(weights[(band * layout_.lines() + line) * keys_each() + unit * layout_.items() + item]);
        fragments[band].push_back(compose_fragment(Type::kLeftFragment, narrow_weights(elements)));
      }
    }
    return fragments;
  }

  // Weights are positive and far from overflowing, so one addition rounds them to bf16. A NaN that it spoils is in the
  // total already.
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

  void add_values(const Fragments& weights, const SharedTile& values) const {
    for (int unit = 0; unit < blocking_.key_units; ++unit) {
      for (int across = 0; across < blocking_.value_size / size_; ++across) {
        const Expr right = values.load_fragment(Type::kRightFragment, across * size_, own_keys_ + unit * size_);
        for (int band = 0; band < blocking_.query_units; ++band)
          results_[band][across] = multiply(weights[band][unit], right, results_[band][across]);
      }
    }
  }

  // The results cross shared memory, which merges the subgroups that share queries and makes runs for the epilogue.
  void finish() const {
    const Memory sums = k_.shared(Type::kF32, 2 * blocking_.key_subgroups * blocking_.queries());
    const Expr own = key_share_ * blocking_.queries();
    for (int line = 0; line < lines_; ++line) {
      const Expr total = reduce_across(context_, {layout_.lanes}, rows_[line].total, std::plus());
      k_.when(lane_ == 0, [&] {
        sums.store(2 * (own + row_of(line)), rows_[line].maximum);
        sums.store(2 * (own + row_of(line)) + 1, total);
      });
    }
    const int pitch = blocking_.result_pitch();
    for (int first = 0; first < blocking_.value_size; first += blocking_.result_columns) {
      const int columns = std::min(blocking_.result_columns, blocking_.value_size - first);
      k_.barrier();
      for (int band = 0; band < blocking_.query_units; ++band) {
        for (int column = 0; column < columns; column += size_) {
          shared_.store_fragment((own + first_row(band)) * pitch + column / 4, pitch,
                                 results_[band][(first + column) / size_]);
        }
      }
      k_.barrier();
      finish_columns(sums, first, columns);
    }
  }

  void finish_columns(Memory sums, int first_column, int columns) const {
    const int run = blocking_.queries() * columns >= 8 * k_.threads() ? 8 : 4;
    const int runs_per_row = columns / run;
    k_.loop(k_.thread(), blocks_.rows() * runs_per_row, k_.threads(), [&](Expr index) {
      const Expr row = index / runs_per_row;
      const Expr column = index % runs_per_row * run;
      std::vector<PartialAttention> parts;
      for (int key_share = 0; key_share < blocking_.key_subgroups; ++key_share) {
        const Expr place = key_share * blocking_.queries() + row;
        Exprs& values = parts.emplace_back(PartialAttention{sums[2 * place], sums[2 * place + 1], {}}).values;
        for (int first = 0; first < run; first += 4) {
          const Expr chunk = shared_[place * blocking_.result_pitch() + (column + first) / 4];
          for (int i = 0; i < 4; ++i) values.push_back(bitcast(extract(chunk, i), Type::kF32));
        }
      }
      blocks_.finish(PartialAttention::merge(parts), row, first_column + column);
    });
  }

  Context& context_;
  Kernel& k_;
  const Blocking& blocking_;
  const KeyBlocks& blocks_;
  const FragmentLayout& layout_ = *context_.job.fragment_layout;
  const int size_ = layout_.size;
  const int lines_ = blocking_.query_units * layout_.lines();
  const Memory shared_ = k_.shared(Type::kU32x4, blocking_.length());
  const Expr lane_ = k_.thread() % layout_.lanes;
  const Expr lane_group_ = k_.thread() / layout_.lanes % layout_.lane_groups;
  const Expr subgroup_ = k_.thread() / (layout_.lanes * layout_.lane_groups);
  const Expr key_share_ = subgroup_ / blocking_.query_subgroups % blocking_.key_subgroups;
  const Expr own_keys_ = key_share_ * blocking_.key_units * size_;  // where this subgroup's keys start in a block
  std::vector<Row> rows_;                                           // by line
  std::vector<KeyRange> counted_;                                   // likewise
  std::vector<std::vector<Var>> results_;                           // by band and unit of columns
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
      job, attention, blocking.size(), blocking.subgroups() * job.target.subgroup_size, variant,
      [&](Context& context, const KeyBlocks& blocks) { AttentionBlock(context, blocking, blocks).run(); });
}

}  // namespace pumice::gpu
