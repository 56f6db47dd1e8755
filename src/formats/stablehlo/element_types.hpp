// MLIR's names for element types.
#pragma once

#include <array>
#include <string_view>
#include <utility>

#include "pumice/dtype.hpp"

namespace pumice::stablehlo {

inline constexpr auto kElementTypes = std::to_array<std::pair<std::string_view, DType>>({
    {"i1", DType::kBool},
    {"i8", DType::kI8},
    {"i16", DType::kI16},
    {"i32", DType::kI32},
    {"i64", DType::kI64},
    {"ui8", DType::kU8},
    {"ui16", DType::kU16},
    {"ui32", DType::kU32},
    {"ui64", DType::kU64},
    {"f16", DType::kF16},
    {"bf16", DType::kBF16},
    {"f32", DType::kF32},
    {"f64", DType::kF64},
    {"i2", DType::kI2},
    {"i4", DType::kI4},
    {"ui2", DType::kU2},
    {"ui4", DType::kU4},
    {"f4E2M1FN", DType::kF4E2M1},
    {"f8E4M3FN", DType::kF8E4M3FN},
    {"f8E4M3FNUZ", DType::kF8E4M3FNUZ},
    {"f8E5M2", DType::kF8E5M2},
    {"f8E5M2FNUZ", DType::kF8E5M2FNUZ},
    {"f8E8M0FNU", DType::kF8E8M0},
});

}  // namespace pumice::stablehlo
