// Letting a region use values from outside.
#pragma once

#include "graph/composites/loops.hpp"

namespace pumice {

/// Gives a value in `region` for each of `outer`. Constants and sizes are copied, so that they still fold. Each other
/// value becomes a further parameter, and is appended to `operands`. The region must hold only parameters so far.
Values capture(Builder& region, const Values& outer, Values& operands);

}  // namespace pumice
