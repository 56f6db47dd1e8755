// Attention for a single query, as in decoding, where the work is to read the cache.
//
// A group takes one query, or a share of a long cache for it. A team of threads takes some keys, with each member a run
// of the depth. The teams' results are merged at the end, and those of several groups by a second launch.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "gpu/kernels/attention.hpp"
#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/team.hpp"

namespace pumice::gpu {
namespace {

// With more queries, sharing the keys among them pays.
constexpr int64_t kMaxQueries = 2;

struct ThinShape {
  int run = 1;
  int team = 1;
  int threads = 1;
  int batch = 1;  ///< Keys that a team has in flight.
  int splits = 1;

  int teams() const { return threads / team; }
};

int depth_of(const Job& job, size_t operand) {
  return static_cast<int>(job.operand(operand).layout.extent(2).constant());
}

// A partial result in memory is its values, its maximum and its total. An odd pitch spreads them over the banks.
int pitch_of(const Job& job) { return (depth_of(job, 2) + 2) | 1; }

std::vector<ThinShape> rank_shapes(const Job& job) {
  ThinShape base{.run = 16 / static_cast<int>(size_of(job.dtype(job.operand(1).tensor)))};
  for (size_t operand = 0; operand < 3; ++operand) {
    while (!has_runs(job.operand(operand).layout, 2, base.run)) base.run /= 2;
  }
  base.team = power_of_two_above(std::max(depth_of(job, 1), depth_of(job, 2)) / base.run, 32);
  const int64_t keys = job.typical(job.operand(1).layout.extent(1));
  const int64_t rows = job.typical(job.step.rows);

  // In cycles: rounds of latency, what a core can load, and the second launch.
  std::vector<std::pair<double, ThinShape>> ranked;
  for (ThinShape shape = base; shape.splits <= (job.target.fast_paths.split_k ? 32 : 1); shape.splits *= 2) {
    for (shape.threads = 64; shape.threads <= std::min(1024, job.target.max_workgroup_threads); shape.threads *= 2) {
      if (4 * (shape.teams() * pitch_of(job) + shape.threads) > job.target.shared_memory_bytes) break;
      for (shape.batch = 1; shape.batch <= (job.target.is_emulated ? 2 : 4096 / std::max(512, shape.threads));
           shape.batch *= 2) {
        const int64_t rounds = ceil_div(keys, shape.splits * shape.teams() * shape.batch);
        const int64_t groups_per_core = ceil_div(rows * shape.splits, job.target.cores);
        const int64_t loads = groups_per_core * shape.threads * (rounds * shape.batch + 1);
        const int64_t cycles = 800 * rounds * ceil_div(groups_per_core * shape.threads, 1024) + loads / 2;
        ranked.emplace_back(cycles + (shape.splits > 1 ? 5000 + 20 * shape.splits : 0), shape);
      }
    }
  }
  return best_first(std::move(ranked));
}

// One group's work.
class ThinBlock {
 public:
  ThinBlock(Context& context, const op::Attention& attention, const ThinShape& shape, Expr row, Expr split)
      : context_(context), k_(context.k), attention_(attention), shape_(shape), row_(row), split_(split) {
    while (std::ssize(values_) < round_up(value_depth_, shape.team * shape.run) / shape.team)
      values_.push_back(k_.var(0.0));
  }

  void run() {
    const Lanes query = load_line(0, query_);
    const Expr keys = context_.size(job_.operand(1).layout.extent(1));
    const Expr share = (keys + shape_.splits - 1) / shape_.splits;
    const Expr end = min((split_ + 1) * share, keys);
    k_.loop(split_ * share, end, shape_.teams() * shape_.batch, [&](Expr first) { attend(query, first + team_, end); });
    merge_teams();
  }

 private:
  Expr column_of(int i) const { return (i / shape_.run * shape_.team + member_) * shape_.run + i % shape_.run; }

  // This member's part of a query, key or value, with zeros past the depth.
  Lanes load_line(size_t operand, Expr index) const {
    const auto& [tensor, layout] = job_.operand(operand);
    const int depth = depth_of(job_, operand);
    const Expr start = context_.offset(layout, batch_, index);
    Lanes lanes;
    for (int i = 0; i * shape_.team < depth; i += shape_.run) {
      const Expr exists = (i + shape_.run) * shape_.team <= depth ? Expr(true) : column_of(i) < depth;
      for (const Expr value :
           context_.load(tensor, start + context_.offset(layout.axes[2], select(exists, column_of(i), 0)), shape_.run))
        lanes.push_back(select(exists, value, 0.0));
    }
    return lanes;
  }

  void attend(const Lanes& query, Expr first_key, Expr end) const {
    struct Loaded {
      Expr exists;
      Lanes key;
      Lanes value;
      Scorer scorer;
    };
    std::vector<Loaded> batch;
    for (int i = 0; i < shape_.batch; ++i) {
      const Expr wanted = first_key + i * shape_.teams();
      const Expr key = min(wanted, end - 1);
      batch.push_back({wanted < end, load_line(1, key), load_line(2, key), {context_, attention_, batch_, query_}});
      batch.back().scorer.fetch(key, 1);
    }
    Lanes scores;
    Expr highest = maximum_;
    for (const Loaded& loaded : batch) {
      Expr product = query[0] * loaded.key[0];
      for (size_t i = 1; i < query.size(); ++i) product = fma(query[i], loaded.key[i], product);
      product = reduce_across(context_, {shape_.team}, product, std::plus());
      const Expr score = loaded.scorer.score(0, product);
      highest = max(highest, scores.emplace_back(select(loaded.exists, score, -INFINITY)));
    }
    const Expr factor = exp(maximum_ - highest);
    maximum_ = highest;
    total_ = total_ * factor;
    for (const Var& value : values_) value = value * factor;
    for (size_t key = 0; key < batch.size(); ++key) {
      const Expr weight = exp(scores[key] - highest);
      total_ += weight;
      for (size_t i = 0; i < values_.size(); ++i)
        values_[i] = select(batch[key].exists, fma(weight, batch[key].value[i], values_[i]), values_[i]);
    }
  }

