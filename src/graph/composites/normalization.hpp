// Statistics along axes, softmax, and the normalisations.
#pragma once

#include <optional>

#include "graph/operators.hpp"

namespace pumice {

// All keep the rank of `x`, and no sum overflows a 16-bit float on the way.

Value mean(Value x, const Axes& axes);
Value log_sum_exp(Value x, const Axes& axes);
/// The position of the greatest (kMax) or least (kMin) element, as i32. A NaN counts as that element.
Value position_of_extreme(ScalarOp op, Value x, int axis, bool last_of_equals);

Value softmax(Value x, const Axes& axes);
Value log_softmax(Value x, const Axes& axes);

/// All are widened (see `widen`).
struct Standardized {
  Value result;
  Value mean;
  Value variance;
  Value inverse_deviation;
};
/// (x - mean) / sqrt(variance + epsilon)
Standardized standardize(Value x, const Axes& axes, double epsilon);
/// The same without taking the mean away: x / sqrt(mean(x * x) + epsilon).
Standardized standardize_about_zero(Value x, const Axes& axes, double epsilon);
/// Standardises [n, c, spatial...] over the space and each of `groups` runs of channels. The statistics are
/// [n, groups, 1...].
Standardized standardize_groups(Value x, const Size& groups, double epsilon);
/// 1 / sqrt(variance + epsilon), widened.
Value inverse_deviation(Value variance, double epsilon);
/// x * scale + bias, in the type and the shape of `x`.
Value scale_and_shift(Value x, std::optional<Value> scale, std::optional<Value> bias);

/// The gradient with respect to the input of `standardize`, from that of its result. `factor` is the inverse deviation,
/// times any scale that is constant along `axes`.
Value standardize_gradient(Value gradient, Value standardized, Value factor, const Axes& axes);

/// For stored statistics, which broadcast with `x`. They fold into one factor and one offset.
Value batch_norm(Value x, Value scale, Value bias, Value mean, Value variance, double epsilon);

}  // namespace pumice
