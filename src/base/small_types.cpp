// The element types of quantised models, which have eight bits or fewer.
#include "base/small_types.hpp"

#include <algorithm>
#include <array>
#include <cmath>

namespace pumice {
namespace {

using enum SmallType::Specials;

constexpr SmallType kSignedByte = {8, DType::kI8, -128, 127};
constexpr SmallType kUnsignedByte = {8, DType::kU8, 0, 255};

// In the order of DType.
constexpr auto kSmallTypes = std::to_array<SmallType>({
    {2, DType::kI8, -2, 1},
    {4, DType::kI8, -8, 7},
    {2, DType::kU8, 0, 3},
    {4, DType::kU8, 0, 15},
    {4, DType::kF32, -6, 6, 1, 1, kNone},
    {8, DType::kF32, -448, 448, 3, 7, kNanAtTheTop},
    {8, DType::kF32, -240, 240, 3, 8, kNanForMinusZero},
    {8, DType::kF32, -57344, 57344, 2, 15, kIeee},
    {8, DType::kF32, -57344, 57344, 2, 16, kNanForMinusZero},
    {8, DType::kF32, 0x1p-127, 0x1p127, 0, 127, kNanAtTheTop},
});

float signed_float(const SmallType& type, unsigned code) {
  const unsigned sign = 1U << (type.bits - 1);
  if (type.specials == kNanForMinusZero && code == sign) return NAN;
  const unsigned one = 1U << type.fraction_bits;
  const unsigned fraction = code % one;
  const auto exponent = static_cast<int>(code % sign / one);
  float size = std::ldexp(static_cast<float>(exponent == 0 ? 2 * fraction : one + fraction),
                          exponent - type.exponent_bias - type.fraction_bits);
  if (size > type.largest) size = type.specials == kIeee && fraction == 0 ? INFINITY : NAN;
  return code >= sign ? -size : size;
}

}  // namespace

const SmallType& small_type(DType dtype) {
  if (dtype == DType::kI8) return kSignedByte;
  if (dtype == DType::kU8) return kUnsignedByte;
  return kSmallTypes.at(static_cast<size_t>(dtype) - static_cast<size_t>(DType::kI2));
}

float value_of_code(DType dtype, unsigned code) {
  const SmallType& type = small_type(dtype);
  const auto number = static_cast<int>(code & type.mask());
  if (dtype == DType::kF8E8M0) return number == UINT8_MAX ? NAN : std::ldexp(1.0f, number - type.exponent_bias);
  if (is_float(type.held)) return signed_float(type, number);
  return static_cast<float>(number > type.largest ? number - (1 << type.bits) : number);
}

unsigned nearest_code(DType dtype, double value) {
  const SmallType& type = small_type(dtype);
  const auto distance = [&, wanted = std::clamp(value, type.lowest, type.largest)](unsigned code) {
    const double number = value_of_code(dtype, code);
    if (std::isnan(wanted) || std::isnan(number)) return std::isnan(wanted) == std::isnan(number) ? 0 : HUGE_VAL;
    return std::abs(number - wanted);
  };
  unsigned best = 0;
  for (unsigned code = 1; code <= type.mask(); ++code) {
    if (std::pair(distance(code), code % 2) < std::pair(distance(best), best % 2)) best = code;
  }
  return best;
}

}  // namespace pumice
