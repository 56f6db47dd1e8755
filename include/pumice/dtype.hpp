// The element types of tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "pumice/export.hpp"

namespace pumice {

/// A `kBool` is one byte, 0 or 1.
enum class DType : uint8_t {
  kBool,
  kI8,
  kI16,
  kI32,
  kI64,
  kU8,
  kU16,
  kU32,
  kU64,
  kF16,
  kBF16,
  kF32,
  kF64,
  // The small types of quantised models. In an array, each element is the low bits of a byte of its own.
  kI2,
  kI4,
  kU2,
  kU4,
  kF4E2M1,
  kF8E4M3FN,
  kF8E4M3FNUZ,
  kF8E5M2,
  kF8E5M2FNUZ,
  kF8E8M0,
};

/// The short name that messages use: "bool", "i64", "f32".
PUMICE_API std::string_view name_of(DType dtype);

/// Bytes per element.
PUMICE_API size_t size_of(DType dtype);

/// The element type that stands for the C++ type `T`.
template <typename T>
  requires std::is_arithmetic_v<T> && (sizeof(T) <= 8)
constexpr DType dtype_of() {
  constexpr int kWidthClass = (sizeof(T) > 1) + (sizeof(T) > 2) + (sizeof(T) > 4);
  if constexpr (std::is_same_v<T, bool>) return DType::kBool;
  if constexpr (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DType::kF32 : DType::kF64;
  return static_cast<DType>(static_cast<int>(std::is_signed_v<T> ? DType::kI8 : DType::kU8) + kWidthClass);
}

}  // namespace pumice
