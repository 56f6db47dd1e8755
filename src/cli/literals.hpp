// Tensors that are typed on the command line.
#pragma once

#include <string_view>

#include "formats/tensors/tensor.hpp"

namespace pumice::cli {

/// Whether the text starts as a literal does, and so is no file's name.
bool is_literal(std::string_view text);

/// Reads a number, or lists of numbers as JSON, Python or NumPy print them. The outermost brackets may be left out.
/// Throws InputError, also for a number that `dtype` does not hold.
formats::Tensor parse_literal(std::string_view text, DType dtype);

}  // namespace pumice::cli