  void merge_teams() const {
    const Memory parts = k_.shared(Type::kF32, shape_.teams() * pitch_);
    for (int i = 0; i < std::ssize(values_); ++i)
      k_.when(column_of(i) < value_depth_, [&] { parts.store(team_ * pitch_ + column_of(i), values_[i]); });
    k_.when(member_ == 0, [&] {
      parts.store(team_ * pitch_ + value_depth_, maximum_);
      parts.store(team_ * pitch_ + value_depth_ + 1, total_);
    });
    k_.barrier();

    // The threads regroup, with a few for each column.
    const Team mergers{
        std::clamp(k_.threads() / power_of_two_above(value_depth_, k_.threads()), 1, std::min(shape_.teams(), 32))};
    const Expr merger = k_.thread() % mergers.size;
    k_.loop(0, value_depth_, k_.threads() / mergers.size, [&](Expr first) {
      const Expr wanted = first + k_.thread() / mergers.size;
      const Expr column = min(wanted, value_depth_ - 1);
      std::vector<PartialAttention> own;
      for (int team = 0; team < shape_.teams(); team += mergers.size) {
        const Expr start = (team + merger) * pitch_;
        own.push_back({parts[start + value_depth_], parts[start + value_depth_ + 1], {parts[start + column]}});
      }
      const PartialAttention part = PartialAttention::merge(own);
      const Expr maximum = reduce_across(context_, mergers, part.maximum, max);
      const Expr factor = exp(part.maximum - maximum);
      const auto sum = [&](Expr term) { return reduce_across(context_, mergers, term * factor, std::plus()); };
      finish({maximum, sum(part.total), {sum(part.values[0])}}, column, (wanted == column) & (merger == 0));
    });
  }

  void finish(const PartialAttention& all, Expr column, Expr is_wanted) const {
    if (shape_.splits == 1) {
      Point(context_, row_, column, 1).finish(all.results(context_, attention_), is_wanted);
      return;
    }
    const Expr start = (row_ * shape_.splits + split_) * pitch_;
    k_.when(is_wanted, [&] { context_.store(plan::kScratch, start + column, all.values); });
    k_.when(is_wanted & (column == 0), [&] {
      context_.store(plan::kScratch, start + value_depth_, {all.maximum});
      context_.store(plan::kScratch, start + value_depth_ + 1, {all.total});
    });
  }

  Context& context_;
  Kernel& k_;
  const op::Attention& attention_;
  const ThinShape& shape_;
  const Expr row_;
  const Expr split_;
  const Job& job_ = context_.job;
  const int value_depth_ = depth_of(job_, 2);
  const int pitch_ = pitch_of(job_);
  const Expr batch_ = row_ / context_.size(job_.operand(0).layout.extent(1));
  const Expr query_ = row_ % context_.size(job_.operand(0).layout.extent(1));
  const Expr team_ = k_.thread() / shape_.team;
  const Expr member_ = k_.thread() % shape_.team;
  const Var maximum_ = k_.var(kNoMaximum);
  const Var total_ = k_.var(0.0);
  std::vector<Var> values_;
};

plan::Launch merge_splits(const Job& job, const op::Attention& attention, int splits) {
  return launch_pointwise(job, "merge of splits", 1, [&](Context& context, Expr row, Expr column, int) {
    std::vector<PartialAttention> parts;
    for (int split = 0; split < splits; ++split) {
      const auto at = [&](Expr index) {
        return context.load(plan::kScratch, (row * splits + split) * pitch_of(job) + index, 1)[0];
      };
      parts.push_back({at(depth_of(job, 2)), at(depth_of(job, 2) + 1), {at(column)}});
    }
    return PartialAttention::merge(parts).results(context, attention);
  });
}

}  // namespace

std::optional<plan::Kernel> generate_thin_attention(const Job& job, const op::Attention& attention) {
  const bool lies_along_depth = job.operand(1).layout.stride(2) == 1 && job.operand(2).layout.stride(2) == 1;
  if (job.typical(job.operand(0).layout.extent(1)) > kMaxQueries || !lies_along_depth) return std::nullopt;
  const std::vector<ThinShape> ranked = rank_shapes(job);
  if (ranked.empty()) return std::nullopt;
  const ThinShape shape = job.pick(ranked);

  Context context(job, shape.threads);
  context.for_each_group(job.step.rows * shape.splits, [&](Expr group) {
    ThinBlock(context, attention, shape, group / shape.splits, group % shape.splits).run();
  });
  const plan::Launch launch = context.finish(
      fmt::format("attention {}x{} thin {}x{} b{} /{}", job.typical(job.step.rows),
                  job.typical(job.operand(1).layout.extent(1)), shape.teams(), shape.team, shape.batch, shape.splits));
  if (shape.splits == 1) return plan::Kernel{{launch}};
  return plan::Kernel{{launch, merge_splits(job, attention, shape.splits)},
                      job.most(job.step.rows) * shape.splits * pitch_of(job) * sizeof(float)};
}

}  // namespace pumice::gpu
