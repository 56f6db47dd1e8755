// When the keys beyond attention's bounds take no part in it.
#pragma once

#include <cmath>

#include "graph/primitives.hpp"

namespace pumice {

/// Whether a key that the bounds hide from a query has no effect on it, whatever its score, bias and values are.
/// Kernels then skip such keys. A finite fill leaves them a weight, and a bias that is added later may be a NaN.
inline bool skips_hidden_keys(const op::Attention& attention, bool has_bias) {
  return attention.has_bounds() && attention.fill == -INFINITY && (attention.bias_first || !has_bias);
}

}  // namespace pumice
