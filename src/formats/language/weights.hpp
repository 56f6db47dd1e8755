// A decoder's weights by their roles, taken from a checkpoint's tensors.
#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "formats/language/checkpoint.hpp"

namespace pumice::language {

/// Floats or blocks, which stay in their file unless they had to be quantised or joined.
struct Weight {
  std::string name;
  std::vector<int64_t> shape;
  Literal data;  ///< Floats of that shape, or the bytes of the blocks.
  const BlockType* blocks = nullptr;

  /// Floats keep their type, and blocks are f32. Later nodes are named after it.
  Value in(Builder& builder) const;
};

/// The matrix is [outputs, inputs], or for experts [experts, outputs, inputs].
struct Projection {
  const Weight* matrix = nullptr;
  const Weight* bias = nullptr;
};

struct Mlp {
  Projection gate;
  Projection up;  ///< If it has no matrix, its rows follow those of `gate`.
  Projection down;
};

/// Those that the architecture lacks are null.
struct LayerWeights {
  const Weight* attention_norm = nullptr;
  Projection query, key, value, output;
  const Weight* query_norm = nullptr;
  const Weight* key_norm = nullptr;
  const Weight* attention_result_norm = nullptr;
  const Weight* mlp_norm = nullptr;
  Projection router;
  Mlp mlp;
  const Weight* mlp_result_norm = nullptr;
  uint64_t bytes = 0;
};

struct Weights {
  std::shared_ptr<const std::deque<Weight>> all;  ///< Which the rest point into.
  const Weight* embedding = nullptr;
  std::vector<LayerWeights> layers;
  const Weight* last_norm = nullptr;
  Projection head;
};

/// Throws ModelError if the tensors do not fit the configuration, and UnsupportedError if one is left over. Matrices of
/// floats are quantised as `quantize` says.
Weights take_weights(Checkpoint& checkpoint, Quantization quantize);

/// The elements of a small tensor.
std::vector<double> read_floats(const StoredTensor& tensor);

}  // namespace pumice::language
