// Polynomials that stand for functions.
#include "graph/composites/series.hpp"

#include <array>
#include <cmath>
#include <numbers>
#include <utility>

#include "graph/composites/math.hpp"

namespace pumice {
namespace {

constexpr int kMaxTerms = 48;

// A term below this share of the whole changes no result.
double negligible_share(Value x) { return x.dtype() == DType::kF64 ? 0x1p-55 : 0x1p-26; }

}  // namespace

Value polynomial(Value x, std::span<const double> coefficients) {
  Value sum = scalar_like(x, coefficients.back());
  for (size_t k = coefficients.size() - 1; k > 0; --k) sum = sum * x + coefficients[k - 1];
  return sum;
}

Value power_series(Value x, double limit, const std::function<double(int)>& coefficient) {
  std::vector<double> coefficients;
  double total = 0;
  for (int k = 0; k < kMaxTerms; ++k) {
    const double size = std::abs(coefficients.emplace_back(coefficient(k))) * std::pow(limit, k);
    total += size;
    if (size < total * negligible_share(x)) break;
  }
  return polynomial(x, coefficients);
}

Value chebyshev_series(Value x, const std::function<long double(long double)>& function) {
  std::array<long double, kMaxTerms> coefficients{};
  for (int node = 0; node < kMaxTerms; ++node) {
    const long double angle = std::numbers::pi_v<long double> * (node + 0.5L) / kMaxTerms;
    const long double share = function((1 + std::cos(angle)) / 2) * 2 / kMaxTerms;
    for (int k = 0; k < kMaxTerms; ++k) coefficients.at(k) += share * std::cos(k * angle);
  }
  int last = kMaxTerms - 1;
  while (last > 1 && std::abs(coefficients.at(last)) < std::abs(coefficients[0] / 2) * negligible_share(x)) --last;

  // Clenshaw's recurrence.
  const Value twice = 4 * x - 2;
  Value next = scalar_like(x, static_cast<double>(coefficients.at(last)));
  Value after = scalar_like(x, 0);
  for (int k = last - 1; k > 0; --k)
    after = std::exchange(next, twice * next - after + static_cast<double>(coefficients.at(k)));
  return twice * 0.5 * next - after + static_cast<double>(coefficients[0] / 2);
}

}  // namespace pumice
