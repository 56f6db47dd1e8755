// The blocks of keys that a block of queries visits, in the flash attention kernels.
#include "gpu/kernels/key_blocks.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace pumice::gpu {
namespace {

// With more workgroups for each core than this, the long ones at the end hardly matter.
constexpr int64_t kManyRounds = 128;
// For fetching the queries, and for storing the results.
constexpr double kStartCycles = 1500;

Size queries_of(const Job& job) { return job.operand(0).layout.extent(1); }
Size keys_of(const Job& job) { return job.operand(1).layout.extent(1); }

// All ones in the place of each element of a word that is a NaN or an infinity. Only an exponent of all ones carries
// into the sign.
Expr find_non_finite(Expr word, DType dtype) {
  if (dtype == DType::kF32) return (((word & 0x7f800000) + 0x00800000) >> 31) * 0xffffffffU;
  const Expr carried = dtype == DType::kF16 ? (word & 0x7c007c00) + 0x04000400 : (word & 0x7f807f80) + 0x00800080;
  return ((carried >> 15) & 0x00010001) * 0xffff;
}

}  // namespace

KeyBlocks::KeyBlocks(Context& context, const op::Attention& attention, BlockSize size, Expr batch, Expr first_query)
    : context_(context),
      attention_(attention),
      size_(size),
      batch_(batch),
      first_query_(first_query),
      end_(context.size(keys_of(context.job))),
      common_end_(end_) {
  if (!skips_keys(context.job, attention)) return;
  // Neither end of a query's range lies before that of an earlier query.
  const KeyRange top = KeyRange::of(context, attention, batch, first_query);
  const KeyRange bottom = KeyRange::of(context, attention, batch, query(size.queries - 1));
  first_ = top.first / size.keys * size.keys;
  end_ = min(end_, bottom.end());
  common_first_ = bottom.first;
  common_end_ = top.end();
  const Memory flag = has_withheld_.emplace(context.k.shared(Type::kU32, 1));
  context.k.when(context.k.thread() == 0, [&] { flag.store(0, 0); });
}

Expr KeyBlocks::query(Expr row) const { return min(first_query_ + row, context_.size(queries_of(context_.job)) - 1); }

Expr KeyBlocks::rows() const { return min(context_.size(queries_of(context_.job)) - first_query_, size_.queries); }

Expr KeyBlocks::is_edge(Expr first_key) const {
  const Expr overhangs = common_end_ < first_key + size_.keys;
  if (has_withheld_) return overhangs | (first_key < common_first_);
  return keys_of(context_.job).is_multiple_of(size_.keys) ? Expr(false) : overhangs;
}

std::optional<Expr> KeyBlocks::to_fetch_after(Expr first_key) const {
  const Expr next = first_key + size_.keys;
  const Expr exists = next < end_;
  return exists.known() == 0 ? std::nullopt : std::optional(select(exists, next, first_key));
}

Scorer KeyBlocks::scorer(Expr row) const { return {context_, attention_, batch_, query(row)}; }

KeyRange KeyBlocks::counted(Expr row) const { return KeyRange::counted(context_, attention_, batch_, query(row)); }

void KeyBlocks::withhold_values(const TileLoader& loader, const SharedTile& tile, Expr first_key) const {
  if (!has_withheld_) return;
  Kernel& k = context_.k;
  k.when(is_edge(first_key), [&] {
    loader.for_each_own_chunk(tile, [&](Expr index) {
      const Expr chunk = tile.memory[index];
      Exprs words;
      Expr found = 0;
      for (int i = 0; i < 4; ++i) {
        const Expr mask = find_non_finite(extract(chunk, i), tile.shape.format.dtype);
        words.push_back(extract(chunk, i) & ~mask);
        found = found | mask;
      }
      k.when(found != 0, [&] {
        tile.memory.store(index, k.add(Op::kCompose, Type::kU32x4, words));
        has_withheld_->store(0, 1);
      });
    });
  });
}

// A query's keys in edge blocks lie near the two ends of its range. It does no harm to add an infinity twice.
void KeyBlocks::restore_values(Exprs& sums, Expr row, Expr column) const {
  if (!has_withheld_) return;
  Kernel& k = context_.k;
  std::vector<Var> totals;
  for (const Expr sum : sums) totals.push_back(k.var(sum));
  k.when((*has_withheld_)[0] != 0, [&] {
    const auto& [tensor, layout] = context_.job.operand(2);
    const KeyRange range = counted(row);
    const int reach = size_.queries + size_.keys;
    const auto add_key = [&](Expr step) {
      const Expr key = range.first + select(step < reach, step, range.count - 1 - (step - reach));
      const Expr start = context_.offset(layout, batch_, key);
      for (Expr place = column; const Var& total : totals) {
        const Expr inside = min(place, context_.size(layout.extent(2)) - 1);
        const Expr value = context_.load(tensor, start + context_.offset(layout.axes[2], inside), 1)[0];
        total = select(find_non_finite(bitcast(value, Type::kU32), DType::kF32) != 0, total + value, total);
        place = place + 1;
      }
    };
    k.loop(0, min(range.count, 2 * reach), 1, add_key, Unrolling::kNone);
  });
  sums = Exprs(totals.begin(), totals.end());
}

void KeyBlocks::finish(PartialAttention all, Expr row, Expr column) const {
  restore_values(all.values, row, column);
  const Expr step_row = batch_ * context_.size(queries_of(context_.job)) + query(row);
  Outlet(context_, step_row, row < rows(), 0, column, static_cast<int>(all.values.size()), context_.job.step.columns)
      .finish(all.results(context_, attention_, step_row));
}

