// Complex numbers, and Fourier transforms.
#include <algorithm>

#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "formats/stablehlo/operators/contractions.hpp"
#include "formats/stablehlo/operators/elementwise.hpp"
#include "graph/composites/fourier.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::stablehlo {
namespace {

using ComplexPair = std::pair<Complex, Complex>;

ComplexPair complex_pair_of(const OperationCall& call) {
  require<ModelError>(call.operand_type(0).is_complex() && call.operand_type(1).is_complex(),
                      "{} and {} must have one type", call.operand_type(0), call.operand_type(1));
  const auto [a, c] = pair_of(call.on_part(0));
  const auto [b, d] = pair_of(call.on_part(1));
  return {{a, b}, {c, d}};
}

template <Complex (*kFunction)(const Complex&)>
Results unary(const OperationCall& call) {
  return kFunction(call.complex(0));
}

template <Complex (*kFunction)(const Complex&, const Complex&)>
Results of_pair(const OperationCall& call) {
  const auto [a, b] = complex_pair_of(call);
  return kFunction(a, b);
}

Results join(const OperationCall& call) {
  const auto [real, imaginary] = pair_of(call);
  const Shape shape = broadcast_shapes(call.builder(), real.shape(), imaginary.shape());
  return Complex{broadcast_to(real, shape), broadcast_to(imaginary, shape)};
}

Results convert(const OperationCall& call) {
  const auto [real, imaginary] = call.complex(0);
  const Type& type = call.result_type();
  if (type.is_complex()) return Complex{cast(real, type.dtype), cast(imaginary, type.dtype)};
  return cast(real, type.dtype);
}

// In memory, each real part comes just before its imaginary one.
Results reinterpret_parts(const OperationCall& call) {
  const auto [real, imaginary] = call.complex(0);
  require<ModelError>(call.operand_type(0).is_complex() && call.result_type().is_complex(),
                      "the operand and the result must both be complex, or neither");
  if (real.dtype() == call.result_type().dtype) return Complex{real, imaginary};
  const Value parts = reinterpret(call, stack({real, imaginary}, real.rank()));
  return Complex{take(parts, -1, 0), take(parts, -1, 1)};
}

// Complex numbers are ordered by their real parts, and then by their imaginary ones.
Value is_less(const Complex& a, const Complex& b) {
  return (a.real < b.real) | (equal(a.real, b.real) & (a.imaginary < b.imaginary));
}

Results compare(const OperationCall& call) {
  const auto [a, b] = complex_pair_of(call);
  const std::string_view direction = call.word("comparison_direction");
  const Value same = equal(a.real, b.real) & equal(a.imaginary, b.imaginary);
  if (direction == "EQ" || direction == "NE") return direction == "EQ" ? same : ~same;
  if (direction == "LT" || direction == "LE") return direction == "LT" ? is_less(a, b) : is_less(a, b) | same;
  if (direction == "GT" || direction == "GE") return direction == "GT" ? is_less(b, a) : is_less(b, a) | same;
  fail<ModelError>("{:?} is no direction of comparison", direction);
}

Complex greater_of(const Complex& a, const Complex& b) { return select(is_less(a, b), b, a); }
Complex lesser_of(const Complex& a, const Complex& b) { return select(is_less(b, a), b, a); }
Complex square(const Complex& z) { return {(z.real - z.imaginary) * (z.real + z.imaginary), 2 * z.real * z.imaginary}; }
Complex reciprocal_root(const Complex& z) { return reciprocal(sqrt(z)); }

Complex cube_root(const Complex& z) {
  const auto [length, angle] = log(z);
  return exp(Complex{length / 3, angle / 3});
}

Results bilinear(const OperationCall& call, Value (*product)(const OperationCall&, Value, Value)) {
  const auto [a, b] = call.complex(0);
  const auto [c, d] = call.complex(1);
  return Complex{product(call, a, c) - product(call, b, d), product(call, a, d) + product(call, b, c)};
}

Results transform(const OperationCall& call) {
  const std::string_view kind = call.word("fft_type");
  const Integers lengths = call.integers("fft_length");
  Complex z = call.complex(0);
  require_float(z.real);
  const int first = z.real.rank() - static_cast<int>(lengths.size());
  const int last = z.real.rank() - 1;
  require<ModelError>(kind == "FFT" || kind == "IFFT" || kind == "RFFT" || kind == "IRFFT",
                      "{:?} is no kind of transform", kind);
  require<ModelError>(first >= 0 && first <= last && std::ranges::min(lengths) > 0, "the lengths do not suit {}",
                      z.real.type());
  Shape expected = to_shape(lengths);
  if (kind == "IRFFT") expected.back() = lengths.back() / 2 + 1;
  expected = joined(sizes_between(z.real, 0, first), expected);
  require<ModelError>(assume_shape(z.real, expected), "the lengths do not suit {}", z.real.type());
  z = {reshape(z.real, expected), reshape(z.imaginary, expected)};

  const bool is_inverse = kind.starts_with('I');
  if (kind == "RFFT") z = real_fourier_transform(z.real, last);
  for (int axis = first; axis < last + (kind.ends_with("RFFT") ? 0 : 1); ++axis)
    z = fourier_transform(z, axis, is_inverse);
  if (kind == "IRFFT") return inverse_real_fourier_transform(z, last, lengths.back());
  return z;
}

constexpr int kPlain = Operator::kElementwise;

constexpr auto kOperators = std::to_array<Operator>({
    {"complex", join, kPlain},
    {"real", [](const OperationCall& call) -> Results { return call.complex(0).real; }, kPlain},
    {"imag", [](const OperationCall& call) -> Results { return call.complex(0).imaginary; }, kPlain},
    {"chlo.conj",
     [](const OperationCall& call) -> Results {
       return call.operand_type(0).is_complex() ? Results(conjugate(call.complex(0))) : call[0];
     },
     kPlain},
    {"convert", convert, kPlain},
    {"bitcast_convert", reinterpret_parts, kPlain},
    {"compare", compare, kPlain},
    {"maximum", of_pair<greater_of>, kPlain},
    {"minimum", of_pair<lesser_of>, kPlain},
    {"clamp",
     [](const OperationCall& call) -> Results {
       return lesser_of(greater_of(call.complex(1), call.complex(0)), call.complex(2));
     },
     kPlain | Operator::kAnyShapes},
    {"abs", [](const OperationCall& call) -> Results { return abs(call.complex(0)); }, kPlain},
    {"multiply", of_pair<(operator*)>, kPlain},
    {"divide", of_pair<(operator/)>, kPlain},
    {"power", of_pair<power>, kPlain},
    {"atan2", of_pair<atan2>, kPlain},
    {"sign", unary<sign>, kPlain},
    {"sqrt", unary<sqrt>, kPlain},
    {"rsqrt", unary<reciprocal_root>, kPlain},
    {"cbrt", unary<cube_root>, kPlain},
    {"exponential", unary<exp>, kPlain},
    {"exponential_minus_one", unary<expm1>, kPlain},
    {"log", unary<log>, kPlain},
    {"log_plus_one", unary<log1p>, kPlain},
    {"logistic", unary<logistic>, kPlain},
    {"sine", unary<sin>, kPlain},
    {"cosine", unary<cos>, kPlain},
    {"tan", unary<tan>, kPlain},
    {"tanh", unary<tanh>, kPlain},
    {"@mhlo.tan", unary<tan>, kPlain},
    {"chlo.acos", unary<acos>, kPlain},
    {"chlo.acosh", unary<acosh>, kPlain},
    {"chlo.asin", unary<asin>, kPlain},
    {"chlo.asinh", unary<asinh>, kPlain},
    {"chlo.atan", unary<atan>, kPlain},
    {"chlo.atanh", unary<atanh>, kPlain},
    {"chlo.cosh", unary<cosh>, kPlain},
    {"chlo.sinh", unary<sinh>, kPlain},
    {"chlo.square", unary<square>, kPlain},
    {"chlo.tan", unary<tan>, kPlain},
    {"dot_general", [](const OperationCall& call) { return bilinear(call, dot); }},
    {"dot", [](const OperationCall& call) { return bilinear(call, dot); }},
    {"convolution", [](const OperationCall& call) { return bilinear(call, convolve); }},
    {"dynamic_conv", [](const OperationCall& call) { return bilinear(call, convolve); }},
    {"chlo.ragged_dot", [](const OperationCall& call) { return bilinear(call, ragged_dot); }},
    {"fft", transform},
});

}  // namespace

std::span<const Operator> complex_operators() { return kOperators; }

}  // namespace pumice::stablehlo
