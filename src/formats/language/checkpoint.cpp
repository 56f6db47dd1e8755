// The table of architectures, and the checks that all formats share.
#include "formats/language/checkpoint.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/check.hpp"

namespace pumice::language {
namespace {

constexpr auto kArchitectures = std::to_array<Architecture>({
    {"llama", "llama"},
    {"mistral", "llama"},
    {"ministral", "llama"},
    {"qwen2", "qwen2"},
    {.model_type = "qwen3", .gguf_name = "qwen3", .normalizes_heads = true},
    {.model_type = "qwen3_moe", .gguf_name = "qwen3moe", .normalizes_heads = true, .has_experts = true},
    {.model_type = "gemma3_text", .gguf_name = "gemma3", .normalizes_heads = true, .normalizes_results = true},
    {.model_type = "phi3", .gguf_name = "phi3", .fuses_projections = true},
});

// Memory is set aside for these before any tensor has confirmed them.
constexpr int kMaxLayers = 4096;
constexpr int64_t kMaxHeadSize = 16384;

}  // namespace

const Architecture& find_architecture(std::string_view Architecture::* kind, std::string_view name) {
  const auto* found = std::ranges::find(kArchitectures, name, kind);
  require<UnsupportedError>(found != kArchitectures.end(),
                            "its architecture is {:.200?}, and only Llama, Mistral, Qwen2, Qwen3, Qwen3-MoE, Gemma 3 "
                            "and Phi-3 are read from such files. Export it from PyTorch with pumice.torch.export",
                            name);
  return *found;
}

Configuration start_configuration(const Architecture& architecture, const Hyperparameters& sizes) {
  require<ModelError>(sizes.layers <= kMaxLayers, "it has {} layers; the most is {}", sizes.layers, kMaxLayers);
  require<ModelError>(sizes.head_size > 0 && sizes.head_size <= kMaxHeadSize,
                      "its head size is {}, but must be from 1 to {}", sizes.head_size, kMaxHeadSize);
  require<ModelError>(sizes.heads % sizes.shared_heads == 0, "its {} query heads cannot share {} heads of keys",
                      sizes.heads, sizes.shared_heads);
  require<ModelError>(sizes.vocabulary > 0, "its vocabulary is empty");
  Configuration configuration;
  configuration.architecture = architecture;
  configuration.sizes = sizes;
  configuration.layers.resize(sizes.layers, {.has_experts = architecture.has_experts});
  configuration.attention_scale = 1 / std::sqrt(static_cast<double>(sizes.head_size));
  return configuration;
}

}  // namespace pumice::language
