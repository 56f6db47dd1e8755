// Showing sizes and tensors to people.
#pragma once

#include <cstdint>
#include <string>

#include "base/text.hpp"
#include "formats/tensors/tensor.hpp"

namespace pumice::cli {

/// "1.5 MiB"
std::string byte_size(uint64_t bytes);

/// "f32[1,10]"
std::string type_of(const formats::Tensor& tensor);

/// The elements in nested brackets, indented. Of a large tensor, the edges and a summary.
std::string elements_of(const formats::Tensor& tensor);

}  // namespace pumice::cli
