// Tensors in GGUF's block types: as constants that stay packed, and decoded by a graph.
#pragma once

#include <string_view>

#include "graph/block_types.hpp"
#include "graph/operators.hpp"

namespace pumice {

/// The f32 tensor of this shape that the u8 `bytes` hold, in blocks along its last axis. It stays packed as the right
/// operand of a matmul, transposed, and as a table whose rows are gathered. Throws ModelError if the sizes disagree.
Value block_constant(Builder& builder, const BlockType& type, std::vector<int64_t> shape, const Literal& bytes);

/// The tensor that a u8 vector holds in a format such as "q4_k". Throws UnsupportedError for one that is not known.
Value decode_gguf_blocks(Value bytes, std::string_view format, const Shape& shape, DType dtype);

}  // namespace pumice
