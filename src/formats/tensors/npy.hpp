// NumPy's .npy format.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "formats/tensors/tensor.hpp"

namespace pumice::formats {

bool is_npy(std::span<const std::byte> bytes);

/// Takes either byte order and either axis order. Throws InputError.
Tensor decode_npy(std::span<const std::byte> bytes);

/// NumPy has no bf16, so that is widened to f32.
std::vector<std::byte> encode_npy(const Tensor& tensor);

}  // namespace pumice::formats
