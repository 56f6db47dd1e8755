// Facts about element types, and conversions of single elements.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "pumice/dtype.hpp"

namespace pumice {

constexpr bool is_float(DType dtype) { return dtype >= DType::kF16 && dtype <= DType::kF64; }
constexpr bool is_signed_integer(DType dtype) { return dtype >= DType::kI8 && dtype <= DType::kI64; }
constexpr bool is_unsigned_integer(DType dtype) { return dtype >= DType::kU8 && dtype <= DType::kU64; }
constexpr bool is_integer(DType dtype) { return is_signed_integer(dtype) || is_unsigned_integer(dtype); }
constexpr bool is_half(DType dtype) { return dtype == DType::kF16 || dtype == DType::kBF16; }
/// Such elements are only moved and converted, and count as neither floats nor integers.
constexpr bool is_small(DType dtype) { return dtype >= DType::kI2; }

/// The type that arithmetic on `dtype` is done in: 16-bit floats are for storage only.
constexpr DType arithmetic_type(DType dtype) { return is_half(dtype) ? DType::kF32 : dtype; }

inline std::string_view format_as(DType dtype) { return name_of(dtype); }

inline constexpr float kLargestF16 = 65504.0f;

// Narrowing rounds to nearest, ties to even.
float f16_to_f32(uint16_t bits);
uint16_t f32_to_f16(float value);
float bf16_to_f32(uint16_t bits);
uint16_t f32_to_bf16(float value);
/// Truncates, and sets the last bit if anything was lost. Rounding that to fewer bits is like rounding `value` once.
float round_to_odd(double value);

/// One element of any type.
class Scalar {
 public:
  static Scalar of_real(DType dtype, double value);      ///< Saturates to an integer or a small type.
  static Scalar of_integer(DType dtype, int64_t value);  ///< Wraps where `dtype` is a narrower integer.
  static Scalar load(DType dtype, const std::byte* address);
  static Scalar lowest(DType dtype);   ///< Minus infinity for floats.
  static Scalar highest(DType dtype);  ///< Infinity for floats.

  DType dtype() const { return dtype_; }
  uint64_t bits() const { return bits_; }
  double real() const;
  int64_t integer() const;
  void store(std::byte* address) const;

  bool operator==(const Scalar&) const = default;

 private:
  Scalar(DType dtype, uint64_t bits);

  DType dtype_;
  uint64_t bits_;  // as stored, with zeros above
};

}  // namespace pumice
