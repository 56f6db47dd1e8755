// The ONNX front end.
#pragma once

#include <memory>
#include <set>
#include <string>

#include "formats/storage.hpp"
#include "graph/bundle.hpp"

namespace pumice::onnx {

/// Throws ModelError for what is not a valid model, and one UnsupportedError that lists every operator and element type
/// that the model needs and Pumice lacks. The source may be used from several threads at once. Mapped files must not
/// change while it or its constants are in use. The initializers that `as_inputs` names become inputs.
std::unique_ptr<Source> open(formats::Storage storage, const std::set<std::string>& as_inputs = {});

/// The same, together with the description of the containers that Python converts.
Bundle open_bundle(formats::Storage storage, const std::set<std::string>& as_inputs);

/// `describe_file` for a source that `open` gave, and an empty object for any other.
std::string description_of(const Source& source);

/// The bytes of a source that `open` gave, and null for any other.
const formats::Storage* storage_of(const Source& source);

}  // namespace pumice::onnx
