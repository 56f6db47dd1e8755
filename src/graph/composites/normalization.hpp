// Statistics along axes, softmax, and the normalisations.
#pragma once

#include "graph/operators.hpp"

namespace pumice {

// All keep the rank of `x`, and no sum overflows a 16-bit float on the way.

Value mean(Value x, const Axes& axes);
Value log_sum_exp(Value x, const Axes& axes);
/// The position of the greatest (kMax) or least (kMin) element, as i32. A NaN counts as that element.
Value position_of_extreme(ScalarOp op, Value x, int axis, bool last_of_equals);

Value softmax(Value x, const Axes& axes);
Value log_softmax(Value x, const Axes& axes);

/// All three are widened (see `widen`).
struct Standardized {
  Value result;
  Value mean;
  Value inverse_deviation;
};
/// (x - mean) / sqrt(variance + epsilon)
Standardized standardize(Value x, const Axes& axes, double epsilon);
/// The same without taking the mean away: x / sqrt(mean(x * x) + epsilon).
Standardized standardize_about_zero(Value x, const Axes& axes, double epsilon);
/// Standardises [n, c, spatial...] over the space and each of `groups` runs of channels. The result is widened.
Value standardize_groups(Value x, const Size& groups, double epsilon);

/// For stored statistics, which broadcast with `x`. They fold into one factor and one offset.
Value batch_norm(Value x, Value scale, Value bias, Value mean, Value variance, double epsilon);

}  // namespace pumice
