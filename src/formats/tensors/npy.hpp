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

/// NumPy has neither bf16 nor the small types, so those are widened.
std::vector<std::byte> encode_npy(const Tensor& tensor);

}  // namespace pumice::formats
