// Reads the protocol buffer of an ONNX model.
#pragma once

#include "formats/onnx/definitions.hpp"
#include "formats/storage.hpp"

namespace pumice::onnx {

using formats::SharedBytes;
using formats::Storage;

/// The result's tensors lie in the storage's bytes, which they keep alive. The initializers that `as_inputs` names are
/// not read, and become inputs.
ModelDef decode(Storage& storage, const std::set<std::string>& as_inputs = {});

/// The same for a file that is one TensorProto, as the inputs that come with models are.
Initializer decode_tensor(Storage& storage);

}  // namespace pumice::onnx
