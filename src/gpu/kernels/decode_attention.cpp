// Attention for one or two queries, as in decoding, where the time goes to reading the cache. A long cache is split
// among workgroups (Flash-Decoding), and a second launch merges their results.
//
//                        head size
//               +--------+--------+-----+
//    key 0      | lane 0 | lane 1 | ... |  lane group 0  |
//    key 1      | lane 0 | lane 1 | ... |  lane group 1  |  workgroup of split 0
//    ...        |                       |  and so on     |
//               +-----------------------+
//    ...        |                       |                    workgroup of split 1
//
// Each lane group keeps an online softmax over its own keys. The workgroup merges those at the end.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "gpu/kernels/attention.hpp"
#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/lane_group.hpp"

namespace pumice::gpu {
namespace {

// With more queries, sharing the keys among them pays.
constexpr int64_t kMaxQueries = 2;
constexpr int kMostInFlight = 8;
// Of a thread: those for indices and the softmax, and all that it has in the largest workgroups.
constexpr int kOtherRegisters = 24;
constexpr int kUsualRegisters = 64;

struct DecodeShape {
  int run = 1;
  int lanes = 1;
  int threads = 1;
  int in_flight = 1;  ///< Keys that a lane group loads at once.
  int splits = 1;

  int lane_groups() const { return threads / lanes; }
};

int head_size_of(const Job& job, size_t operand) {
  return static_cast<int>(job.operand(operand).layout.extent(2).constant());
}

// A partial result in memory is its values, its maximum and its total. An odd pitch spreads them over the banks.
int pitch_of(const Job& job) { return (head_size_of(job, 2) + 2) | 1; }

std::vector<DecodeShape> rank_shapes(const Job& job) {
  const int element_bytes = static_cast<int>(size_of(job.dtype(job.operand(1).tensor)));
  DecodeShape base{.run = 16 / element_bytes};
  for (size_t operand = 0; operand < 3; ++operand) {
    while (!has_runs(job.operand(operand).layout, 2, base.run)) base.run /= 2;
  }
  const Target& target = job.target;
  const GpuArchitecture& architecture = target.architecture;
  const int head_size = std::max(head_size_of(job, 1), head_size_of(job, 2));
  base.lanes = power_of_two_above(head_size / base.run, architecture.subgroup_size);
  const int64_t keys = job.typical(job.operand(1).layout.extent(1));
  const int64_t rows = job.typical(job.step.rows);

  // Keys and values in flight may take half of a lane's registers. Where those are scarce, it is half of what its parts
  // of the query and of the results leave.
  const int elements = round_up(ceil_div(head_size, base.lanes), base.run);
  const int words = 2 * std::max(4, elements * element_bytes / 4);
  const auto fits = [&](const DecodeShape& shape) {
    const int registers = most_registers(target, shape.threads);
    const int spare =
        architecture.has_spare_registers() ? registers / 2 : (registers - kOtherRegisters - 2 * elements) / 2;
    return shape.in_flight == 1 ||
           (shape.in_flight <= (target.is_emulated ? 2 : kMostInFlight) && shape.in_flight * words <= spare);
  };
  const int resident_threads =
      std::min(architecture.threads_per_core, architecture.registers_per_core / kUsualRegisters);
  const int most_threads = std::min(target.max_workgroup_threads, resident_threads);

  // In cycles: rounds of latency, what a core can load, and the second launch.
  std::vector<std::pair<double, DecodeShape>> ranked;
  for (DecodeShape shape = base; shape.splits <= (target.fast_paths.split_k ? 32 : 1); shape.splits *= 2) {
    for (shape.threads = 64; shape.threads <= most_threads; shape.threads *= 2) {
      if (4 * (shape.lane_groups() * pitch_of(job) + shape.threads) > target.shared_memory_bytes) break;
      for (shape.in_flight = 1; fits(shape); shape.in_flight *= 2) {
        const int64_t rounds = ceil_div(keys, shape.splits * shape.lane_groups() * shape.in_flight);
        const int64_t workgroups_per_core = ceil_div(rows * shape.splits, job.target.cores);
        const int64_t loads = workgroups_per_core * shape.threads * (rounds * shape.in_flight + 1);
        const int64_t cycles =
            800 * rounds * ceil_div(workgroups_per_core * shape.threads, resident_threads) + loads / 2;
        ranked.emplace_back(cycles + (shape.splits > 1 ? 5000 + 20 * shape.splits : 0), shape);
      }
    }
  }
  return best_first(std::move(ranked));
}

// One workgroup's work.
class DecodeBlock {
 public:
  DecodeBlock(Context& context, const op::Attention& attention, const DecodeShape& shape, Expr row, Expr split)
      : context_(context), k_(context.k), attention_(attention), shape_(shape), row_(row), split_(split) {
    while (std::ssize(values_) < round_up(value_size_, shape.lanes * shape.run) / shape.lanes)
      values_.push_back(k_.var(0.0));
  }

