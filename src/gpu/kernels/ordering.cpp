// Scans and sorts. Each is a few launches whose threads work alone, so they need nothing of a device but its buffers,
// and their results do not depend on how it schedules threads.
#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "gpu/kernels/elements.hpp"
#include "gpu/kernels/scalar_ops.hpp"
#include "gpu/kernels/standalone.hpp"

namespace pumice::gpu {
namespace {

using plan::Access;
using plan::Standalone;

// A launch with a thread for each of `count` items in each row.
plan::Launch for_each_item(const Job& job, std::string name, const Size& count, bool rows_are_neighbours,
                           const std::function<void(Context&, Expr row, Expr item)>& body) {
  Context context(job, std::min(64, job.target.max_workgroup_threads));
  context.for_each_thread(job.step.rows * count, [&](Expr index) {
    const Expr inner = context.size(rows_are_neighbours ? job.step.rows : count);
    body(context, rows_are_neighbours ? index % inner : index / inner,
         rows_are_neighbours ? index / inner : index % inner);
  });
  return context.finish(std::move(name));
}

Expr read(Context& context, const Access& from, Expr row, Expr column) {
  return context.load(from.tensor, context.offset(from.layout, row, column), 1)[0];
}

void write(Context& context, const Access& to, Expr row, Expr column, Expr value) {
  context.store(to.tensor, context.offset(to.layout, row, column), {value});
}

// The totals of blocks of a row are a shorter row, the next level. Going up makes the levels, and coming down scans
// each block from what the level above has for the blocks before it.
class Scanner {
 public:
  Scanner(const Job& job, const Standalone& standalone, ScalarOp op)
      : job_(job), standalone_(standalone), op_(op), dtype_(job.dtype(standalone.spare.value())) {
    levels_.push_back({standalone.operands[0], standalone.result, job.step.columns, 1});
    for (Size offset; job.most(levels_.back().length) > kBlock;) {
      const Size length = ceil_div(levels_.back().length, kBlock);
      const Access place{standalone.spare.value(), plan::Layout::strided({job.step.rows, length}, {length, 1}, offset)};
      levels_.push_back({place, place, length, levels_.back().span * kBlock});
      offset = offset + job.step.rows * length;
    }
  }

  plan::Kernel generate() const {
    plan::Kernel kernel;
    for (size_t level = 0; level + 1 < levels_.size(); ++level) kernel.launches.push_back(sweep(level, false));
    for (size_t level = levels_.size(); level-- > 0;) kernel.launches.push_back(sweep(level, true));
    return kernel;
  }

 private:
  static constexpr int64_t kBlock = Standalone::kScanBlock;

  struct Level {
    Access from;
    Access to;
    Size length;
    int64_t span = 1;  ///< The elements of the row that one of its own stands for.
  };

  // Whether a run of the groups starts within what an item stands for, so that nothing before it counts.
  Expr restarts(Context& context, const Level& level, Expr row, Expr item) const {
    if (standalone_.operands.size() < 2) return false;
    const Expr first = item * level.span;
    const Expr last = min(first + (level.span - 1), context.size(job_.step.columns) - 1);
    const Access& groups = standalone_.operands[1];
    return read(context, groups, row, select(first == 0, 0, first - 1)) != read(context, groups, row, last);
  }

  plan::Launch sweep(size_t index, bool is_downward) const {
    const Level& level = levels_[index];
    const Level* above = index + 1 < levels_.size() ? &levels_[index + 1] : nullptr;
    const auto scan_block = [&](Context& context, Expr row, Expr block) {
      Kernel& k = context.k;
      const Var total = k.var(constant(k, identity_of(op_, dtype_)));
      if (is_downward && above) k.when(block > 0, [&] { total = read(context, above->to, row, block - 1); });
      k.loop(block * kBlock, min(block * kBlock + kBlock, context.size(level.length)), 1, [&](Expr item) {
        const Expr term = read(context, level.from, row, item);
        total = select(restarts(context, level, row, item), term, combine(op_, total, term, dtype_));
        if (is_downward) write(context, level.to, row, item, total);
      });
      if (!is_downward) write(context, above->from, row, block, total);
    };
    return for_each_item(job_, is_downward ? "scan" : "scan totals", ceil_div(level.length, kBlock),
                         level.to.layout.stride(1) != 1, scan_block);
  }

