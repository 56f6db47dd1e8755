// Complex numbers, and Fourier transforms.
#include <algorithm>

#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "formats/stablehlo/operators/contractions.hpp"
#include "graph/composites/fourier.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::stablehlo {
namespace {

Results convert(const OperationCall& call) {
  const auto [real, imaginary] = call.complex(0);
  const Type& type = call.result_type();
  if (type.is_complex()) return Complex{cast(real, type.dtype), cast(imaginary, type.dtype)};
  return cast(real, type.dtype);
}

// Complex numbers are ordered by their real parts, and then by their imaginary ones.
Value is_less(const Complex& a, const Complex& b) {
  return (a.real < b.real) | (equal(a.real, b.real) & (a.imaginary < b.imaginary));
}

Results compare(const OperationCall& call) {
  const Complex a = call.complex(0);
  const Complex b = call.complex(1);
  const std::string_view direction = call.word("comparison_direction");
  const Value same = equal(a.real, b.real) & equal(a.imaginary, b.imaginary);
  if (direction == "EQ" || direction == "NE") return direction == "EQ" ? same : ~same;
  if (direction == "LT" || direction == "LE") return direction == "LT" ? is_less(a, b) : is_less(a, b) | same;
  if (direction == "GT" || direction == "GE") return direction == "GT" ? is_less(b, a) : is_less(b, a) | same;
  fail<ModelError>("{:?} is no direction of comparison", direction);
}

Results extreme(const OperationCall& call, bool greatest) {
  const Complex a = call.complex(0);
  const Complex b = call.complex(1);
  return select(greatest ? is_less(a, b) : is_less(b, a), b, a);
}

Results direction_of(const OperationCall& call) {
  const Complex z = call.complex(0);
  const Value length = abs(z);
  return select(equal(length, 0), z, Complex{z.real / length, z.imaginary / length});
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

Complex one_like(const Complex& z) { return {scalar_like(z.real, 1), scalar_like(z.real, 0)}; }

// e^z - 1, with cos y - 1 as -2 sin^2 (y / 2), which does not cancel.
Results exp_minus_one(const OperationCall& call) {
  const auto [x, y] = call.complex(0);
  const Value half_sine = sin(y * 0.5);
  return Complex{expm1(x) * cos(y) - 2 * half_sine * half_sine, exp(x) * sin(y)};
}

Results log_plus_one(const OperationCall& call) {
  const Complex z = call.complex(0);
  const auto [x, y] = z;
  const Complex far = log(z + one_like(z));
  return Complex{select(abs(z) < 0.5, log1p(x * (x + 2) + y * y) * 0.5, far.real), far.imaginary};
}

Complex times_i(const Complex& z) { return {-z.imaginary, z.real}; }

constexpr int kPlain = Operator::kElementwise;

constexpr auto kOperators = std::to_array<Operator>({
    {"complex", [](const OperationCall& call) -> Results { return Complex{call[0], call[1]}; }, kPlain},
    {"real", [](const OperationCall& call) -> Results { return call.complex(0).real; }, kPlain},
    {"imag", [](const OperationCall& call) -> Results { return call.complex(0).imaginary; }, kPlain},
    {"chlo.conj",
     [](const OperationCall& call) -> Results {
       return call.operand_type(0).is_complex() ? Results(conjugate(call.complex(0))) : call[0];
     },
     kPlain},
    {"convert", convert, kPlain},
    {"compare", compare, kPlain},
    {"maximum", [](const OperationCall& call) { return extreme(call, true); }, kPlain},
    {"minimum", [](const OperationCall& call) { return extreme(call, false); }, kPlain},
    {"abs", [](const OperationCall& call) -> Results { return abs(call.complex(0)); }, kPlain},
    {"sign", direction_of, kPlain},
    {"multiply", [](const OperationCall& call) -> Results { return call.complex(0) * call.complex(1); }, kPlain},
    {"chlo.square", [](const OperationCall& call) -> Results { return call.complex(0) * call.complex(0); }, kPlain},
    {"divide", [](const OperationCall& call) -> Results { return call.complex(0) / call.complex(1); }, kPlain},
    {"power", [](const OperationCall& call) -> Results { return power(call.complex(0), call.complex(1)); }, kPlain},
    {"sqrt", [](const OperationCall& call) -> Results { return sqrt(call.complex(0)); }, kPlain},
    {"rsqrt", [](const OperationCall& call) -> Results { return one_like(call.complex(0)) / sqrt(call.complex(0)); },
     kPlain},
    {"exponential", [](const OperationCall& call) -> Results { return exp(call.complex(0)); }, kPlain},
    {"exponential_minus_one", exp_minus_one, kPlain},
    {"log", [](const OperationCall& call) -> Results { return log(call.complex(0)); }, kPlain},
    {"log_plus_one", log_plus_one, kPlain},
    {"sine", [](const OperationCall& call) -> Results { return sin(call.complex(0)); }, kPlain},
    {"cosine", [](const OperationCall& call) -> Results { return cos(call.complex(0)); }, kPlain},
    {"tanh", [](const OperationCall& call) -> Results { return tanh(call.complex(0)); }, kPlain},
    {"tan", [](const OperationCall& call) -> Results { return times_i(tanh(times_i(-call.complex(0)))); }, kPlain},
    {"dot_general", [](const OperationCall& call) { return bilinear(call, dot); }},
    {"dot", [](const OperationCall& call) { return bilinear(call, dot); }},
    {"convolution", [](const OperationCall& call) { return bilinear(call, convolve); }},
    {"fft", transform},
});

}  // namespace

std::span<const Operator> complex_operators() { return kOperators; }

}  // namespace pumice::stablehlo
