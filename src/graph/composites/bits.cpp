// Functions of the bits of a number.
#include "graph/composites/bits.hpp"

#include <bit>
#include <cmath>

#include "base/check.hpp"
#include "graph/composites/math.hpp"

namespace pumice {
namespace {

int width_of(Value x) { return static_cast<int>(8 * size_of(x.dtype())); }
Value unsigned_bits(Value x) { return bitcast(x, integer_of_width(x.dtype(), false)); }

// Exact for all 64 bits, as a double would not be.
Value pattern(Value like, uint64_t bits) {
  return like.builder().constant(Literal(Scalar::of_integer(like.dtype(), static_cast<int64_t>(bits))));
}

}  // namespace

DType integer_of_width(DType dtype, bool is_signed) {
  const DType narrowest = is_signed ? DType::kI8 : DType::kU8;
  return static_cast<DType>(static_cast<int>(narrowest) + std::countr_zero(size_of(dtype)));
}

// Neighbouring fields are added, each time twice as wide.
Value count_ones(Value x) {
  require<ModelError>(is_integer(x.dtype()), "the input is {}, but must hold integers", x.type());
  Value counts = unsigned_bits(x);
  for (int field = 1; field < width_of(x); field *= 2) {
    const Value every_other = pattern(counts, UINT64_MAX / ((uint64_t{1} << field) + 1));
    counts = (counts & every_other) + (shifted_right(counts, field) & every_other);
  }
  return cast(counts, x.dtype());
}

Value count_leading_zeros(Value x) {
  require<ModelError>(is_integer(x.dtype()), "the input is {}, but must hold integers", x.type());
  Value smeared = unsigned_bits(x);
  for (int distance = 1; distance < width_of(x); distance *= 2) smeared = smeared | shifted_right(smeared, distance);
  return cast(count_ones(~smeared), x.dtype());
}

// From the products of the halves, none of which overflows.
Value multiply_high(Value a, Value b) {
  require<ModelError>(is_integer(a.dtype()) && a.dtype() == b.dtype(), "{} and {} must hold integers of one type",
                      a.type(), b.type());
  const int half = width_of(a) / 2;
  const auto high = [&](Value x) { return shifted_right(x, half); };
  const auto low = [&](Value x) { return x & pattern(x, (uint64_t{1} << half) - 1); };
  const Value x = unsigned_bits(a);
  const Value y = unsigned_bits(b);
  const Value first = high(x) * low(y) + high(low(x) * low(y));
  const Value second = low(x) * high(y) + low(first);
  const Value product = cast(high(x) * high(y) + high(first) + high(second), a.dtype());
  return is_signed_integer(a.dtype()) ? product - select(a < 0, b, 0) - select(b < 0, a, 0) : product;
}

Value sign_bit(Value x) { return bitcast(x, integer_of_width(x.dtype(), true)) < 0; }

Value in_total_order(Value x) {
  const Value bits = bitcast(x, integer_of_width(x.dtype(), true));
  return select(bits < 0, bits ^ pattern(bits, UINT64_MAX >> (65 - width_of(x))), bits);
}

Value next_after(Value x, Value target) {
  require_float(x);
  const Value bits = unsigned_bits(x);
  const Value sign = pattern(bits, uint64_t{1} << (width_of(x) - 1));
  const Value is_zero = equal(bits & ~sign, 0);
  const Value rises = in_total_order(x) < in_total_order(target);
  const Value next =
      select(is_zero, (unsigned_bits(target) & sign) | 1, select(rises ^ (bits < sign), bits - 1, bits + 1));
  const Value stays = equal(bits, unsigned_bits(target)) | (is_zero & equal(unsigned_bits(target) & ~sign, 0));
  return select(is_nan(x) | is_nan(target), NAN, select(stays, target, bitcast(next, x.dtype())));
}

Value round_to_format(Value x, int64_t exponent_bits, int64_t fraction_bits) {
  const int own_fraction = x.dtype() == DType::kF64 ? 52 : 23;
  Value rounded = x;
  if (fraction_bits < own_fraction) {
    const auto dropped = static_cast<int>(own_fraction - fraction_bits);
    const Value bits = unsigned_bits(x);
    const Value bias = pattern(bits, (uint64_t{1} << (dropped - 1)) - 1) + (shifted_right(bits, dropped) & 1);
    rounded = bitcast((bits + bias) & pattern(bits, UINT64_MAX << dropped), x.dtype());
  }
  if (exponent_bits < width_of(x) - 1 - own_fraction) {
    const int limit = 1 << (exponent_bits - 1);
    rounded = select(abs(rounded) >= std::ldexp(1, limit), sign(x) * INFINITY,
                     select(abs(rounded) < std::ldexp(1, 2 - limit), x * 0, rounded));
  }
  // With no fraction, a format has no NaN, and its bits stand for infinity.
  return select(is_nan(x), fraction_bits > 0 ? x : scalar_like(x, INFINITY), rounded);
}

}  // namespace pumice
