// Gradients that are more than a few elementwise operations.
#pragma once

#include "graph/operators.hpp"

namespace pumice {

/// The gradient of `convolve` with respect to its filter, as [o, c / groups, window...]. `gradient` is that of its
/// result, and must have fixed sizes.
Value filter_gradient(Value x, Value gradient, const Window& window, int64_t groups);

}  // namespace pumice
