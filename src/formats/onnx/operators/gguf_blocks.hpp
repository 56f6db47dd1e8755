// The block formats of GGUF's quantised tensors, decoded by a graph.
#pragma once

#include <string_view>

#include "graph/operators.hpp"

namespace pumice::onnx {

/// The tensor that a u8 vector holds in a format such as "q4_k". Throws UnsupportedError for one that is not known.
Value decode_gguf_blocks(Value bytes, std::string_view format, const Shape& shape, DType dtype);

}  // namespace pumice::onnx
