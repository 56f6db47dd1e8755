// Statistics along axes, softmax, and the normalisations.
#include "graph/composites/normalization.hpp"

#include <cmath>

#include "base/check.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

Size count_along(Value x, const Axes& axes) {
  Size count = 1;
  for (const int axis : axes) count = count * x.size(axis);
  return count;
}

// A long row, such as a vocabulary, may be summed by kernels of its own. The sum is then stored, and must fit its type.
bool may_overflow_sum_of_ones(Value x, const Axes& axes) {
  return x.dtype() == DType::kF16 && !is_at_most(count_along(x, axes), static_cast<int64_t>(kLargestF16));
}

}  // namespace

Value mean(Value x, const Axes& axes) {
  const Value sum = reduce(ScalarOp::kAdd, widen(x), axes);
  return cast(sum / x.builder().size_scalar(sum.dtype(), count_along(x, axes)), x.dtype());
}

Value log_sum_exp(Value x, const Axes& axes) {
  const Value greatest = reduce(ScalarOp::kMax, x, axes);
  const Value shift = select(abs(greatest) < INFINITY, greatest, 0);
  return cast(log(reduce(ScalarOp::kAdd, widen(exp(x - shift)), axes)), x.dtype()) + shift;
}

Value position_of_extreme(ScalarOp op, Value x, int axis, bool last_of_equals) {
  require<ModelError>(x.builder().assume_at_most(1, x.size(axis)), "axis {} of {} is empty", axis, x.type());
  Value is_extreme = equal(x, reduce(op, x, {axis}));
  if (is_float(x.dtype())) is_extreme = is_extreme | is_nan(x);
  const Value candidates = select(is_extreme, positions(x, axis), last_of_equals ? 0 : kMaxElements);
  return reduce(last_of_equals ? ScalarOp::kMax : ScalarOp::kMin, candidates, {axis});
}

Value softmax(Value x, const Axes& axes) {
  if (may_overflow_sum_of_ones(x, axes)) return cast(softmax(widen(x), axes), x.dtype());
  const Value e = exp(x - reduce(ScalarOp::kMax, x, axes));  // shifted, so that exp cannot overflow
  return e / reduce(ScalarOp::kAdd, e, axes);
}

Value log_softmax(Value x, const Axes& axes) {
  if (may_overflow_sum_of_ones(x, axes)) return cast(log_softmax(widen(x), axes), x.dtype());
  const Value shifted = x - reduce(ScalarOp::kMax, x, axes);
  return shifted - log(reduce(ScalarOp::kAdd, exp(shifted), axes));
}

Standardized standardize(Value x, const Axes& axes, double epsilon) {
  const Value wide = widen(x);
  const Value centre = mean(wide, axes);
  Standardized standardized = standardize_about_zero(wide - centre, axes, epsilon);
  standardized.mean = centre;
  return standardized;
}

Standardized standardize_about_zero(Value x, const Axes& axes, double epsilon) {
  const Value wide = widen(x);
  const Value variance = mean(wide * wide, axes);
  const Value factor = inverse_deviation(variance, epsilon);
  return {wide * factor, scalar_like(wide, 0), variance, factor};
}

Standardized standardize_groups(Value x, const Size& groups, double epsilon) {
  const Value grouped = split_axis(x, 1, {groups, floor_div(x.size(1), groups)});
  Standardized standardized = standardize(grouped, axis_range(2, grouped.rank()), epsilon);
  standardized.result = reshape(standardized.result, x.shape());
  return standardized;
}

Value inverse_deviation(Value variance, double epsilon) { return 1 / sqrt(widen(variance) + epsilon); }

Value scale_and_shift(Value x, std::optional<Value> scale, std::optional<Value> bias) {
  const auto like_x = [&](Value operand) { return broadcast_to(cast(operand, x.dtype()), x.shape()); };
  const Value scaled = scale ? x * like_x(*scale) : x;
  return bias ? scaled + like_x(*bias) : scaled;
}

Value standardize_gradient(Value gradient, Value standardized, Value factor, const Axes& axes) {
  return (gradient - mean(gradient, axes) - standardized * mean(gradient * standardized, axes)) * factor;
}

Value batch_norm(Value x, Value scale, Value bias, Value mean, Value variance, double epsilon) {
  const DType wide = arithmetic_type(x.dtype());
  const Value factor = cast(scale, wide) / sqrt(cast(variance, wide) + epsilon);
  const Value offset = cast(bias, wide) - cast(mean, wide) * factor;
  return x * cast(factor, x.dtype()) + cast(offset, x.dtype());
}

}  // namespace pumice
