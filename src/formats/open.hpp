// Opening a model in whichever format it has.
#pragma once

#include "formats/storage.hpp"
#include "graph/bundle.hpp"

namespace pumice::formats {

/// An ONNX initializer that has the name of one of the `weights` is not read, and becomes an input for them to fix.
Bundle open_model(const Storage& storage, std::span<const Input> weights = {});

}  // namespace pumice::formats
