// The scalar operations that elementwise nodes apply, and the ways to reduce.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/dtype.hpp"

namespace pumice {

/// Floats follow IEEE 754 and C's <math.h>, infinities and NaNs included. Integers wrap. Nothing traps.
enum class ScalarOp : uint8_t {
  /// To bool is `x != 0`. Float to integer truncates and saturates, with NaN giving 0. Integer to integer wraps.
  /// To a 16-bit float really rounds, although arithmetic on the result is f32.
  kCast,
  kBitcast,  ///< To a type of the same width. A NaN of 16 bits may change its payload.
  kNeg,
  kAbs,
  kNot,  ///< Logical on bool and bitwise on integers, like kAnd, kOr and kXor.
  kFloor,
  kCeil,
  kRound,  ///< Ties go to even.
  kSqrt,
  kExp,
  kLog,
  kSin,
  kCos,
  kTanh,
  kErf,
  kAdd,
  kSub,
  kMul,
  kDiv,  ///< Integers truncate, and x / 0 is 0.
  kRem,  ///< Has the dividend's sign, like C's % and fmod. For integers, x % 0 is 0.
  kPow,
  kAtan2,
  kMin,  ///< A NaN on either side gives NaN, as for kMax.
  kMax,
  kAnd,
  kOr,
  kXor,
  kShiftLeft,   ///< The count is taken as unsigned; one of the type's width or more shifts every bit out.
  kShiftRight,  ///< Arithmetic for signed integers.
  kEqual,
  kLess,
  kLessEqual,
  kSelect,  ///< (condition, if true, if false)
};

struct ScalarOpInfo {
  std::string_view name;
  int arity;
  bool (*accepts)(DType);  ///< The operands' type, which they share; a kSelect's condition aside.
  bool gives_bool;
  int cost;  ///< Roughly, in additions.
};

const ScalarOpInfo& info(ScalarOp op);
inline std::string_view format_as(ScalarOp op) { return info(op).name; }

/// For a reduction by `op` (kAdd, kMul, kMin or kMax), the value that changes nothing.
Scalar identity_of(ScalarOp op, DType dtype);

}  // namespace pumice
