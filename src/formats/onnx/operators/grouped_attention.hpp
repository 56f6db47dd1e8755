// Microsoft's GroupQueryAttention: causal attention that rotates its inputs and keeps its own cache.
#pragma once

#include "formats/onnx/call.hpp"

namespace pumice::onnx {

Items group_query_attention(const Call& call);

}  // namespace pumice::onnx
