// Reads the protocol buffer of an ONNX model.
#pragma once

#include "formats/onnx/definitions.hpp"
#include "formats/storage.hpp"

namespace pumice::onnx {

using formats::SharedBytes;
using formats::Storage;

/// The result's tensors lie in the storage's bytes, which they keep alive.
ModelDef decode(Storage& storage);

/// The same for a file that is one TensorProto, as the inputs that come with models are.
Initializer decode_tensor(Storage& storage);

}  // namespace pumice::onnx
