// The ONNX front end.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

#include "graph/source.hpp"

namespace pumice::onnx {

// Both throw ModelError for what is not a valid model, and one UnsupportedError that lists every operator and element
// type that the model needs and Pumice lacks. The source may be used from several threads at once.

/// Maps the file and its external data, which must not change while the source or its constants are in use.
std::unique_ptr<Source> open(const std::filesystem::path& path);

/// Copies the bytes.
std::unique_ptr<Source> open(std::span<const std::byte> bytes);

}  // namespace pumice::onnx
