// Complex arithmetic on pairs of real tensors.
#include "graph/composites/complex.hpp"

#include <cmath>

#include "graph/composites/math.hpp"

namespace pumice {
namespace {

Value is_zero(const Complex& z) { return equal(z.real, 0) & equal(z.imaginary, 0); }

}  // namespace

Complex operator*(const Complex& a, const Complex& b) {
  return {a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
}

Complex select(Value condition, const Complex& a, const Complex& b) {
  return {select(condition, a.real, b.real), select(condition, a.imaginary, b.imaginary)};
}

Complex operator/(const Complex& a, const Complex& b) {
  const Value scale = maximum(abs(b.real), abs(b.imaginary));
  const Complex unit{b.real / scale, b.imaginary / scale};
  const Value norm = unit.real * unit.real + unit.imaginary * unit.imaginary;
  const auto [real, imaginary] = a * conjugate(unit);
  return select(is_zero(b), {a.real / scale, a.imaginary / scale}, {real / norm / scale, imaginary / norm / scale});
}

Value abs(const Complex& z) {
  const Value larger = maximum(abs(z.real), abs(z.imaginary));
  const Value ratio = minimum(abs(z.real), abs(z.imaginary)) / larger;
  return select(equal(larger, 0) | equal(larger, INFINITY), larger, larger * sqrt(1 + ratio * ratio));
}

Complex sqrt(const Complex& z) {
  const Value major = sqrt(abs(z) * 0.5 + abs(z.real) * 0.5);
  const Value minor = select(is_zero(z), 0, abs(z.imaginary) / (2 * major));
  const Value height = select(z.real < 0, major, minor);
  return {select(z.real < 0, minor, major), select(atan2(z.imaginary, -1) < 0, -height, height)};
}

Complex exp(const Complex& z) {
  const Value length = exp(z.real);
  return {length * cos(z.imaginary), select(equal(z.imaginary, 0), z.imaginary, length * sin(z.imaginary))};
}

Complex log(const Complex& z) { return {log(abs(z)), atan2(z.imaginary, z.real)}; }

Complex power(const Complex& base, const Complex& exponent) {
  const Complex of_zero{cast(is_zero(exponent), base.real.dtype()), scalar_like(base.real, 0)};
  const Value is_plain = is_zero(exponent) | (is_zero(base) & (exponent.real > 0));
  return select(is_plain, of_zero, exp(exponent * log(base)));
}

Complex sin(const Complex& z) { return {sin(z.real) * cosh(z.imaginary), cos(z.real) * sinh(z.imaginary)}; }
Complex cos(const Complex& z) { return {cos(z.real) * cosh(z.imaginary), -sin(z.real) * sinh(z.imaginary)}; }

Complex tanh(const Complex& z) {
  const Value x = clamp(z.real, -40, 40);  // beyond which the result is 1 or -1 even in f64
  const Value cosine = cos(z.imaginary);
  const Value divisor = sinh(x) * sinh(x) + cosine * cosine;
  return {sinh(x) * cosh(x) / divisor, sin(z.imaginary) * cosine / divisor};
}

}  // namespace pumice