  void run() {
    const Exprs query = load_line(0, query_);
    const KeyRange keys = KeyRange::counted(context_, attention_, batch_, query_);
    const Expr share = (keys.count + shape_.splits - 1) / shape_.splits;
    const Expr end = keys.first + min((split_ + 1) * share, keys.count);
    k_.loop(keys.first + split_ * share, end, shape_.lane_groups() * shape_.in_flight,
            [&](Expr first) { attend(query, first + lane_group_, end); });
    merge_lane_groups();
  }

 private:
  Expr column_of(int i) const { return (i / shape_.run * shape_.lanes + lane_) * shape_.run + i % shape_.run; }

  // This lane's part of a query, key or value, with zeros past the head size.
  Exprs load_line(size_t operand, Expr index) const {
    const auto& [tensor, layout] = job_.operand(operand);
    const int head_size = head_size_of(job_, operand);
    const Expr start =
        context_.offset(layout, batch_, index) + context_.offset(job_.step.anchor->lookup_of(operand), batch_, index);
    Exprs components;
    for (int i = 0; i * shape_.lanes < head_size; i += shape_.run) {
      const Expr exists = (i + shape_.run) * shape_.lanes <= head_size ? Expr(true) : column_of(i) < head_size;
      for (const Expr value :
           context_.load(tensor, start + context_.offset(layout.axes[2], select(exists, column_of(i), 0)), shape_.run))
        components.push_back(select(exists, value, 0.0));
    }
    return components;
  }

  void attend(const Exprs& query, Expr first_key, Expr end) const {
    struct Loaded {
      Expr exists;
      Exprs key;
      Exprs value;
      Scorer scorer;
    };
    std::vector<Loaded> loads;
    for (int i = 0; i < shape_.in_flight; ++i) {
      const Expr wanted = first_key + i * shape_.lane_groups();
      const Expr key = min(wanted, end - 1);
      loads.push_back({wanted < end, load_line(1, key), load_line(2, key), {context_, attention_, batch_, query_}});
      loads.back().scorer.fetch(key, 1);
    }
    Exprs scores;
    Expr highest = maximum_;
    for (const Loaded& loaded : loads) {
      Expr product = relaxed_mul(query[0], loaded.key[0]);
      for (size_t i = 1; i < query.size(); ++i) product = fma(query[i], loaded.key[i], product);
      product = reduce_across(context_, {shape_.lanes}, product, std::plus());
      const Expr score = loaded.scorer.score(0, product);
      highest = max(highest, scores.emplace_back(select(loaded.exists, score, -INFINITY)));
    }
    const Expr factor = exp(maximum_ - highest);
    maximum_ = highest;
    total_ = relaxed_mul(total_, factor);
    for (const Var& value : values_) value = relaxed_mul(value, factor);
    for (size_t key = 0; key < loads.size(); ++key) {
      const Expr weight = exp(scores[key] - highest);
      total_ = relaxed_add(total_, weight);
      for (size_t i = 0; i < values_.size(); ++i)
        values_[i] = select(loads[key].exists, fma(weight, loads[key].value[i], values_[i]), values_[i]);
    }
  }

