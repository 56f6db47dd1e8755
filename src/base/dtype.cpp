// Facts about element types, and conversions of single elements.
#include "base/dtype.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/half.hpp"
#include "base/small_types.hpp"

namespace pumice {
namespace {

static_assert(std::endian::native == std::endian::little, "elements are stored little-endian");

struct Facts {
  std::string_view name;
  size_t bytes;
};

// In the order of DType.
constexpr auto kFacts = std::to_array<Facts>({
    {"bool", 1},     {"i8", 1},         {"i16", 2},    {"i32", 4},        {"i64", 8},    {"u8", 1},
    {"u16", 2},      {"u32", 4},        {"u64", 8},    {"f16", 2},        {"bf16", 2},   {"f32", 4},
    {"f64", 8},      {"i2", 1},         {"i4", 1},     {"u2", 1},         {"u4", 1},     {"f4e2m1", 1},
    {"f8e4m3fn", 1}, {"f8e4m3fnuz", 1}, {"f8e5m2", 1}, {"f8e5m2fnuz", 1}, {"f8e8m0", 1},
});

constexpr double kInfinity = std::numeric_limits<double>::infinity();

size_t unused_bits(DType dtype) { return 64 - 8 * size_of(dtype); }

}  // namespace

std::string_view name_of(DType dtype) { return kFacts.at(static_cast<size_t>(dtype)).name; }
size_t size_of(DType dtype) { return kFacts.at(static_cast<size_t>(dtype)).bytes; }

float f16_to_f32(uint16_t bits) { return static_cast<float>(std::bit_cast<Half>(bits)); }
uint16_t f32_to_f16(float value) { return std::bit_cast<uint16_t>(static_cast<Half>(value)); }
float bf16_to_f32(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t f32_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return static_cast<uint16_t>(bits >> 16 | 0x40);  // rounding could carry it to infinity
  return static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || std::isnan(value)) return nearest;
  const uint32_t truncated = std::bit_cast<uint32_t>(nearest) - (std::abs(nearest) > std::abs(value) ? 1 : 0);
  return std::bit_cast<float>(truncated | 1);
}

Scalar::Scalar(DType dtype, uint64_t bits) : dtype_(dtype), bits_(bits << unused_bits(dtype) >> unused_bits(dtype)) {}

Scalar Scalar::of_real(DType dtype, double value) {
  switch (dtype) {
    case DType::kBool:
      return {dtype, value != 0 ? 1U : 0U};
    case DType::kF16:
      return {dtype, f32_to_f16(round_to_odd(value))};
    case DType::kBF16:
      return {dtype, f32_to_bf16(round_to_odd(value))};
    case DType::kF32:
      return {dtype, std::bit_cast<uint32_t>(static_cast<float>(value))};
    case DType::kF64:
      return {dtype, std::bit_cast<uint64_t>(value)};
    default:
      if (is_small(dtype)) return {dtype, nearest_code(dtype, value)};
      if (std::isnan(value)) return {dtype, 0};
      if (value <= lowest(dtype).real()) return lowest(dtype);
      if (value >= highest(dtype).real()) return highest(dtype);
      return {dtype, value < 0 ? static_cast<uint64_t>(static_cast<int64_t>(value)) : static_cast<uint64_t>(value)};
  }
}

Scalar Scalar::of_integer(DType dtype, int64_t value) {
  return is_integer(dtype) ? Scalar(dtype, static_cast<uint64_t>(value)) : of_real(dtype, static_cast<double>(value));
}

Scalar Scalar::load(DType dtype, const std::byte* address) {
  uint64_t bits = 0;
  std::memcpy(&bits, address, size_of(dtype));
  return {dtype, bits};
}

Scalar Scalar::lowest(DType dtype) {
  if (is_float(dtype) || is_small(dtype)) return of_real(dtype, -kInfinity);
  return {dtype, is_signed_integer(dtype) ? ~highest(dtype).bits_ : 0};
}

Scalar Scalar::highest(DType dtype) {
  if (!is_integer(dtype)) return of_real(dtype, kInfinity);
  return {dtype, ~uint64_t{0} >> (unused_bits(dtype) + (is_signed_integer(dtype) ? 1 : 0))};
}

double Scalar::real() const {
  switch (dtype_) {
    case DType::kF16:
      return f16_to_f32(static_cast<uint16_t>(bits_));
    case DType::kBF16:
      return bf16_to_f32(static_cast<uint16_t>(bits_));
    case DType::kF32:
      return std::bit_cast<float>(static_cast<uint32_t>(bits_));
    case DType::kF64:
      return std::bit_cast<double>(bits_);
    default:
      if (is_small(dtype_)) return value_of_code(dtype_, bits_);
      return is_signed_integer(dtype_) ? static_cast<double>(integer()) : static_cast<double>(bits_);
  }
}

int64_t Scalar::integer() const {
  if (is_float(dtype_) || is_small(dtype_)) return of_real(DType::kI64, real()).integer();
  if (!is_signed_integer(dtype_)) return static_cast<int64_t>(bits_);
  return static_cast<int64_t>(bits_ << unused_bits(dtype_)) >> unused_bits(dtype_);
}

void Scalar::store(std::byte* address) const { std::memcpy(address, &bits_, size_of(dtype_)); }

}  // namespace pumice
