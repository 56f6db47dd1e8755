// The element types of quantised models, which have eight bits or fewer.
#pragma once

#include "base/dtype.hpp"

namespace pumice {

struct SmallType {
  /// Which codes of a float are no finite number.
  enum class Specials : uint8_t { kNone, kIeee, kNanAtTheTop, kNanForMinusZero };

  int bits;
  DType held;  ///< An ordinary type that has all of its numbers.
  double lowest;
  double largest;

  // Of floats.
  int fraction_bits = 0;
  int exponent_bias = 0;
  Specials specials = Specials::kNone;

  unsigned mask() const { return (1U << bits) - 1; }
};

/// Also describes u8 and i8.
const SmallType& small_type(DType dtype);

/// The type itself, unless it is a small one.
inline DType held_type(DType dtype) { return is_small(dtype) ? small_type(dtype).held : dtype; }

/// The number that the low bits of `code` stand for.
float value_of_code(DType dtype, unsigned code);
/// The code of the nearest finite number, with ties to even, or of a NaN if `value` is one and the type has one.
unsigned nearest_code(DType dtype, double value);

}  // namespace pumice
