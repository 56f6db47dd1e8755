// Bessel functions. Near zero each is its power series. Further out it is its asymptotic form, times a smooth function
// of 1 / x. The host computes that from an integral, and fits a Chebyshev series to it. The formulas are those of
// chapters 9 and 10 of NIST's Digital Library of Mathematical Functions.
#include "graph/composites/bessel.hpp"

#include <cmath>
#include <complex>
#include <numbers>

#include "graph/composites/complex.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/series.hpp"

namespace pumice {
namespace {

constexpr long double kLongPi = std::numbers::pi_v<long double>;
// Where the power series end. Those of I have no negative terms, and so serve for longer.
constexpr double kBesselSeriesEnd = 2;
constexpr double kPositiveSeriesEnd = 8;

// K(z) over its asymptotic form sqrt(pi / 2z) exp(-z). It is a mean of (1 + t / 2z) ^ (order - 1/2) under a gamma
// distribution. With t = exp(s - exp(-s)) the integrand falls so fast that the trapezoidal rule is exact to rounding.
std::complex<long double> asymptotic_factor(long double order, std::complex<long double> reciprocal) {
  constexpr int kStepsPerUnit = 12;
  std::complex<long double> sum = 0;
  long double weights = 0;
  for (int step = -5 * kStepsPerUnit; step <= 4 * kStepsPerUnit; ++step) {
    const long double s = static_cast<long double>(step) / kStepsPerUnit;
    const long double t = std::exp(s - std::exp(-s));
    const long double weight = std::exp(-t) * std::pow(t, order + 0.5L) * (1 + std::exp(-s));
    sum += weight * std::pow(1.0L + t / 2 * reciprocal, order - 0.5L);
    weights += weight;
  }
  return sum / weights;
}

// exp(-x) I(x), by the trapezoidal rule on its periodic integral.
long double scaled_i_on_host(int order, long double x) {
  const int points = 24 + static_cast<int>(5 * std::sqrt(x));
  long double sum = 0;
  for (int point = 0; point < points; ++point) {
    const long double angle = kLongPi * (point + 0.5L) / points;
    sum += std::exp(-2 * x * std::pow(std::sin(angle / 2), 2)) * std::cos(order * angle);
  }
  return sum / points;
}

// exp(x) K(x), beyond the series.
Value far_scaled_k(Value x, long double order) {
  const auto factor = [&](long double t) {
    return std::sqrt(kLongPi / 2) * asymptotic_factor(order, t / kBesselSeriesEnd).real();
  };
  return chebyshev_series(kBesselSeriesEnd / x, factor) / sqrt(x);
}

// Hankel's function J(x) + i Y(x), beyond the series. The constant phase goes into the fit, so that x is not rounded.
Complex far_hankel(Value x, long double order) {
  const auto factor = [&](long double t) {
    return std::polar(std::sqrt(2 / kLongPi), -kLongPi * (order / 2 + 0.25L)) *
           asymptotic_factor(order, {0, t / kBesselSeriesEnd});
  };
  const Value t = kBesselSeriesEnd / x;
  const Complex amplitude{chebyshev_series(t, [&](long double at) { return factor(at).real(); }) / sqrt(x),
                          chebyshev_series(t, [&](long double at) { return factor(at).imag(); }) / sqrt(x)};
  const Value phase = select(equal(x, INFINITY), 0, x);
  return amplitude * Complex{cos(phase), sin(phase)};
}

double digamma_after(int whole) { return whole == 0 ? -std::numbers::egamma : digamma_after(whole - 1) + 1.0 / whole; }

// (x / 2)^order times the sum of weight(k) (sign x^2 / 4)^k / (k! (k + order)!).
Value ascending_series(Value x, int order, double sign, double end, const std::function<double(int)>& weight) {
  // In (x / end)^2, so that no coefficient underflows.
  const Value ratio = x * (1 / end);
  const Value sum = power_series(ratio * ratio, 1, [&](int k) {
    return weight(k) * std::pow(sign * end * end / 4, k) / (std::tgamma(k + 1) * std::tgamma(k + order + 1));
  });
  return order == 0 ? sum : x * 0.5 * sum;
}

// J for the sign -1, and I for 1.
Value first_kind_series(Value x, int order, double sign, double end = kBesselSeriesEnd) {
  return ascending_series(x, order, sign, end, [](int /*k*/) { return 1.0; });
}

// What Y and K have in common, besides their poles.
Value logarithmic_series(Value x, int order, double sign) {
  const auto weight = [&](int k) { return (digamma_after(k) + digamma_after(k + order)) / 2; };
  return (log(x) - std::numbers::ln2) * first_kind_series(x, order, sign) -
         ascending_series(x, order, sign, kBesselSeriesEnd, weight);
}

Value with_parity(Value x, int order, Value of_magnitude) {
  return order == 0 ? of_magnitude : select(x < 0, -of_magnitude, of_magnitude);
}

}  // namespace

Value bessel_j(Value x, int order) {
  return select(abs(x) <= kBesselSeriesEnd, first_kind_series(x, order, -1),
                with_parity(x, order, far_hankel(abs(x), order).real));
}

Value bessel_y(Value x, int order) {
  const Value series = logarithmic_series(x, order, -1);
  const Value close = (order == 0 ? series : series - 1 / x) * (2 * std::numbers::inv_pi);
  return select(equal(x, 0), -INFINITY, select(x <= kBesselSeriesEnd, close, far_hankel(x, order).imaginary));
}

Value bessel_i(Value x, int order, bool is_scaled) {
  const auto factor = [&](long double t) {
    return std::sqrt(kPositiveSeriesEnd / t) * scaled_i_on_host(order, kPositiveSeriesEnd / t);
  };
  const Value size = abs(x);
  const Value close = first_kind_series(x, order, 1, kPositiveSeriesEnd);
  const Value scaled = chebyshev_series(kPositiveSeriesEnd / size, factor) / sqrt(size);
  if (is_scaled) return select(size <= kPositiveSeriesEnd, close * exp(-size), with_parity(x, order, scaled));
  const Value root = exp(size * 0.5);
  const Value grown = select(equal(size, INFINITY), size, scaled * root * root);
  return select(size <= kPositiveSeriesEnd, close, with_parity(x, order, grown));
}

Value bessel_k(Value x, int order, bool is_scaled) {
  const Value series = logarithmic_series(x, order, 1);
  const Value close = order == 0 ? -series : series + 1 / x;
  const Value scaled = far_scaled_k(x, order);
  const Value value = is_scaled ? select(x <= kBesselSeriesEnd, close * exp(x), scaled)
                                : select(x <= kBesselSeriesEnd, close, scaled * exp(-x));
  return select(equal(x, 0), INFINITY, value);
}

// Away from zero, it is made of Bessel functions of order 1/3.
Value airy_ai(Value x) {
  constexpr double kCubeAtEnd = 9 * kBesselSeriesEnd * kBesselSeriesEnd / 4;
  const auto series = [&](double offset) {
    return power_series(x * x * x * (1 / kCubeAtEnd), 1, [&](int k) {
      return std::pow(kCubeAtEnd / 9, k) / (std::pow(3, offset) * std::tgamma(k + 1) * std::tgamma(k + offset));
    });
  };
  const Value close = series(2.0 / 3) - x * series(4.0 / 3);

  const Value root = sqrt(abs(x));
  const Value zeta = abs(x) * root * (2.0 / 3);
  const Value decaying =
      root * far_scaled_k(zeta, 1.0L / 3) * exp(-zeta) * (std::numbers::inv_pi * std::numbers::inv_sqrt3);
  const auto [j, y] = far_hankel(zeta, 1.0L / 3);
  const Value oscillating = root * 0.5 * (j - y * std::numbers::inv_sqrt3);
  return select(zeta <= kBesselSeriesEnd, close, select(x > 0, decaying, oscillating));
}

}  // namespace pumice
