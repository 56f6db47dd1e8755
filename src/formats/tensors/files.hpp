// Tensors in .npy, .npz and .pb files.
#pragma once

#include <filesystem>
#include <vector>

#include "formats/tensors/tensor.hpp"

namespace pumice::formats {

/// Goes by the file's contents, but for ONNX's .pb, which has no signature. The tensor of a .npy file has no name.
/// Throws InputError.
std::vector<Tensor> read_tensors(const std::filesystem::path& path);

/// Writes one tensor to a path that ends in .npy, and any number to another. A failure leaves an older file whole.
void write_tensors(const std::filesystem::path& path, const std::vector<Tensor>& tensors);

}  // namespace pumice::formats
