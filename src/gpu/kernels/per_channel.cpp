// Depthwise convolution and pooling: a thread slides a window over a few channels of one pixel.
#include "gpu/kernels/elements.hpp"
#include "gpu/kernels/kernels.hpp"
#include "gpu/kernels/scalar_ops.hpp"
#include "gpu/kernels/window.hpp"

namespace pumice::gpu {
namespace {

// Unrolled loads are all in flight at once. Larger windows unroll one row at a time, and then not at all.
constexpr int64_t kMaxUnrolledTaps = 25;

void for_each_tap(Kernel& k, const Window& window, const std::function<void(Expr)>& visit) {
  const int64_t taps = count_taps(window);
  int64_t unrolled = taps <= kMaxUnrolledTaps ? taps : window.back().size;
  if (unrolled > kMaxUnrolledTaps) unrolled = 1;
  k.loop(0, taps, unrolled, [&](Expr first) {
    for (int64_t i = 0; i < unrolled; ++i) visit(first + i);
  });
}

// The elements for `width` output channels, each input channel serving `repeats` of them.
Exprs load_channels(Context& context, const plan::Access& from, Expr base, Expr column, int width,
                    int64_t repeats = 1) {
  const size_t axis = from.layout.axes.size() - 1;
  if (repeats == 1 && has_runs(from.layout, axis, width)) {
    return context.load(from.tensor, base + context.offset(from.layout.axes[axis], column), width);
  }
  Exprs components;
  for (int component = 0; component < width; ++component) {
    components.push_back(
        context.load(from.tensor, base + context.offset(from.layout.axes[axis], (column + component) / repeats), 1)[0]);
  }
  return components;
}

// Folds each tap's elements into running totals, with `padding` for those outside the input.
using Fold = std::function<Exprs(Context& context, Expr tap, Expr column, Exprs totals, const Exprs& elements)>;

plan::Kernel slide(const Job& job, const plan::Access& input, const Window& window, int64_t repeats, double padding,
                   std::string name, const Fold& fold) {
  const auto anchor = [&](Context& context, Expr pixel, Expr column, int width) {
    const WindowAt at(context, input.layout, window, pixel);
    std::vector<Var> totals;
    totals.reserve(width);
    for (int component = 0; component < width; ++component) totals.push_back(context.k.var(padding));
    for_each_tap(context.k, window, [&](Expr tap) {
      const Location location = at[tap];
      const Expr base = select(location.exists, location.offset, context.size(input.layout.offset));
      Exprs elements = load_channels(context, input, base, column, width, repeats);
      for (Expr& element : elements) element = select(location.exists, element, padding);
      const Exprs next = fold(context, tap, column, {totals.begin(), totals.end()}, elements);
      for (int component = 0; component < width; ++component) totals[component] = next[component];
    });
    return Exprs(totals.begin(), totals.end());
  };
  return {{launch_pointwise(job, std::move(name), natural_width(job), anchor)}};
}

}  // namespace

bool is_depthwise(const plan::Anchor& anchor) {
  const auto* convolution = std::get_if<op::Convolution>(&anchor.op);
  return convolution && convolution->groups > 1 && anchor.operands[0].layout.shape().back() == convolution->groups;
}

plan::Kernel generate_depthwise(const Job& job, const op::Convolution& convolution) {
  const plan::Access& filter = job.operand(1);
  const plan::AxisLayout taps = filter.layout.merged(std::array{convolution.window.size()}).axes[0];
  const auto multiply_add = [&](Context& context, Expr tap, Expr column, Exprs sums, const Exprs& elements) {
    const Expr base = context.size(filter.layout.offset) + context.offset(taps, tap);
    const Exprs weights = load_channels(context, filter, base, column, static_cast<int>(sums.size()));
    for (size_t component = 0; component < sums.size(); ++component)
      sums[component] = fma(elements[component], weights[component], sums[component]);
    return sums;
  };
  return slide(job, job.operand(0), convolution.window, job.step.columns.constant() / convolution.groups, 0,
               "depthwise", multiply_add);
}

plan::Kernel generate_pool(const Job& job, const op::Pool& pool) {
  const auto merge = [&](Context&, Expr, Expr, Exprs totals, const Exprs& elements) {
    for (size_t component = 0; component < totals.size(); ++component)
      totals[component] = accumulate(pool.op, totals[component], elements[component], DType::kF32);
    return totals;
  };
  return slide(job, job.operand(0), pool.window, 1, identity_of(pool.op, DType::kF32).real(), "pool", merge);
}

}  // namespace pumice::gpu
