// Sums of products in Einstein's notation.
#pragma once

#include <string_view>
#include <vector>

#include "graph/builder.hpp"

namespace pumice {

/// As NumPy's. Operands are contracted from left to right, each pair by one matmul.
Value einsum(std::string_view equation, const std::vector<Value>& operands);

}  // namespace pumice
