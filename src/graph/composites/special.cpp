// Special functions. The series are those of Abramowitz and Stegun's handbook.
#include "graph/composites/special.hpp"

#include <array>
#include <cmath>
#include <numbers>
#include <utility>

#include "graph/composites/loops.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/selection.hpp"
#include "graph/composites/series.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

using std::numbers::pi;

// B2, B4, B6, ...
constexpr std::array kBernoulli{1.0 / 6, -1.0 / 30, 1.0 / 42, -1.0 / 30, 5.0 / 66, -691.0 / 2730, 7.0 / 6};

bool is_double(Value x) { return x.dtype() == DType::kF64; }
// From this argument on, the asymptotic series reach the type's precision.
int series_start(Value x) { return is_double(x) ? 10 : 4; }
Value is_pole(Value x) { return (x <= 0) & equal(x, floor(x)); }

// The sum over k = 1, 2, ... of B(2k) / divisor(2k) / x^(2k).
Value bernoulli_series(Value x, double (*divisor)(double)) {
  const Value step = 1 / (x * x);
  Value sum = scalar_like(x, 0);
  for (size_t k = is_double(x) ? kBernoulli.size() : 4; k > 0; --k)
    sum = (sum + kBernoulli.at(k - 1) / divisor(2.0 * static_cast<double>(k))) * step;
  return sum;
}

// From here on, 1 - erf(x) would cancel.
constexpr double kTailStart = 0.5;

// By Laplace's continued fraction, where that converges quickly.
long double scaled_erfc_on_host(long double x) {
  if (x < 2) return std::exp(x * x) * std::erfc(x);
  long double fraction = x;
  for (int k = 120; k > 0; --k) fraction = x + k / (2 * fraction);
  return std::numbers::inv_sqrtpi_v<long double> / fraction;
}

// exp(x^2) erfc(x) in the tail, which is t times a smooth function of t = 3 / (x + 2.5).
Value scaled_tail(Value x) {
  constexpr double kSpread = 3;
  const Value t = kSpread / (x + (kSpread - kTailStart));
  return t * chebyshev_series(
                 t, [](long double at) { return scaled_erfc_on_host(kSpread / at - (kSpread - kTailStart)) / at; });
}

// By Euler and Maclaurin's formula, after the first terms.
Value zeta_of_positive(Value x, Value offset) {
  const int direct_terms = is_double(x) ? 12 : 5;
  Value sum = scalar_like(x, 0);
  for (int k = 0; k < direct_terms; ++k) sum = sum + power(offset + k, -x);
  const Value start = offset + direct_terms;
  Value rest = 1 / (x - 1) + 0.5 / start;
  Value factor = x / (2 * start * start);
  for (size_t k = 0; k < kBernoulli.size(); ++k) {
    const double n = 2.0 * static_cast<double>(k + 1);
    rest = rest + factor * kBernoulli.at(k);
    factor = factor * (x + (n - 1)) * (x + n) / (start * start * ((n + 1) * (n + 2)));
  }
  const Value tail = power(start, 1 - x);
  return sum + select(equal(tail, 0), 0, rest * tail);
}

// log gamma(z), less Stirling's formula.
Value stirling_error(Value z) {
  return bernoulli_series(z, [](double n) { return n * (n - 1); }) * z;
}

// x / a - 1 - log(x / a), which would cancel near x = a.
Value relative_deviance(Value a, Value x) {
  const Value excess = (x - a) / a;
  const Value s = excess / (2 + excess);  // log(x / a) = 2 (s + s^3 / 3 + s^5 / 5 + ...)
  Value series = scalar_like(s, 0);
  for (int k = is_double(x) ? 33 : 15; k > 1; k -= 2) series = (series + 2.0 / k) * (s * s);
  return select(abs(s) < 1.0 / 3, s * (excess - series), excess - log(x / a));
}

