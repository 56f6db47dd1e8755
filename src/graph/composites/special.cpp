// Special functions. The series are those of Abramowitz and Stegun's handbook.
#include "graph/composites/special.hpp"

#include <array>
#include <cmath>
#include <numbers>
#include <utility>

#include "graph/composites/math.hpp"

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

// Where the subtraction from 1 gives way to the continued fraction.
double tail_start(Value x) { return is_double(x) ? 2.5 : 1.25; }

// exp(x^2) erfc(x) in the tail. The fraction's convergents are a ratio of two recurrences, with one division.
Value scaled_tail(Value x) {
  const Value step = 0.5 / (x * x);
  Value above = scalar_like(x, 1);
  Value below = above;
  for (int k = is_double(x) ? 48 : 28; k > 0; --k) below = std::exchange(above, above + below * (step * k));
  return below / (above * x) * std::numbers::inv_sqrtpi;
}

}  // namespace

Value erfc(Value x) { return select(x < tail_start(x), 1 - erf(x), exp(-x * x) * scaled_tail(x)); }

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
    const Value excess = select(y < tail_start(x), (erf(y) - size) * growth, (1 - size) * growth - scaled_tail(y));
    y = y - excess / (2 * std::numbers::inv_sqrtpi + y * excess);
  }
  return sign(x) * select(equal(size, 1), INFINITY, y);
}

Value log_gamma(Value x) {
  Value z = select(x < 0, 1 - x, x);
  Value product = scalar_like(x, 1);
  for (int i = 0; i < series_start(x); ++i) {
    product = select(z < series_start(x), product * z, product);
    z = select(z < series_start(x), z + 1, z);
  }
  const Value series = bernoulli_series(z, [](double n) { return n * (n - 1); }) * z;
  const Value direct = (z - 0.5) * (log(z) - 1) + (0.5 * std::log(2 * pi) - 0.5) + series - log(product);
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

// By Euler and Maclaurin's formula, after the first terms.
Value hurwitz_zeta(Value x, Value offset) {
  constexpr int kDirectTerms = 12;
  Value sum = scalar_like(x, 0);
  for (int k = 0; k < kDirectTerms; ++k) sum = sum + power(offset + k, -x);
  const Value start = offset + kDirectTerms;
  Value rest = start / (x - 1) + 0.5;
  Value factor = x / (2 * start);
  for (size_t k = 0; k < kBernoulli.size(); ++k) {
    const double n = 2.0 * static_cast<double>(k + 1);
    rest = rest + factor * kBernoulli.at(k);
    factor = factor * (x + (n - 1)) * (x + n) / (start * start * ((n + 1) * (n + 2)));
  }
  return select(x < 1, NAN, select(equal(x, 1), INFINITY, sum + rest * power(start, -x)));
}

Value polygamma(Value order, Value x) {
  const Value size = exp(log_gamma(order + 1)) * hurwitz_zeta(order + 1, x);
  const Value result = select(equal(order, 0), digamma(x), select(equal(order % 2, 1), size, -size));
  return select((order < 0) | ~equal(order, floor(order)), NAN, result);
}

}  // namespace pumice
