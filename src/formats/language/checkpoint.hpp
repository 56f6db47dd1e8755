// A language model as its files describe it, in terms that do not depend on their format.
#pragma once

#include <string>
#include <vector>

#include "formats/language/decoder.hpp"
#include "formats/language/rotary.hpp"
#include "formats/language/tensor_table.hpp"

namespace pumice::language {

/// How a family's layers differ from Llama's.
struct Architecture {
  std::string_view model_type;  ///< In config.json.
  std::string_view gguf_name;
  bool normalizes_heads = false;    ///< Each head of queries and keys has a norm, before it is rotated.
  bool normalizes_results = false;  ///< So have the results of attention and of the MLP, before they are added.
  bool fuses_projections = false;   ///< Queries, keys and values share one matrix, and so do the MLP's two halves.
  bool has_experts = false;
};

/// Finds one by either of its names. Throws UnsupportedError for any other.
const Architecture& find_architecture(std::string_view Architecture::* kind, std::string_view name);

/// A format's names for the tensors, less ".weight" or ".bias". Those of a layer follow `layer` and its number.
struct TensorNames {
  std::string embedding, last_norm, head, layer;
  std::string_view attention_norm, query, key, value, query_key_value, query_norm, key_norm, output;
  std::string_view attention_result_norm, mlp_norm, gate, up, gate_up, down, mlp_result_norm, router;
  /// Whole names, of tensors with all of a layer's experts.
  std::string_view expert_gates, expert_ups, expert_gate_ups, expert_downs;
};

enum class Activation : uint8_t { kSilu, kGelu, kGeluTanh };

struct Configuration {
  struct Layer {
    int64_t window = 0;  ///< The keys that a query sees, with its own. 0 means all.
    size_t rotary = 0;   ///< Among `rotaries`.
    bool has_experts = false;
  };
  struct Experts {
    int64_t count = 0;
    int64_t chosen = 0;  ///< For each token.
    int64_t width = 0;
    bool weights_sum_to_one = false;
  };
  /// The projections that may have one.
  struct Biases {
    bool query_key_value = true;
    bool output = true;
    bool mlp = true;
  };

  Architecture architecture;
  Hyperparameters sizes;
  std::vector<Layer> layers;
  std::vector<Rotary> rotaries;
  bool rotates_neighbours = false;  ///< Otherwise a pair is one element from each half.
  int64_t mlp_width = 0;
  Experts experts;
  Biases biases;
  Activation activation = Activation::kSilu;
  double epsilon = 0;
  double norm_offset = 0;  ///< Is added to the weights of norms.
  double embedding_scale = 1;
  double attention_scale = 1;
  double logit_cap = 0;
  bool may_tie_head = true;  ///< The embedding stands in for a head that is missing.
};

/// Sets what follows from the sizes alone. Throws ModelError if they cannot be a model's.
Configuration start_configuration(const Architecture& architecture, const Hyperparameters& sizes);

struct Checkpoint {
  Configuration configuration;
  TensorNames names;
  TensorTable tensors;
};

Checkpoint read_gguf_checkpoint(formats::Storage& storage);
/// The storage's own file is the folder's config.json.
Checkpoint read_transformers_checkpoint(formats::Storage& storage);

}  // namespace pumice::language