  void merge_lane_groups() const {
    const Memory parts = k_.shared(Type::kF32, shape_.lane_groups() * pitch_);
    for (int i = 0; i < std::ssize(values_); ++i)
      k_.when(column_of(i) < value_size_, [&] { parts.store(lane_group_ * pitch_ + column_of(i), values_[i]); });
    k_.when(lane_ == 0, [&] {
      parts.store(lane_group_ * pitch_ + value_size_, maximum_);
      parts.store(lane_group_ * pitch_ + value_size_ + 1, total_);
    });
    k_.barrier();

    // The threads regroup, with a few for each column.
    const LaneGroup mergers{std::clamp(k_.threads() / power_of_two_above(value_size_, k_.threads()), 1,
                                       std::min(shape_.lane_groups(), 32))};
    const Expr merger = k_.thread() % mergers.size;
    k_.loop(0, value_size_, k_.threads() / mergers.size, [&](Expr first) {
      const Expr wanted = first + k_.thread() / mergers.size;
      const Expr column = min(wanted, value_size_ - 1);
      std::vector<PartialAttention> own;
      for (int lane_group = 0; lane_group < shape_.lane_groups(); lane_group += mergers.size) {
        const Expr start = (lane_group + merger) * pitch_;
        own.push_back({parts[start + value_size_], parts[start + value_size_ + 1], {parts[start + column]}});
      }
      const PartialAttention part = PartialAttention::merge(own);
      const Expr maximum = reduce_across(context_, mergers, part.maximum, max);
      const Expr factor = exp(part.maximum - maximum);
      const auto sum = [&](Expr term) {
        return reduce_across(context_, mergers, relaxed_mul(term, factor), std::plus());
      };
      finish({maximum, sum(part.total), {sum(part.values[0])}}, column, (wanted == column) & (merger == 0));
    });
  }

  void finish(const PartialAttention& all, Expr column, Expr is_wanted) const {
    if (shape_.splits == 1) {
      Point(context_, row_, column, 1).finish(all.results(context_, attention_, row_), is_wanted);
      return;
    }
    const Expr start = (row_ * shape_.splits + split_) * pitch_;
    k_.when(is_wanted, [&] { context_.store(plan::kScratch, start + column, all.values); });
    k_.when(is_wanted & (column == 0), [&] {
      context_.store(plan::kScratch, start + value_size_, {all.maximum});
      context_.store(plan::kScratch, start + value_size_ + 1, {all.total});
    });
  }

  Context& context_;
  Kernel& k_;
  const op::Attention& attention_;
  const DecodeShape& shape_;
  const Expr row_;
  const Expr split_;
  const Job& job_ = context_.job;
  const int value_size_ = head_size_of(job_, 2);
  const int pitch_ = pitch_of(job_);
  const Expr batch_ = row_ / context_.size(job_.operand(0).layout.extent(1));
  const Expr query_ = row_ % context_.size(job_.operand(0).layout.extent(1));
  const Expr lane_group_ = k_.thread() / shape_.lanes;
  const Expr lane_ = k_.thread() % shape_.lanes;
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
      parts.push_back({at(head_size_of(job, 2)), at(head_size_of(job, 2) + 1), {at(column)}});
    }
    return PartialAttention::merge(parts).results(context, attention, row);
  });
}

}  // namespace

std::optional<plan::Kernel> generate_decode_attention(const Job& job, const op::Attention& attention) {
  if (attention.gives_statistics) return std::nullopt;
  const bool has_contiguous_rows = job.operand(1).layout.stride(2) == 1 && job.operand(2).layout.stride(2) == 1;
  if (job.typical(job.operand(0).layout.extent(1)) > kMaxQueries || !has_contiguous_rows) return std::nullopt;
  const std::vector<DecodeShape> ranked = rank_shapes(job);
  if (ranked.empty()) return std::nullopt;
  const DecodeShape shape = job.pick(ranked);

  Context context(job, shape.threads);
  context.for_each_workgroup(job.step.rows * shape.splits, [&](Expr workgroup) {
    DecodeBlock(context, attention, shape, workgroup / shape.splits, workgroup % shape.splits).run();
  });
  const plan::Launch launch = context.finish(fmt::format(
      "decode attention {}x{} {}x{} b{} /{}", job.typical(job.step.rows), job.typical(job.operand(1).layout.extent(1)),
      shape.lane_groups(), shape.lanes, shape.in_flight, shape.splits));
  if (shape.splits == 1) return plan::Kernel{{launch}};
  return plan::Kernel{{launch, merge_splits(job, attention, shape.splits)},
                      job.most(job.step.rows) * shape.splits * pitch_of(job) * sizeof(float)};
}

}  // namespace pumice::gpu