  const Job& job_;
  const Standalone& standalone_;
  ScalarOp op_;
  DType dtype_;
  std::vector<Level> levels_;
};

// Whether the key at `other` comes before the one at `own`. Positions settle ties, which makes the sort stable.
Expr precedes(Context& context, const Access& keys, Expr row, Expr other, Expr own) {
  const Var is_before = context.k.var(other < own);
  const Expr words = context.size(keys.layout.extent(2));
  context.k.loop(0, words, 1, [&](Expr turn) {  // the most significant word has the last say
    const Expr word = context.offset(keys.layout.axes[2], words - 1 - turn);
    const auto key = [&](Expr at) {
      const Expr value = context.load(keys.tensor, context.offset(keys.layout, row, at) + word, 1)[0];
      return is_float(value.type()) ? ~ordered_bits_of(value) : value;
    };
    const Expr a = key(other);
    const Expr b = key(own);
    is_before = select(a == b, is_before, a < b);
  });
  return is_before;
}

// Merges each `ways` sorted runs of `run` positions. An element's place is the number that precede it, which a binary
// search finds in each run. Runs of 1 are in no tensor yet. Of each run, only the first `limit` are ever in order, or
// looked at, so the work of a selection shrinks from merge to merge.
plan::Launch merge(const Job& job, const Access& keys, const std::optional<Size>& limit, int64_t run, int64_t ways,
                   const Access& from, const Access& to) {
  const Size kept = limit ? min(*limit, run) : run;
  const Size items = limit ? ceil_div(job.step.columns, run) * kept : job.step.columns;
  const auto place_item = [&](Context& context, Expr row, Expr item) {
    Kernel& k = context.k;
    const auto position = [&](Expr at) { return run == 1 ? at : bitcast(read(context, from, row, at), Type::kU32); };
    const int64_t merged = std::min(run * ways, int64_t{1} << 31);
    const Expr first = item / merged * merged;
    const Expr end = min(first + merged, context.size(job.step.columns));
    const Expr own = position(item);
    const Var place = k.var(first);
    k.loop(first, end, run, [&](Expr start) {
      const Expr last = min(start + context.size(kept), end) - 1;
      const Var next = k.var(start);  // all before it precede
      const int turns = std::bit_width(static_cast<uint64_t>(std::max<int64_t>(job.most(kept), 1)));
      k.loop(0, turns, 1, [&](Expr turn) {
        const Expr probe = next + (k.value(int64_t{1} << (turns - 1), Type::kU32) >> turn) - 1;
        const Expr is_before = precedes(context, keys, row, position(min(probe, last)), own);
        next = select(is_before & (probe <= last), probe + 1, next);
      });
      place += next - start;
    });
    const auto store = [&] { write(context, to, row, place, bitcast(k.value(own, Type::kU32), Type::kI32)); };
    limit ? k.when(place - first < context.size(*limit), store) : store();
  };
  const auto place_kept_item = [&](Context& context, Expr row, Expr index) {
    const Expr item = limit ? index / context.size(kept) * run + index % context.size(kept) : index;
    context.k.when(item < context.size(job.step.columns), [&] { place_item(context, row, item); });
  };
  return for_each_item(job, fmt::format("merge {}x{}", ways, run), items, false, place_kept_item);
}

}  // namespace

Expr ordered_bits_of(Expr score) {
  constexpr uint32_t kSign = uint32_t{1} << 31;
  constexpr uint32_t kInfinity = 0x7f800000;
  const Expr bits = bitcast(score, Type::kU32);
  const Expr magnitude = bits & ~kSign;
  return select(magnitude > kInfinity, UINT32_MAX, select(bits > kSign, kSign - magnitude, kSign + magnitude));
}

plan::Kernel generate_scan(const Job& job, const op::Scan& scan) {
  return Scanner(job, *job.step.standalone, scan.op).generate();
}

plan::Kernel generate_sort(const Job& job, const op::Sort& sort) {
  const Standalone& step = *job.step.standalone;
  if (job.most(step.result.layout.extent(1)) <= 0) return {};
  // Wider merges compare more, and save launches.
  const auto ways = [](int64_t run) { return run == 1 ? 32 : 8; };
  std::vector<int64_t> runs{1};
  while (runs.back() * ways(runs.back()) < job.most(job.step.columns)) runs.push_back(runs.back() * ways(runs.back()));

  const auto spare_from = [&](const Size& offset) {
    return Access{step.spare.value(),
                  plan::Layout::strided({job.step.rows, job.step.columns}, {job.step.columns, 1}, offset)};
  };
  Access from = spare_from(0);
  Access to = sort.limit ? spare_from(job.step.rows * job.step.columns) : step.result;
  if (runs.size() % 2 == 0) std::swap(from, to);
  plan::Kernel kernel;
  for (const int64_t run : runs) {
    const Access& destination = run == runs.back() ? step.result : to;
    kernel.launches.push_back(merge(job, step.operands[0], sort.limit, run, ways(run), from, destination));
    std::swap(from, to);
  }
  return kernel;
}

}  // namespace pumice::gpu
