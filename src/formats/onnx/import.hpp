// The ONNX front end.
#pragma once

#include <memory>

#include "formats/storage.hpp"
#include "graph/source.hpp"

namespace pumice::onnx {

/// Throws ModelError for what is not a valid model, and one UnsupportedError that lists every operator and element type
/// that the model needs and Pumice lacks. The source may be used from several threads at once. Mapped files must not
/// change while it or its constants are in use.
std::unique_ptr<Source> open(formats::Storage storage);

/// The bytes of a source that `open` gave, and null for any other.
const formats::Storage* storage_of(const Source& source);

}  // namespace pumice::onnx
