// Shape arithmetic for front ends whose sizes are 32-bit integers.
#pragma once

#include "graph/builder.hpp"

namespace pumice {

/// Whether the builder knows the elements, as constants or as sizes.
inline bool is_folded(Value x) { return x.as<op::Sizes>() != nullptr || x.as<op::Constant>() != nullptr; }

/// A builder that may not guess leaves arithmetic on sizes unfolded if it could overflow, which in 32 bits almost all
/// of it could. This folds it all the same, and requires that it does not overflow. Any other value is given back.
Value fold_without_overflow(Value x);

}  // namespace pumice
