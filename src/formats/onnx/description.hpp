// What Python needs to know of an ONNX model beyond its tensors, as JSON.
#pragma once

#include <string>

#include "formats/onnx/definitions.hpp"

namespace pumice::onnx {

/// The inputs and outputs that Python converts, or nothing if all are plain tensors. `_containers.py` reads it.
std::string describe_containers(const ModelDef& model);

/// The model's metadata, and the initializers that a call may override. `ort/_signature.py` reads it.
std::string describe_file(const ModelDef& model);

}  // namespace pumice::onnx
