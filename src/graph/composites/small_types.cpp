// Conversions to and from the small element types, which no primitive computes on.
#include "graph/composites/small_types.hpp"

#include <cmath>

#include "graph/composites/bits.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/quantization.hpp"

namespace pumice {
namespace {

constexpr int kF32FractionBits = 23;
constexpr int kF32Bias = 127;

Value magnitude_bits(Value x) { return bitcast(x, DType::kI32) & INT32_MAX; }

// To f32, such that a second rounding is like the only one: it truncates, and sets the last bit if anything was lost.
Value rounded_to_odd(Value x) {
  if (x.dtype() != DType::kF64) return cast(x, DType::kF32);
  constexpr int kLost = (1 << (52 - kF32FractionBits)) - 1;
  const Value bits = bitcast(x, DType::kI64);
  return cast(bitcast((bits | ((bits & kLost) + kLost)) & ~kLost, DType::kF64), DType::kF32);
}

// These two take f32, and give the code as i32.

Value encode_power_of_two(Value x, Narrowing narrowing) {
  using enum Narrowing::Direction;
  constexpr int kLeast = 1 << (kF32FractionBits - 1);  // the bits of 2^-127, and also half of a step
  constexpr int kWholeStep = 2 * kLeast - 1;
  constexpr int kNan = UINT8_MAX;
  const int push = narrowing.direction == kUp ? kWholeStep : (narrowing.direction == kNearest ? kLeast : 0);
  const Value bits = magnitude_bits(x);
  Value code = minimum(shifted_right(bits + push, kF32FractionBits), narrowing.saturates ? kNan - 1 : kNan);
  code = select(bits <= kLeast + ((kWholeStep - push) >> 1), 0, code);
  return select(narrowing.saturates ? is_nan(x) : is_nan(x) | (bits < kLeast), kNan, code);
}

Value encode_float(Value x, DType dtype, bool saturates) {
  using enum SmallType::Specials;
  const SmallType& type = small_type(dtype);
  const int dropped = kF32FractionBits - type.fraction_bits;
  const int sign = 1 << (type.bits - 1);
  const Value bits = magnitude_bits(x);
  const Value rounded = shifted_right(bits + ((1 << (dropped - 1)) - 1) + (shifted_right(bits, dropped) & 1), dropped);
  const Value subnormal = cast(round(abs(x) * std::ldexp(1, type.exponent_bias - 1 + type.fraction_bits)), DType::kI32);
  Value code = select(abs(x) < std::ldexp(1, 1 - type.exponent_bias), subnormal,
                      rounded - ((kF32Bias - type.exponent_bias) << type.fraction_bits));
  // The code after the largest number's is infinite or NaN.
  code = minimum(code, nearest_code(dtype, type.largest) + (saturates || type.specials == kNone ? 0 : 1));
  const Value is_negative = bitcast(x, DType::kI32) < 0;
  code = select(type.specials == kNanForMinusZero ? is_negative & (code > 0) : is_negative, code | sign, code);
  return select(is_nan(x), nearest_code(dtype, NAN), code);
}

}  // namespace

Value held(Value x) {
  if (!is_small(x.dtype())) return x;
  const SmallType& type = small_type(x.dtype());
  if (const auto* constant = x.as<op::Constant>(); constant && constant->value.packed()) {
    return quantized_constant(x.builder(),
                              {x.dtype(), constant->value.shape(), *constant->value.packed(), {}, type.held});
  }
  std::vector<double> numbers(type.mask() + 1);
  for (unsigned code = 0; code < numbers.size(); ++code) numbers[code] = value_of_code(x.dtype(), code);
  const Value table = x.builder().constant(Literal::of_reals(type.held, {std::ssize(numbers)}, numbers));
  return gather(table, cast(bitcast(x, DType::kU8), DType::kI32) & type.mask(), 0, op::Gather::Bounds::kClamped);
}

Value convert(Value x, DType dtype, Narrowing narrowing) {
  if (x.dtype() == dtype) return x;
  x = held(x);
  if (!is_small(dtype)) return cast(x, dtype);
  const auto code = [&] {
    if (dtype == DType::kF8E8M0) return encode_power_of_two(rounded_to_odd(x), narrowing);
    if (is_float(held_type(dtype))) return encode_float(rounded_to_odd(x), dtype, narrowing.saturates);
    return cast(is_float(x.dtype()) ? round(widen(x)) : x, DType::kI32) & small_type(dtype).mask();
  };
  return bitcast(cast(code(), DType::kU8), dtype);
}

}  // namespace pumice
