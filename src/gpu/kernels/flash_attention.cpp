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
// time, so that any head size fits, and one slice is fetched while another is multiplied. One thread owns each
// row's maximum and total, and meets the others in shared memory. With no subgroup operation in the kernel, a driver is
// free to choose the subgroup size that suits the registers.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "gpu/kernels/flash_blocking.hpp"

namespace pumice::gpu {
namespace {

constexpr int kUnit = FlashBlocking::kUnit;

// One workgroup's work.
class AttentionBlock {
 public:
  AttentionBlock(Context& context, const FlashBlocking& blocking, const KeyBlocks& blocks)
      : context_(context), k_(context.k), blocking_(blocking), blocks_(blocks) {}

  void run() {
    if (is_roomy_) k_.when(blocks_.first() < blocks_.end(), [&] { fetch_slice(blocks_.first(), 0); });
    k_.loop(blocks_.first(), blocks_.end(), blocking_.keys(), [&](Expr first_key) {
      if (!is_roomy_) fetch_slice(first_key, 0);
      TileAccumulator products(context_, engine_, blocking_.scores);
      if (!blocking_.starts_early) multiply_keys(products, first_key);
      value_loader_.fetch(value_registers_, first_key);
      std::vector<Row> rows = fetch_rows(products, first_key);
      if (blocking_.starts_early) multiply_keys(products, first_key);
      score(rows, products, first_key);
      weigh(rows, products);
      add_values(first_key);
      as_owner([&](Expr row) { combine_parts(total_, row, relaxed_add); });
    });
    finish();
  }

 private:
  // A thread's scores in one row.
  struct Row {
    Expr index;
    Scorer scorer;
    std::vector<Var> scores = {};
  };

  SharedTile tile(int outer, int tile_k, const MatrixSource& source, int base) const {
    return {{outer, tile_k, source.along_k, engine_.format}, shared_, base};
  }
  TileLoader key_loader(Expr first_key) const { return {context_, sources_.keys, keys_.shape, first_key}; }

  void fetch_slice(Expr first_key, Expr first_k) const {
    query_loader_.fetch(query_registers_, first_k);
    key_loader(first_key).fetch(key_registers_, first_k);
  }

  void multiply_keys(TileAccumulator& products, Expr first_key) const {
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
  }

  // The first threads each own a row.
  void as_owner(const std::function<void(Expr)>& body) const {
    k_.when(blocking_.queries() == k_.threads() ? Expr(true) : k_.thread() < blocking_.queries(),
            [&] { body(k_.thread()); });
  }

  // Unrolled, this takes a register for each part's address on a GPU whose loads have no constant offset.
  void combine_parts(const Var& all, Expr row, const std::function<Expr(Expr, Expr)>& combine) const {
    const int lanes = blocking_.scores.subtiles_across;
    const int step = is_roomy_ ? lanes : kUnit;
    const auto combine_some = [&](Expr first) {
      const Expr start = row + first * blocking_.row_pitch();
      for (int lane = 0; lane < step; ++lane) all = combine(all, parts_[start + lane * blocking_.row_pitch()]);
    };
    k_.loop(0, lanes, step, combine_some, Unrolling::kNone);
  }

  std::vector<Row> fetch_rows(const TileAccumulator& products, Expr first_key) const {
    std::vector<Row> rows;
    for (int own = 0; own < blocking_.scores.units_down * kUnit; ++own) {
      const Expr index = products.unit_row(own / kUnit) + own % kUnit;
      Scorer& scorer = rows.emplace_back(Row{index, blocks_.scorer(index)}).scorer;
      for (int unit = 0; unit < blocking_.scores.units_across; ++unit)
        scorer.fetch(first_key + products.unit_column(unit), kUnit);
    }
    return rows;
  }

  void score(std::span<Row> rows, const TileAccumulator& products, Expr first_key) const {
    for (int own = 0; Row& row : rows) {
      for (int unit = 0; unit < blocking_.scores.units_across; ++unit) {
        for (const Expr product : products.own_row(own / kUnit, unit, own % kUnit))
          row.scores.push_back(k_.var(row.scorer.score(row.scores.size(), product)));
      }
      ++own;
    }
    const auto key_of = [&](int i) { return first_key + products.unit_column(i / kUnit) + i % kUnit; };
    k_.when(blocks_.is_edge(first_key), [&] {
      for (const Row& row : rows) {
        const KeyRange counted = blocks_.counted(row.index);
        for (int i = 0; const Var& score : row.scores) score = select(counted.contains(key_of(i++)), score, -INFINITY);
      }
    });
  }

  // Brings the sums to the new maxima, and stores the weights, and each thread's part of their totals.
  void weigh(std::span<const Row> rows, const TileAccumulator& products) const {
    const Expr own_parts = products.unit_column(0) / kUnit * blocking_.row_pitch();
    for (const Row& row : rows) {
      Expr highest = row.scores[0];  // a NaN that this drops still reaches the total
      for (const Var& score : std::span(row.scores).subspan(1)) highest = max(highest, score);
      parts_.store(own_parts + row.index, highest);
    }
    k_.barrier();
    as_owner([&](Expr row) {
      const Expr earlier = maximum_;
      combine_parts(maximum_, row, max);
      const Expr factor = exp(earlier - maximum_);
      total_ = relaxed_mul(total_, factor);
      maxima_.store(row, maximum_);
      factors_.store(row, factor);
    });
    k_.barrier();

    for (const Row& row : rows) {
      const Expr highest = maxima_[row.index];
      for (const Var& score : row.scores) score = exp(score - highest);
      Expr total = row.scores[0];
      for (const Var& weight : std::span(row.scores).subspan(1)) total = relaxed_add(total, weight);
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
    if (const std::optional<Expr> next_key = is_roomy_ ? blocks_.to_fetch_after(first_key) : std::nullopt)
      fetch_slice(*next_key, 0);
    const TileShape weights = blocking_.weights(blocking_.key_slice);
    const Expr keys = blocking_.key_slices() == 1 ? blocking_.keys() : min(blocks_.end() - first_key, blocking_.keys());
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
  const FlashBlocking& blocking_;
  const KeyBlocks& blocks_;
  const Engine& engine_ = blocking_.engine;
  // Then a block's first slice is fetched during the block before it.
  const bool is_roomy_ = context_.job.target.architecture.has_spare_registers();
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
  const FlashBlocking blocking = job.pick(rank_flash_blockings(job, attention));
  const std::string variant = fmt::format("{} {}x{} by {}x{} slices {},{}", blocking.engine.name(), blocking.queries(),
                                          blocking.keys(), blocking.scores.subtiles_down,
                                          blocking.scores.subtiles_across, blocking.head_slice, blocking.key_slice);
  return launch_query_blocks(
      job, attention, blocking.size(), blocking.threads(), variant,
      [&](Context& context, const KeyBlocks& blocks) { AttentionBlock(context, blocking, blocks).run(); });
}

}  // namespace pumice::gpu
