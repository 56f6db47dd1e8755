// Reads the protocol buffer of an ONNX model.
#pragma once

#include "formats/onnx/definitions.hpp"
#include "formats/onnx/storage.hpp"

namespace pumice::onnx {

/// The result's tensors lie in the storage's bytes, which they keep alive.
ModelDef decode(Storage& storage);

}  // namespace pumice::onnx
