// Maps and row steps: a body, swept over its space block by block.
#include "cpu/body/sweep.hpp"

#include <numeric>

#include "cpu/body/program.hpp"

namespace pumice::cpu {
namespace {

// Up to this many elements, a block that spills into the second-level cache is cheaper than computing them twice.
constexpr int64_t kLargestBlock = 8192;
// The width of a block that needs many lines: a few cache lines, and a few vectors.
constexpr int64_t kNarrowWidth = 64;
// Cutting at the end of every run saves copies, but is not worth blocks with fewer elements than this.
constexpr int64_t kSmallestBlock = 128;

/// An axis as equal runs, each of which is cut into parts.
struct AxisCuts {
  Cuts of_run;
  int64_t runs = 1;

  int64_t count() const { return runs * of_run.count(); }
  Range operator[](int64_t part) const {
    if (runs == 1) return of_run[part];
    const Range range = of_run[part % of_run.count()];
    return {part / of_run.count() * of_run.extent + range.begin, range.count};
  }
};

/// Parts of at most `limit`, which stay within the runs of all views unless those are shorter than `shortest`.
AxisCuts cut_axis(Space& space, int axis, int64_t limit, int64_t shortest, int64_t unit) {
  const int64_t extent = axis == 0 ? space.lines : space.width;
  int64_t run = extent;
  for (const View* view : space.views())
    run = std::gcd(run, view->axes[axis].is_strided() ? extent : view->axes[axis].run());
  if (run == extent || run < shortest) return {Cuts::even(extent, limit, unit)};
  return {Cuts::even(run, limit, unit), extent / run};
}

bool rows_fit_block(const plan::Step& step, const Space& space) {
  if (!step.has_reductions()) return true;
  if (space.direction == Direction::kAlongLines) return space.width <= kLargestBlock;
  return space.lines * std::min(space.width, kNarrowWidth) <= kLargestBlock;
}

class Sweep final : public Routine {
 public:
  Sweep(const plan::Step& step, Space& space, Specializer& specializer)
      : is_along_(space.direction == Direction::kAlongLines),
        program_(step, space, {.rows_fit_block = rows_fit_block(step, space)}, specializer) {
    const bool keeps_rows_whole = step.has_reductions() && rows_fit_block(step, space);
    const int64_t elements = program_.block_elements(), lanes = specializer.simd().lanes;
    const bool has_transposes = space.has_transposes();
    const bool needs_lines = has_transposes || (step.has_reductions() && !is_along_);
    const int64_t widest =
        needs_lines ? std::max(kNarrowWidth, elements / std::max<int64_t>(space.lines, 1)) : elements;
    columns_ = keeps_rows_whole && is_along_ ? whole(space.width) : cut_axis(space, 1, widest, kNarrowWidth / 2, lanes);
    const int64_t width = columns_.of_run.size;
    lines_ = keeps_rows_whole && !is_along_
                 ? whole(space.lines)
                 : cut_axis(space, 0, elements / width, kSmallestBlock / width, has_transposes ? lanes : 1);

    // A row's blocks go to one thread where they build on each other, or all store the same value.
    const bool rows_are_items = step.has_reductions() || std::ranges::any_of(step.stores, &plan::Store::once_per_row);
    blocks_per_item_ = !rows_are_items ? 1 : is_along_ ? columns_.count() : lines_.count();
    WorkspaceLayout workspace;
    program_.reserve(lines_.of_run.size, width, workspace);
    work_ = work_of(lines_.count() * columns_.count() / blocks_per_item_,
                    program_.cycles(lines_.of_run.size * width) * blocks_per_item_, workspace);
  }

  void run(Bindings bindings, ThreadPool& threads) const override {
    threads.parallel_for(work_, [&](const ThreadPool::Item& item) {
      for (const Phase& phase : program_.phases()) {
        const int64_t blocks = phase.is_pass || program_.phases().size() == 1 ? blocks_per_item_ : 1;
        for (int64_t index = 0; index < blocks; ++index) {
          program_.run(phase, block(item.index * blocks_per_item_ + index), bindings, item.workspace);
        }
      }
    });
  }

 private:
  static AxisCuts whole(int64_t extent) { return {Cuts::even(extent, extent)}; }

  /// Blocks are numbered along the step's rows.
  Block block(int64_t index) const {
    if (is_along_) return {lines_[index / columns_.count()], columns_[index % columns_.count()]};
    return {lines_[index % lines_.count()], columns_[index / lines_.count()]};
  }

  bool is_along_;
  Program program_;
  AxisCuts lines_;
  AxisCuts columns_;
  int64_t blocks_per_item_ = 1;
  ThreadPool::Work work_;
};

}  // namespace

std::unique_ptr<Routine> make_sweep(const plan::Step& step, Specializer& specializer) {
  Space space(step, specializer);
  space.arrange(step);
  return std::make_unique<Sweep>(step, space, specializer);
}

}  // namespace pumice::cpu
