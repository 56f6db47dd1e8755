// Elementwise mathematics and activation functions.
#include "graph/composites/math.hpp"

#include <bit>
#include <cmath>
#include <numbers>

#include "base/check.hpp"

namespace pumice {
namespace {

// Below this magnitude a short series is used, because exp(x) - 1 and log(1 + x) cancel there.
constexpr double kSeriesLimit = 0.25;
// Above this, x * x + 1 is x * x even in f64.
constexpr double kHuge = 1e9;

Value with_sign_of(Value x, Value magnitude) { return select(x < 0, -magnitude, magnitude); }

// exp(|x|) / 2, which stays finite for a little longer than exp(|x|).
Value half_exp(Value x) {
  const Value root = exp(abs(x) * 0.5);
  return root * 0.5 * root;
}

}  // namespace

void require_float(Value x) {
  require<ModelError>(is_float(x.dtype()), "the input is {}, but must hold floats", x.type());
}

Value sign(Value x) {
  const Value non_negative = select(x > 0, 1, x);  // zero and NaN stay
  return is_unsigned_integer(x.dtype()) ? non_negative : select(x < 0, -1, non_negative);
}

Value floor_mod(Value x, Value divisor) {
  const Value remainder = x % divisor;
  if (is_unsigned_integer(x.dtype())) return remainder;
  return select(~equal(remainder, 0) & ((remainder < 0) ^ (divisor < 0)), remainder + divisor, remainder);
}

Value integer_power(Value base, Value exponent) {
  // By squaring. Every base but 0, 1 and -1 overflows beyond these bits of the exponent, and those three need only its
  // parity.
  int bits = 6;
  if (const auto known = uniform_value(exponent); known && known->integer() >= 0) {
    bits = static_cast<int>(std::bit_width(known->bits()));
  } else {
    const Value parity = exponent & 1;
    exponent = select(exponent > 63, 62 + parity, exponent);
    if (!is_unsigned_integer(exponent.dtype())) exponent = select(exponent < -63, -62 - parity, exponent);
  }
  Value result = broadcast_to(scalar_like(base, 1), broadcast_shapes(base.builder(), base.shape(), exponent.shape()));
  Value rest = abs(exponent);
  for (int bit = 0; bit < bits; ++bit) {
    result = select(equal(rest % 2, 1), result * base, result);
    base = base * base;
    rest = rest / 2;
  }
  return select(exponent < 0, 1 / result, result);
}

Value expm1(Value x) {
  const Value wide = widen(x);
  Value series = scalar_like(wide, 1);
  for (int k = x.dtype() == DType::kF64 ? 13 : 6; k > 1; --k) series = 1 + series * wide * (1.0 / k);
  return cast(select(abs(wide) < kSeriesLimit, wide * series, exp(wide) - 1), x.dtype());
}

Value log1p(Value x) {
  // log(1 + x) = 2 atanh(s) = 2 (s + s^3 / 3 + s^5 / 5 + ...)
  const Value wide = widen(x);
  const Value s = wide / (2 + wide);
  const Value square = s * s;
  int k = x.dtype() == DType::kF64 ? 19 : 7;
  Value series = scalar_like(wide, 2.0 / k);
  for (k -= 2; k > 0; k -= 2) series = series * square + 2.0 / k;
  return cast(select(abs(wide) < kSeriesLimit, s * series, log(1 + wide)), x.dtype());
}

Value tan(Value x) { return sin(x) / cos(x); }
Value asin(Value x) { return atan2(x, sqrt((1 - x) * (1 + x))); }
Value acos(Value x) { return atan2(sqrt((1 - x) * (1 + x)), x); }

Value sinh(Value x) {
  const Value wide = widen(x);
  const Value e = expm1(abs(wide));
  return cast(with_sign_of(wide, select(abs(wide) > 20, half_exp(wide), (e + e / (e + 1)) * 0.5)), x.dtype());
}

Value cosh(Value x) {
  const Value half = half_exp(widen(x));
  return cast(half + 0.25 / half, x.dtype());
}

Value asinh(Value x) {
  const Value a = abs(widen(x));
  const Value magnitude = select(a > kHuge, log(a) + std::numbers::ln2, log1p(a + a * a / (1 + sqrt(1 + a * a))));
  return with_sign_of(x, cast(magnitude, x.dtype()));
}

Value acosh(Value x) {
  const Value wide = widen(x);
  const Value t = wide - 1;
  return cast(select(wide > kHuge, log(wide) + std::numbers::ln2, log1p(t + sqrt(t) * sqrt(t + 2))), x.dtype());
}

Value atanh(Value x) {
  const Value a = abs(widen(x));
  return with_sign_of(x, cast(log1p(2 * a / (1 - a)) * 0.5, x.dtype()));
}

Value sigmoid(Value x) { return 1 / (1 + exp(-x)); }
Value softplus(Value x) { return relu(x) + log1p(exp(-abs(x))); }
Value gelu(Value x) { return x * 0.5 * (1 + erf(x * (1 / std::numbers::sqrt2))); }

Value gelu_tanh(Value x) {
  const double scale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * 0.5 * (1 + tanh(x * (scale + x * x * (0.044715 * scale))));
}

}  // namespace pumice
