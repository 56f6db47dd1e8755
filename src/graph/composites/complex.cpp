// Complex arithmetic on pairs of real tensors. Values at zeros and infinities are those of Annex G of the C standard,
// and the inverse functions use the formulas of Kahan's "Branch Cuts for Complex Elementary Functions".
#include "graph/composites/complex.hpp"

#include <cmath>
#include <numbers>

#include "graph/composites/bits.hpp"
#include "graph/composites/math.hpp"

namespace pumice {
namespace {

// Beside a magnitude above this, 1 is lost in z^2 + 1 even in f64.
constexpr double kFarFromOne = 1e9;

Value is_infinite(Value x) { return equal(abs(x), INFINITY); }
Value is_infinite(const Complex& z) { return is_infinite(z.real) | is_infinite(z.imaginary); }
Value is_zero(const Complex& z) { return equal(z.real, 0) & equal(z.imaginary, 0); }
Value is_far_from_one(const Complex& z) { return (abs(z.real) > kFarFromOne) | (abs(z.imaginary) > kFarFromOne); }
Value larger_part(const Complex& z) { return maximum(abs(z.real), abs(z.imaginary)); }
Value smaller_part(const Complex& z) { return minimum(abs(z.real), abs(z.imaginary)); }

Complex times_i(const Complex& z) { return {-z.imaginary, z.real}; }
Complex over_i(const Complex& z) { return {z.imaginary, -z.real}; }
Complex constant_like(const Complex& z, double real) { return {scalar_like(z.real, real), scalar_like(z.real, 0)}; }

// Of an infinite number: each infinite part as 1 or -1, and any other as a zero.
Complex infinite_direction(const Complex& z) {
  const auto direction = [](Value x) { return copy_sign(cast(is_infinite(x), x.dtype()), x); };
  return {direction(z.real), direction(z.imaginary)};
}

// Times a power of four that brings the largest and the smallest numbers closer to 1, which is given too.
std::pair<Complex, Value> moderated(const Complex& z) {
  const Value larger = larger_part(z);
  const Value factor = select(larger > 0x1p60, 0x1p-32, select(larger < 0x1p-60, 0x1p60, scalar_like(larger, 1)));
  return {{z.real * factor, z.imaginary * factor}, factor};
}

// Above this, exp(-x) is lost beside exp(x), and the latter may overflow although its product with a sine does not.
constexpr double kLargeExponent = 40;

// exp(x) * factor. A zero stays a zero, even beside an infinity or a NaN.
Value times_exp(Value x, Value factor) {
  const Value is_large = x > kLargeExponent;
  const Value growth = exp(select(is_large, x * 0.5, x));
  return select(equal(factor, 0), factor, factor * growth * select(is_large, growth, 1));
}

// cosh(x) * factor and sinh(x) * factor, likewise.
Value times_cosh(Value x, Value factor) {
  return select(abs(x) <= kLargeExponent, cosh(x) * factor, times_exp(abs(x), factor * 0.5));
}
Value times_sinh(Value x, Value factor) {
  const Value signed_factor = select(sign_bit(x), -factor, factor);
  const Value product =
      select(abs(x) <= kLargeExponent, sinh(abs(x)) * signed_factor, times_exp(abs(x), signed_factor * 0.5));
  return select(equal(x, 0) & is_nan(factor), x, product);
}

// An infinite x with no angle to it still has an infinite result.
Value infinite_if_undefined(Value x, Value part) { return select(equal(x, INFINITY) & is_nan(part), x, part); }

Value log_of_magnitude(const Complex& z) {
  const Value larger = larger_part(z);
  const Value smaller = smaller_part(z);
  const Value is_near_circle = (larger > 0.5) & (larger < 2);
  const Value ratio = select(equal(larger, 0), 0, smaller / larger);
  const Value excess = select(is_near_circle, (larger - 1) * (larger + 1) + smaller * smaller, ratio * ratio);
  return select(is_infinite(z), INFINITY, select(is_near_circle, 0, log(larger)) + log1p(excess) * 0.5);
}

// With these, asin(z) is atan2(x, cosine) + i height, and acos(z) is atan2(cosine, x) - i height.
struct ArcParts {
  Value cosine;
  Value height;
};

ArcParts arc_parts(const Complex& z) {
  const Value x = abs(z.real);
  const Value y = abs(z.imaginary);
  const Complex below = sqrt(Complex{1 - x, y});
  const Complex above = sqrt(Complex{1 + x, y});
  const Value cosine = below.real * above.real + below.imaginary * above.imaginary;
  const Value height = asinh(below.real * above.imaginary + below.imaginary * above.real);
  const Value is_far = is_far_from_one(z);
  return {select(is_far, y, cosine),
          copy_sign(select(is_far, log_of_magnitude(z) + std::numbers::ln2, height), z.imaginary)};
}

}  // namespace

Complex operator*(const Complex& a, const Complex& b) {
  return {a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real};
}

Complex select(Value condition, const Complex& a, const Complex& b) {
  return {select(condition, a.real, b.real), select(condition, a.imaginary, b.imaginary)};
}

Complex operator/(const Complex& a, const Complex& b) {
  const Value scale = select(is_infinite(b), INFINITY, larger_part(b));
  const Complex unit = select(is_infinite(b), infinite_direction(b), {b.real / scale, b.imaginary / scale});
  const Value norm = unit.real * unit.real + unit.imaginary * unit.imaginary;
  const Complex weights{unit.real / norm, -unit.imaginary / norm};
  const auto [real, imaginary] = a * weights;
  const Complex quotient{real / scale, imaginary / scale};

  // An infinity over a finite number is infinite, and so is anything but zero over zero.
  const Complex direction = select(is_zero(b), a, infinite_direction(a) * weights);
  const Value infinity = select(is_zero(b), 1 / b.real, INFINITY);
  const Value is_lost = is_zero(b) | (is_nan(quotient.real) & is_nan(quotient.imaginary) & ~is_infinite(b));
  return select(is_lost, {direction.real * infinity, direction.imaginary * infinity}, quotient);
}

Complex reciprocal(const Complex& z) { return constant_like(z, 1) / z; }

Value abs(const Complex& z) {
  const Value larger = larger_part(z);
  const Value ratio = smaller_part(z) / larger;
  return select(is_infinite(z), INFINITY, select(equal(larger, 0), larger, larger * sqrt(1 + ratio * ratio)));
}

Complex sign(const Complex& z) {
  const Complex moderate = moderated(z).first;
  const Value length = abs(moderate);
  return select(is_zero(z), z, Complex{moderate.real / length, moderate.imaginary / length});
}

Complex sqrt(const Complex& z) {
  const auto [moderate, factor] = moderated(z);
  const Value major = select(is_infinite(z), INFINITY, sqrt((abs(moderate) + abs(moderate.real)) * 0.5) / sqrt(factor));
  const Value height = abs(z.imaginary);
  const Value minor = select(is_infinite(height) | is_zero(z), height, height / (2 * major));
  return {select(z.real < 0, minor, major), copy_sign(select(z.real < 0, major, minor), z.imaginary)};
}

Complex exp(const Complex& z) {
  const auto [x, y] = z;
  const Value angle = select(equal(x, -INFINITY) & ~(abs(y) < INFINITY), 0, y);
  return {infinite_if_undefined(x, times_exp(x, cos(angle))), times_exp(x, sin(angle))};
}

// cos y - 1 is -2 sin^2 (y / 2), which does not cancel.
Complex expm1(const Complex& z) {
  const auto [x, y] = z;
  const Complex whole = exp(z);
  const Value half_sine = sin(y * 0.5);
  return {select(abs(x) < 1, expm1(x) * cos(y) - 2 * half_sine * half_sine, whole.real - 1), whole.imaginary};
}

Complex log(const Complex& z) { return {log_of_magnitude(z), atan2(z.imaginary, z.real)}; }

Complex log1p(const Complex& z) {
  const auto [x, y] = z;
  const Complex whole = log(Complex{x + 1, y});
  return {select(larger_part(z) < 0.5, log1p(x * (x + 2) + y * y) * 0.5, whole.real), whole.imaginary};
}

Complex power(const Complex& base, const Complex& exponent) {
  const Complex logarithm = log(base);
  // A zero in the exponent takes no part, even beside the infinite logarithm of 0 or infinity.
  const auto times = [](Value factor, Value x) { return select(equal(factor, 0), 0, factor * x); };
  const Complex product{times(exponent.real, logarithm.real) - times(exponent.imaginary, logarithm.imaginary),
                        times(exponent.real, logarithm.imaginary) + times(exponent.imaginary, logarithm.real)};
  return select(is_zero(logarithm), constant_like(base, 1), exp(product));
}

Complex logistic(const Complex& z) {
  const Complex small = exp(select(z.real < 0, z, -z));
  return select(z.real < 0, small, constant_like(z, 1)) / Complex{small.real + 1, small.imaginary};
}

Complex sinh(const Complex& z) {
  const auto [x, y] = z;
  return {infinite_if_undefined(abs(x), times_sinh(x, cos(y))), times_cosh(x, sin(y))};
}

Complex cosh(const Complex& z) {
  const auto [x, y] = z;
  return {infinite_if_undefined(abs(x), times_cosh(x, cos(y))), times_sinh(x, sin(y))};
}

Complex tanh(const Complex& z) {
  const auto [x, y] = z;
  const Value angle = select(is_infinite(x) & ~(abs(y) < INFINITY), 0, y);
  const Value cosine = cos(angle);
  const Value divisor = sinh(x) * sinh(x) + cosine * cosine;
  const Value is_large = abs(x) > kLargeExponent;
  const Value real = select(is_large, sign(x) + 0 * angle, sinh(x) * cosh(x) / divisor);
  const Value imaginary = sin(angle) * cosine * select(is_large, 4 * exp(-2 * abs(x)), 1 / divisor);
  return {select(equal(x, 0), x, real), select(equal(y, 0), y, imaginary)};
}

Complex sin(const Complex& z) { return over_i(sinh(times_i(z))); }
Complex cos(const Complex& z) { return cosh(times_i(z)); }
Complex tan(const Complex& z) { return over_i(tanh(times_i(z))); }

Complex asin(const Complex& z) {
  const auto [cosine, height] = arc_parts(z);
  return {select(equal(z.real, 0), z.real, atan2(z.real, cosine)), height};
}

Complex acos(const Complex& z) {
  const auto [cosine, height] = arc_parts(z);
  return {select(equal(z.real, 0), std::numbers::pi / 2, atan2(cosine, z.real)), -height};
}

Complex asinh(const Complex& z) { return over_i(asin(times_i(z))); }

Complex acosh(const Complex& z) {
  const auto [angle, height] = acos(z);
  return {abs(height), copy_sign(angle, z.imaginary)};
}

Complex atanh(const Complex& z) {
  const Value x = abs(z.real);
  const Value y = abs(z.imaginary);
  const Value distance = abs(Complex{1 - x, y});
  const Value close = select(distance < 1 / kFarFromOne, (std::numbers::ln2 - log(distance)) * 0.5,
                             log1p(4 * x / (distance * distance)) * 0.25);
  const Value is_far = is_far_from_one(z);
  const Complex inverse = select(is_infinite(z), constant_like(z, 0), reciprocal({x, y}));
  const Value real = select(equal(x, 0), 0, select(is_far, inverse.real, close));
  const Value angle = select(is_far & ~is_nan(y), std::numbers::pi / 2 + inverse.imaginary,
                             atan2(2 * y, (1 - x) * (1 + x) - y * y) * 0.5);
  return {copy_sign(real, z.real), copy_sign(angle, z.imaginary)};
}

Complex atan(const Complex& z) { return over_i(atanh(times_i(z))); }

Complex atan2(const Complex& y, const Complex& x) { return over_i(log((x + times_i(y)) / sqrt(x * x + y * y))); }

}  // namespace pumice
