// Conversions to and from the small element types, which no primitive computes on.
#pragma once

#include "graph/operators.hpp"

namespace pumice {

struct Narrowing {
  enum class Direction : uint8_t { kUp, kDown, kNearest };

  /// A float that is too large becomes the largest there is, and not infinite or NaN. Integers always wrap.
  bool saturates = true;
  /// To a power of two, for f8e8m0. All other types round to nearest, with ties to even.
  Direction direction = Direction::kUp;
};

/// As `cast`, but either type may be a small one.
Value convert(Value x, DType dtype, Narrowing narrowing = {});

/// `x` in an ordinary type that has all of its numbers.
Value held(Value x);

}  // namespace pumice