// The incomplete gamma function that is further from 1, over x^a exp(-x) / gamma(a): a series for the lower one, and a
// continued fraction, by Lentz's method, for the upper. Either takes about 8 sqrt(a) steps at most.
Value incomplete_gamma_factor(Value a, Value x, Value is_lower) {
  constexpr int kMaxSteps = 2000;
  const auto step = [](const Values& now, const Values& fixed) -> Values {
    const Value a = fixed[0];
    const Value x = fixed[1];
    const Value n = now[1] + 1;
    const Value term = now[3] * x / (a + n);
    const Value numerator = n * (a - n);
    const Value denominator = (x - a) + (2 * n + 1);
    const Value d = 1 / (denominator + numerator * now[4]);
    const Value c = denominator + numerator / now[5];
    const Value next = select(fixed[2], now[2] + term, now[2] * (c * d));
    const double tolerance = is_double(x) ? 0x1p-52 : 0x1p-23;
    const Value is_open = now[6] & select(fixed[2], term > next * (tolerance / 16), abs(c * d - 1) > tolerance);
    return {is_any(is_open) & (n < kMaxSteps), n, select(now[6], next, now[2]), term, d, c, is_open};
  };
  const Value yes = a.builder().scalar(DType::kBool, 1);
  const Value first = 1 / select(is_lower, a, (x - a) + 1);
  const Value infinity = broadcast_to(scalar_like(x, INFINITY), x.shape());
  return repeat_while({yes, scalar_like(x, 0), first, first, first, infinity, broadcast_to(yes, x.shape())},
                      {a, x, is_lower}, step)[2];
}

// The same function itself for a huge `a`, by Temme's uniform expansion.
Value incomplete_gamma_of_huge(Value a, Value deviance, Value is_lower) {
  const Value root = sqrt(2 * deviance);
  const Value eta = minimum(root, 1) * select(is_lower, scalar_like(a, -1), 1);  // beyond that, the result vanishes
  constexpr std::array kFirst{-1.0 / 3, 1.0 / 12, -2.0 / 135, 1.0 / 864, 1.0 / 2835, -139.0 / 777600, 1.0 / 25515};
  constexpr std::array kSecond{-1.0 / 540, -1.0 / 288, 1.0 / 378, -77.0 / 77760};
  const Value series = polynomial(eta, kFirst) + (polynomial(eta, kSecond) + 25.0 / 6048 / a) / a;
  const Value correction = exp(-a * deviance) * series / sqrt(2 * pi * a);
  return erfc(sqrt(a * deviance)) * 0.5 + select(is_lower, -correction, correction);
}

}  // namespace

Value erfc(Value x) { return select(x < kTailStart, 1 - erf(x), exp(-x * x) * scaled_tail(x)); }

Value scaled_erfc(Value x) { return select(x < kTailStart, exp(x * x) * (1 - erf(x)), scaled_tail(x)); }

// Winitzki's approximation is within 0.3%, and each of Halley's steps triples the digits.
Value inverse_erf(Value x) {
  constexpr double kShape = 0.147;
  const Value size = abs(x);
  const Value logarithm = log1p(-size) + log1p(size);
  const Value middle = 2 / (pi * kShape) + logarithm * 0.5;
  Value y = select(size < 0.1, size / (2 * std::numbers::inv_sqrtpi),
                   sqrt(sqrt(middle * middle - logarithm / kShape) - middle));
  for (int steps = is_double(x) ? 3 : 2; steps > 0; --steps) {
    const Value growth = exp(y * y);
    const Value excess = select(y < kTailStart, (erf(y) - size) * growth, (1 - size) * growth - scaled_tail(y));
    y = y - excess / (2 * std::numbers::inv_sqrtpi + y * excess);
  }
  return sign(x) * select(equal(size, 1), INFINITY, y);
}

Value log_normal_cdf(Value x) {
  const Value t = abs(x) * (1 / std::numbers::sqrt2);
  const Value half = scaled_erfc(t) * 0.5;
  const Value exponent = x * (x * -0.5);
  return select(x < 0, log(half) + exponent, log1p(-half * exp(exponent)));
}

// In the tails, Newton's method solves log erfc(y) = log 2p, from the first terms of the asymptotic series.
Value inverse_normal_cdf(Value probability) {
  const Value tail = minimum(probability, 1 - probability);
  const Value target = -log(2 * tail);
  Value y = sqrt(target - 0.5 * log(pi * target));
  for (int steps = is_double(tail) ? 4 : 2; steps > 0; --steps) {
    const Value scaled = scaled_erfc(y);
    y = y + (log(scaled) + (target - y * y)) * scaled * (0.5 / std::numbers::inv_sqrtpi);
  }
  y = select(equal(tail, 0), INFINITY, y);
  return std::numbers::sqrt2 * select(tail < 0.025, select(probability < 0.5, -y, y), inverse_erf(2 * probability - 1));
}

