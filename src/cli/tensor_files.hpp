// Tensors in .npy, .npz and .pb files.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "formats/tensors/tensor.hpp"

namespace pumice::cli {

/// Goes by the file's contents, but for ONNX's .pb, which has no signature. The tensor of a .npy file has no name.
/// Throws InputError.
std::vector<formats::Tensor> read_tensors(const std::filesystem::path& path);

/// The files that `read_tensors` reads for this path: itself, and a .pb file's external data.
std::vector<std::filesystem::path> files_behind(const std::filesystem::path& path);

/// The name that a tensor has in a .npz file. It is its own, unless that is not UTF-8 or, as a path, could leave the
/// folder that the archive is unpacked in. Then it is percent-encoded.
std::string archive_name(const std::string& name);

/// Writes one tensor to a path that ends in .npy, and any number to another. A failure leaves an older file whole.
void write_tensors(const std::filesystem::path& path, const std::vector<formats::Tensor>& tensors);

}  // namespace pumice::cli
