// How elements are held: in memory as packed words, and in a kernel as values of 32 or 64 bits.
#include "gpu/kernels/elements.hpp"

#include <cmath>

#include "gpu/kernels/math.hpp"

namespace pumice::gpu {
namespace {

int bits_of(DType dtype) { return 8 * static_cast<int>(size_of(dtype)); }

// Adding a number 2^13 times larger pushes out the digits that f16 has no room for, and rounds as it does.
Expr round_to_f16(Expr x) {
  constexpr uint32_t kSmallestNormal = (127 - 14) << 23;
  constexpr double kRoundsToInfinity = 65520;
  const Expr pusher = bitcast(max(bitcast(x, Type::kU32) & 0x7F800000, kSmallestNormal) + (13 << 23), Type::kF32);
  return copy_sign(select(abs(x) >= kRoundsToInfinity, INFINITY, (abs(x) + pusher) - pusher), x);
}

// For devices whose own packing may truncate, flush, or turn an infinity into a NaN. Adding a half moves what f16
// keeps of a tiny number into the last bits.
Expr f16_bits(Expr x) {
  constexpr uint32_t kInfinity = 0x7C00;
  constexpr uint32_t kNan = 0x7E00;
  const Expr magnitude = bitcast(abs(x), Type::kU32);
  const Expr normal = (magnitude - ((127 - 15) << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  const Expr tiny = bitcast(abs(x) + 0.5, Type::kU32) - (126 << 23);
  const Expr number = select(magnitude < (127 - 14) << 23, tiny, min(normal, kInfinity));
  return select(magnitude > 0x7F800000, kNan, number) | ((bitcast(x, Type::kU32) >> 16) & 0x8000);
}

Expr round_to_bf16(Expr x) {
  const Expr bits = bitcast(x, Type::kU32);
  return bitcast(select(is_nan(x), 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000, Type::kF32);
}

// Clears the lowest `count` bits, and sets the next if any of them was set.
Expr fold_low_bits(Expr x, int count) {
  const Expr low = Kernel::of({x}).constant(x.type(), (uint64_t{1} << count) - 1);
  return (x | ((x & low) + low)) & ~low;
}

Expr decode_one(DType dtype, Expr word, int position) {
  const int bits = bits_of(dtype);
  if (dtype == DType::kF16) return unpack_half(word, position);
  if (dtype == DType::kBF16) return bitcast((word >> (16 * position)) << 16, Type::kF32);
  const Expr shifted = word >> (bits * position);
  return dtype == DType::kBool ? (shifted & 0xFF) != 0 : narrow(bitcast(shifted, value_type(dtype)), dtype);
}

// In the low bits, with zeros above.
Expr encode_one(DType dtype, Expr value) {
  if (dtype == DType::kBool) return select(value, 1, 0);
  if (dtype == DType::kF16) return f16_bits(value);
  if (dtype == DType::kBF16) return bitcast(round_to_bf16(value), Type::kU32) >> 16;
  const Expr word = bitcast(value, Type::kU32);
  return bits_of(dtype) < 32 ? word & ((1 << bits_of(dtype)) - 1) : word;
}

}  // namespace

Type value_type(DType dtype) {
  const bool is_wide = size_of(dtype) == 8;
  if (dtype == DType::kBool) return Type::kBool;
  if (pumice::is_float(dtype)) return is_wide ? Type::kF64 : Type::kF32;
  if (is_signed_integer(dtype)) return is_wide ? Type::kI64 : Type::kI32;
  return is_wide ? Type::kU64 : Type::kU32;
}

Expr constant(Kernel& k, Scalar scalar) {
  const Type type = value_type(scalar.dtype());
  if (is_half(scalar.dtype())) return k.value(scalar.real(), type);
  return k.constant(type, type == Type::kI32 ? static_cast<uint32_t>(scalar.integer()) : scalar.bits());
}

Expr decode_at(DType dtype, std::span<const Expr> words, size_t index) {
  if (size_of(dtype) == 8) {
    const Expr pair = Kernel::apply(Op::kCompose, {words[2 * index], words[2 * index + 1]}, Type::kU32x2);
    return bitcast(pair, value_type(dtype));
  }
  const size_t per_word = 4 / size_of(dtype);
  return decode_one(dtype, words[index / per_word], static_cast<int>(index % per_word));
}

std::vector<Expr> decode(DType dtype, std::span<const Expr> words, int count) {
  std::vector<Expr> values;
  values.reserve(count);
  for (int i = 0; i < count; ++i) values.push_back(decode_at(dtype, words, i));
  return values;
}

std::vector<Expr> encode(DType dtype, std::span<const Expr> values, const Target& target) {
  std::vector<Expr> words;
  for (size_t i = 0; i < values.size(); ++i) {
    const int shift = static_cast<int>(i) * bits_of(dtype) % 32;
    if (size_of(dtype) == 8) {
      const Expr pair = bitcast(values[i], Type::kU32x2);
      words.insert(words.end(), {extract(pair, 0), extract(pair, 1)});
    } else if (dtype == DType::kF16 && target.packs_halves()) {
      const Expr next = i + 1 < values.size() ? values[i + 1] : 0.0;
      if (shift == 0) words.push_back(Kernel::apply(Op::kPackHalves, {values[i], next}, Type::kU32));
    } else if (shift == 0) {
      words.push_back(encode_one(dtype, values[i]));
    } else {
      words.back() = words.back() | (encode_one(dtype, values[i]) << shift);
    }
  }
  return words;
}

// Adding just under half a unit and cutting off the rest rounds to nearest. Copying the last bit that is kept to the
// very last breaks ties to even. The addition is one of floats, which needs no special case for a NaN.
std::vector<Expr> encode_computed_bf16(std::span<const Expr> values) {
  constexpr double kAlmostHalfUnit = 0x7FFF * 0x1p-23;
  std::vector<Expr> words;
  for (size_t i = 0; i < values.size(); ++i) {
    const Expr bits = bitcast(values[i], Type::kU32);
    const Expr leading_bit = bitcast(bits & 0xFF800000, Type::kF32);
    const Expr sum = fma(leading_bit, kAlmostHalfUnit, bitcast(bits | ((bits >> 16) & 1), Type::kF32));
    if (i % 2 == 0) {
      words.push_back(bitcast(sum, Type::kU32) >> 16);
    } else {
      words.back() = words.back() | (bitcast(sum, Type::kU32) & 0xFFFF0000);
    }
  }
  return words;
}

Expr dot_halves(Expr a, Expr b, Expr sum, const Target& target) {
  if (target.dots.halves) return dot(Dot::kHalves, a, b, sum);
  for (const int half : {0, 1}) sum = fma(unpack_half(a, half), unpack_half(b, half), sum);
  return sum;
}

Expr narrow(Expr value, DType dtype) {
  if (dtype == DType::kF16) return round_to_f16(value);
  if (dtype == DType::kBF16) return round_to_bf16(value);
  if (!is_integer(dtype) || size_of(dtype) >= 4) return value;
  const int unused = 32 - bits_of(dtype);
  return (value << unused) >> unused;
}

Expr round_to_odd(Expr value) {
  if (value.type() == Type::kF32) return value;
  if (value.type() == Type::kF64) {
    constexpr int kExtraBits = 53 - 24;
    const Expr words = bitcast(value, Type::kU32x2);
    const Expr folded = fold_low_bits(extract(words, 0), kExtraBits);
    return convert(bitcast(Kernel::apply(Op::kCompose, {folded, extract(words, 1)}, Type::kU32x2), Type::kF64),
                   Type::kF32);
  }
  // Each step leaves an integer from 13 to 24 significant bits: more than bf16 has, and no more than f32.
  const Expr magnitude = abs(convert(value, Type::kF32));
  for (int length = 24; length < 8 * bytes_of(value.type()); length += 12)
    value = select(magnitude >= std::ldexp(1.0, length), fold_low_bits(value, length - 12), value);
  return convert(value, Type::kF32);
}

std::vector<Expr> saturate_to_f16(std::vector<Expr> values) {
  for (Expr& x : values) x = select(abs(x) < INFINITY, max(min(x, kLargestF16), -kLargestF16), x);
  return values;
}

}  // namespace pumice::gpu