Value log_gamma(Value x) {
  Value z = select(x < 0, 1 - x, x);
  Value product = scalar_like(x, 1);
  for (int i = 0; i < series_start(x); ++i) {
    product = select(z < series_start(x), product * z, product);
    z = select(z < series_start(x), z + 1, z);
  }
  const Value direct = (z - 0.5) * (log(z) - 1) + (0.5 * std::log(2 * pi) - 0.5) + stirling_error(z) - log(product);
  const Value reflected = std::log(pi) - log(abs(sin((x - round(x)) * pi))) - direct;
  const Value finite = select(equal(x, 1) | equal(x, 2), 0, select(x < 0, reflected, direct));
  return select(is_pole(x) | equal(x, INFINITY), INFINITY, finite);
}

Value digamma(Value x) {
  Value z = select(x < 0, 1 - x, x);
  Value sum = select(x < 0, pi / tan((x - round(x)) * pi), 0);
  for (int i = 0; i < series_start(x); ++i) {
    sum = sum + 1 / z;
    z = z + 1;
  }
  return select(is_pole(x), NAN, log(z) - 0.5 / z - bernoulli_series(z, [](double n) { return n; }) - sum);
}

Value hurwitz_zeta(Value x, Value offset) {
  // Below zero, the terms are those from 1 - fraction up to -offset, negated. They have a power only if it is whole.
  const Value fraction = offset - floor(offset);
  const Value negative_terms = zeta_of_positive(x, ceil(offset) - offset) - zeta_of_positive(x, 1 - offset);
  const Value sign = select(equal(x % 2, 0), 1, select(equal(x % 2, 1), -1, scalar_like(x, NAN)));
  const Value sum =
      zeta_of_positive(x, select(offset < 0, fraction, offset)) + select(offset < 0, sign * negative_terms, 0);
  return select(x < 1, NAN, select(equal(x, 1) | is_pole(offset), INFINITY, sum));
}

Value polygamma(Value order, Value x) {
  // The factorial is a whole number, and rounding to one removes the error of its logarithm.
  const Value size = round(exp(log_gamma(order + 1))) * hurwitz_zeta(order + 1, x);
  const Value result = select(equal(order, 0), digamma(x), select(equal(order % 2, 1), size, -size));
  return select((order < 0) | ~equal(order, floor(order)), NAN, result);
}

IncompleteGamma incomplete_gamma(Value a, Value x) {
  constexpr double kHugeShape = 1e4;
  const Shape shape = broadcast_shapes(a.builder(), a.shape(), x.shape());
  a = broadcast_to(a, shape);
  x = broadcast_to(x, shape);
  if (element_count(shape) == 0) return {x, x};

  const Value is_lower = x < maximum(a, 1);
  const Value deviance = relative_deviance(a, x);
  const Value weight = select(a < series_start(a), exp(a * log(x) - x - log_gamma(a + 1)) * a,
                              exp(-a * deviance - stirling_error(a)) * sqrt(a / (2 * pi)));
  const Value is_huge = a > kHugeShape;
  const Value by_steps = weight * incomplete_gamma_factor(select(is_huge, 1, a), x, is_lower);
  const Value value = minimum(select(is_huge, incomplete_gamma_of_huge(a, deviance, is_lower), by_steps), 1);

  const Value is_none = equal(x, 0) | equal(a, INFINITY);
  const Value is_all = equal(a, 0) | equal(x, INFINITY);
  const Value is_undefined = ~((a >= 0) & (x >= 0)) | (equal(a, x) & is_none & is_all);
  const auto with_limits = [&](Value general, Value limit) {
    return select(is_undefined, NAN, select(is_none | is_all, cast(limit, x.dtype()), general));
  };
  return {with_limits(select(is_lower, value, 1 - value), is_all),
          with_limits(select(is_lower, 1 - value, value), is_none)};
}

}  // namespace pumice