AttentionFeed::AttentionFeed(Context& context, const AttentionSources& sources, const Tiles& tiles,
                             const KeyBlocks& blocks, bool takes_turns)
    : context_(context),
      keys_(sources.keys),
      tiles_(tiles),
      blocks_(blocks),
      takes_turns_(takes_turns),
      query_loader_(context, sources.queries, tiles.queries.shape, blocks.first_query()),
      first_keys_(context, sources.keys, tiles.keys.shape, blocks.first()),
      value_loader_(context, sources.values, tiles.values.shape, 0) {
  query_loader_.fetch(query_registers_, 0);
  context.k.when(blocks.first() < blocks.end(), [&] {
    first_keys_.fetch(key_registers_, 0);
    if (!takes_turns_) value_loader_.fetch(value_registers_, blocks.first());
  });
  query_loader_.stash(query_registers_, tiles.queries);
}

void AttentionFeed::fetch_keys(Expr first_key) const {
  TileLoader(context_, keys_, tiles_.keys.shape, first_key).fetch(key_registers_, 0);
}

void AttentionFeed::advance_keys(Expr first_key) const {
  const Expr next = first_key + tiles_.keys.shape.outer;
  first_keys_.stash(key_registers_, tiles_.keys);
  if (takes_turns_) {
    value_loader_.fetch(value_registers_, first_key);
  } else {
    context_.k.when(next < blocks_.end(), [&] { fetch_keys(next); });
  }
}

void AttentionFeed::advance_values(Expr first_key, bool may_be_edge) const {
  const Expr next = first_key + tiles_.keys.shape.outer;
  value_loader_.stash(value_registers_, tiles_.values);
  if (takes_turns_) {
    if (const std::optional<Expr> key = blocks_.to_fetch_after(first_key)) fetch_keys(*key);
  } else {
    context_.k.when(next < blocks_.end(), [&] { value_loader_.fetch(value_registers_, next); });
  }
  if (may_be_edge) blocks_.withhold_values(value_loader_, tiles_.values, first_key);
}

// The queries that see the most keys go first, so that no long workgroup is left to run alone at the end. Where
// workgroups are many that holds only within a head, whose keys then stay in the cache.
plan::Kernel launch_query_blocks(const Job& job, const op::Attention& attention, BlockSize size, int threads,
                                 std::string_view variant,
                                 const std::function<void(Context&, const KeyBlocks&)>& body) {
  const plan::Layout& q = job.operand(0).layout;
  const Size blocks = ceil_div(q.extent(1), size.queries);
  const bool is_uneven = skips_keys(job, attention) && attention.has_window();
  const bool mixes_heads =
      is_uneven && job.typical(q.extent(0)) * job.typical(blocks) <= kManyRounds * job.target.cores;
  Context context(job, threads);
  context.for_each_workgroup(q.extent(0) * blocks, [&](Expr workgroup) {
    const Expr inner = context.size(mixes_heads ? q.extent(0) : blocks);
    const Expr batch = mixes_heads ? workgroup % inner : workgroup / inner;
    const Expr turn = mixes_heads ? workgroup / inner : workgroup % inner;
    const bool starts_last = is_uneven && attention.keys_after != op::Attention::kUnbounded;
    const Expr block = starts_last ? context.size(blocks) - 1 - turn : turn;
    body(context, KeyBlocks(context, attention, size, batch, block * size.queries));
  });
  return {{context.finish(fmt::format("flash attention {}x{}x{}x{} {}", job.typical(q.extent(0)),
                                      job.typical(q.extent(1)), job.typical(keys_of(job)), q.extent(2), variant))}};
}

AttentionCostModel::AttentionCostModel(const Job& job, const op::Attention& attention)
    : cores_(job.target.cores),
      batches_(job.typical(job.operand(0).layout.extent(0))),
      queries_(job.typical(queries_of(job))),
      keys_(job.typical(keys_of(job))) {
  if (skips_keys(job, attention) && attention.has_window()) window_ = attention.keys_before + attention.keys_after;
}

AttentionCostModel::Cycles AttentionCostModel::estimate(BlockSize size, const BlockCost& cost) const {
  const int64_t most_keys = window_ ? std::min(keys_, *window_ + size.queries + size.keys) : keys_;
  const auto most_blocks = static_cast<double>(ceil_div(most_keys, size.keys));
  // The last query is taken to stand at the last key, so that the bound cuts off a triangle.
  const int64_t side =
      window_ ? std::max<int64_t>(0, std::min(queries_, keys_) - std::max(size.queries, size.keys)) : 0;
  const int64_t mean_keys = round_up(keys_, size.keys) - side / 2;
  const double mean_blocks = std::min(most_blocks, static_cast<double>(mean_keys) / size.keys);

  const int64_t workgroups_per_core = ceil_div(batches_ * ceil_div(queries_, size.queries), cores_);
  const auto rounds = static_cast<double>(ceil_div(workgroups_per_core, std::max(1, cost.resident)));
  const auto blocks_of = [&](double turns) { return std::max(most_blocks, turns * mean_blocks); };
  return {blocks_of(static_cast<double>(workgroups_per_core)) * cost.work,
          blocks_of(rounds) * cost.latency + rounds * (kStartCycles + cost.epilogue)};
}

}  // namespace pumice::gpu
