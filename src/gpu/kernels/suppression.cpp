// Non-maximum suppression, with a workgroup for each class of each image.
//
// Each thread lists those of its share of the boxes whose scores pass. In each turn the workgroup then agrees on the
// best box that is left, and each thread drops from its list what that box overlaps. A list is every `threads`-th entry
// of the row's spare memory, and no other thread touches it.
#include "gpu/kernels/elements.hpp"
#include "gpu/kernels/lane_group.hpp"
#include "gpu/kernels/scalar_ops.hpp"
#include "gpu/kernels/standalone.hpp"

namespace pumice::gpu {
namespace {

constexpr uint32_t kNoBox = UINT32_MAX;

Expr overlap_of(const Exprs& a, const Exprs& b) {
  const auto area = [](const Exprs& box) { return (box[2] - box[0]) * (box[3] - box[1]); };
  const auto side = [&](int axis) { return max(min(a[axis + 2], b[axis + 2]) - max(a[axis], b[axis]), 0.0); };
  const Expr shared = side(0) * side(1);
  return select(shared > 0.0, combine(ScalarOp::kDiv, shared, area(a) + area(b) - shared, DType::kF32), 0.0);
}

}  // namespace

plan::Kernel generate_suppression(const Job& job) {
  const plan::Standalone& step = *job.step.standalone;
  const plan::Access& scores = step.operands[1];
  const int threads = power_of_two_above(job.typical(scores.layout.extent(2)), std::min(256, job.largest_workgroup()));
  Context context(job, threads);
  Kernel& k = context.k;
  const auto scalar = [&](size_t operand) {
    return context.load(step.operands[operand].tensor, k.value(0, Type::kU32), 1)[0];
  };
  const auto across = [&](Expr value, const auto& combine) {
    return reduce_across(context, {threads}, value, combine);
  };

  context.for_each_workgroup(job.step.rows, [&](Expr row) {
    const Expr count = context.size(scores.layout.extent(2));
    const Expr limit = context.size(job.step.columns);
    const Expr first_box = row / context.size(scores.layout.extent(1)) * count;
    const auto box_at = [&](Expr position) {
      return context.load(step.operands[0].tensor, (first_box + position) * 4, 4);
    };
    const auto score_at = [&](Expr position) { return context.load(scores.tensor, row * count + position, 1)[0]; };
    const auto store = [&](plan::TensorId tensor, Expr at, Expr position) {
      context.store(tensor, at, {bitcast(k.value(position, Type::kU32), Type::kI32)});
    };

    const Var end = k.var(k.thread());  // of the thread's list
    const Var best_key = k.var(0);
    const Var best = k.var(kNoBox);
    const auto list = [&](Expr position) {
      store(step.spare.value(), row * count + end, position);
      end += threads;
      const Expr key = ordered_bits_of(score_at(position));
      best = select(key > best_key, position, best);
      best_key = max(key, best_key);
    };
    k.loop(k.thread(), count, threads, [&](Expr position) {
      k.when(step.operands.size() > 4 ? score_at(position) > scalar(4) : true, [&] { list(position); });
    });

    const Expr listed = across(end / threads, [](Expr a, Expr b) { return a + b; });
    const Expr turns = min(min(bitcast(max(scalar(2), 0), Type::kU32), limit), listed);
    const Expr ratio = scalar(3);
    const auto take_the_best = [&](Expr turn) {
      const Expr top = across(best_key, [](Expr a, Expr b) { return max(a, b); });
      const Expr taken = across(select(best_key == top, best, kNoBox), [](Expr a, Expr b) { return min(a, b); });
      k.when(k.thread() == 0, [&] { store(step.result.tensor, row * limit + turn, taken); });
      const Exprs box = box_at(select(taken == kNoBox, 0, taken));
      const Expr old_end = end;
      end = k.thread();
      best_key = 0;
      best = kNoBox;
      k.loop(k.thread(), old_end, threads, [&](Expr entry) {
        const Expr position = bitcast(context.load(step.spare.value(), row * count + entry, 1)[0], Type::kU32);
        k.when((position != taken) & ~(overlap_of(box_at(position), box) > ratio), [&] { list(position); });
      });
    };
    k.loop(0, turns, 1, take_the_best, Unrolling::kNone);
    k.loop(turns + k.thread(), limit, threads,
           [&](Expr turn) { store(step.result.tensor, row * limit + turn, kNoBox); });
  });
  return {{context.finish("suppress")}};
}

}  // namespace pumice::gpu
