// Complex numbers, and Fourier transforms.
#include <algorithm>

#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "formats/stablehlo/operators/products.hpp"
#include "graph/composites/fourier.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::stablehlo {
namespace {

Results convert(const Call& call) {
  const auto [real, imaginary] = call.complex(0);
  const Type& type = call.result_type();
  if (type.is_complex()) return Complex{cast(real, type.dtype), cast(imaginary, type.dtype)};
  return cast(real, type.dtype);
}

// Complex numbers are ordered by their real parts, and then by their imaginary ones.
Value is_less(const Complex& a, const Complex& b) {
  return (a.real < b.real) | (equal(a.real, b.real) & (a.imaginary < b.imaginary));
}

Results compare(const Call& call) {
  const Complex a = call.complex(0);
  const Complex b = call.complex(1);
  const std::string_view direction = call.word("comparison_direction");
  const Value same = equal(a.real, b.real) & equal(a.imaginary, b.imaginary);
  if (direction == "EQ" || direction == "NE") return direction == "EQ" ? same : ~same;
  if (direction == "LT" || direction == "LE") return direction == "LT" ? is_less(a, b) : is_less(a, b) | same;
  if (direction == "GT" || direction == "GE") return direction == "GT" ? is_less(b, a) : is_less(b, a) | same;
  fail<ModelError>("{:?} is no direction of comparison", direction);
}

Results extreme(const Call& call, bool greatest) {
  const Complex a = call.complex(0);
  const Complex b = call.complex(1);
  return select(greatest ? is_less(a, b) : is_less(b, a), b, a);
}

Results direction_of(const Call& call) {
  const Complex z = call.complex(0);
  const Value length = abs(z);
  return select(equal(length, 0), z, Complex{z.real / length, z.imaginary / length});
}

Results bilinear(const Call& call, Value (*product)(const Call&, Value, Value)) {
  const auto [a, b] = call.complex(0);
  const auto [c, d] = call.complex(1);
  return Complex{product(call, a, c) - product(call, b, d), product(call, a, d) + product(call, b, c)};
}

Results transform(const Call& call) {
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
  require<ModelError>(sizes_between(z.real, first, last + 1) == expected, "the lengths do not suit {}", z.real.type());

  const bool is_inverse = kind.starts_with('I');
  if (kind == "RFFT") z = real_fourier_transform(z.real, last);
  for (int axis = first; axis < last + (kind.ends_with("RFFT") ? 0 : 1); ++axis)
    z = fourier_transform(z, axis, is_inverse);
  if (kind == "IRFFT") return inverse_real_fourier_transform(z, last, lengths.back());
  return z;
}

Complex one_like(const Complex& z) { return {scalar_like(z.real, 1), scalar_like(z.real, 0)}; }

// e^z - 1, with cos y - 1 as -2 sin^2 (y / 2), which does not cancel.
Results exp_minus_one(const Call& call) {
  const auto [x, y] = call.complex(0);
  const Value half_sine = sin(y * 0.5);
  return Complex{expm1(x) * cos(y) - 2 * half_sine * half_sine, exp(x) * sin(y)};
}

Results log_plus_one(const Call& call) {
  const Complex z = call.complex(0);
  const auto [x, y] = z;
  const Complex far = log(z + one_like(z));
  return Complex{select(abs(z) < 0.5, log1p(x * (x + 2) + y * y) * 0.5, far.real), far.imaginary};
}

Complex times_i(const Complex& z) { return {-z.imaginary, z.real}; }

constexpr int kPlain = Operator::kElementwise;

constexpr auto kOperators = std::to_array<Operator>({
    {"complex", [](const Call& call) -> Results { return Complex{call[0], call[1]}; }, kPlain},
    {"real", [](const Call& call) -> Results { return call.complex(0).real; }, kPlain},
    {"imag", [](const Call& call) -> Results { return call.complex(0).imaginary; }, kPlain},
    {"chlo.conj",
     [](const Call& call) -> Results {
       return call.operand_type(0).is_complex() ? Results(conjugate(call.complex(0))) : call[0];
     },
     kPlain},
    {"convert", convert, kPlain},
    {"compare", compare, kPlain},
    {"maximum", [](const Call& call) { return extreme(call, true); }, kPlain},
    {"minimum", [](const Call& call) { return extreme(call, false); }, kPlain},
    {"abs", [](const Call& call) -> Results { return abs(call.complex(0)); }, kPlain},
    {"sign", direction_of, kPlain},
    {"multiply", [](const Call& call) -> Results { return call.complex(0) * call.complex(1); }, kPlain},
    {"chlo.square", [](const Call& call) -> Results { return call.complex(0) * call.complex(0); }, kPlain},
    {"divide", [](const Call& call) -> Results { return call.complex(0) / call.complex(1); }, kPlain},
    {"power", [](const Call& call) -> Results { return power(call.complex(0), call.complex(1)); }, kPlain},
    {"sqrt", [](const Call& call) -> Results { return sqrt(call.complex(0)); }, kPlain},
    {"rsqrt", [](const Call& call) -> Results { return one_like(call.complex(0)) / sqrt(call.complex(0)); }, kPlain},
    {"exponential", [](const Call& call) -> Results { return exp(call.complex(0)); }, kPlain},
    {"exponential_minus_one", exp_minus_one, kPlain},
    {"log", [](const Call& call) -> Results { return log(call.complex(0)); }, kPlain},
    {"log_plus_one", log_plus_one, kPlain},
    {"sine", [](const Call& call) -> Results { return sin(call.complex(0)); }, kPlain},
    {"cosine", [](const Call& call) -> Results { return cos(call.complex(0)); }, kPlain},
    {"tanh", [](const Call& call) -> Results { return tanh(call.complex(0)); }, kPlain},
    {"tan", [](const Call& call) -> Results { return times_i(tanh(times_i(-call.complex(0)))); }, kPlain},
    {"dot_general", [](const Call& call) { return bilinear(call, dot); }},
    {"dot", [](const Call& call) { return bilinear(call, dot); }},
    {"convolution", [](const Call& call) { return bilinear(call, convolve); }},
    {"fft", transform},
});

}  // namespace

std::span<const Operator> complex_operators() { return kOperators; }

}  // namespace pumice::stablehlo
