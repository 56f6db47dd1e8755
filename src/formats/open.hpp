// Opening a model in whichever format it has.
#pragma once

#include "formats/storage.hpp"
#include "graph/bundle.hpp"

namespace pumice::formats {

/// An ONNX initializer that has the name of one of the options' `weights` is not read, and becomes an input for them to
/// fix. A language model also follows `precision` and `quantize`.
Bundle open_model(const Storage& storage, const LoadOptions& options);
/// The path may be a language model's folder.
Bundle open_model(const std::filesystem::path& path, const LoadOptions& options);

}  // namespace pumice::formats
