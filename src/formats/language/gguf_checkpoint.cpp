// What a GGUF file's keys and tensor names mean, by llama.cpp's conventions.
#include <cmath>

#include "base/check.hpp"
#include "formats/language/checkpoint.hpp"
#include "formats/language/gguf.hpp"
#include "formats/language/settings.hpp"
#include "formats/language/weights.hpp"

namespace pumice::language {
namespace {

TensorNames gguf_names() {
  return {.embedding = "token_embd",
          .last_norm = "output_norm",
          .head = "output",
          .layer = "blk.",
          .attention_norm = "attn_norm",
          .query = "attn_q",
          .key = "attn_k",
          .value = "attn_v",
          .query_key_value = "attn_qkv",
          .query_norm = "attn_q_norm",
          .key_norm = "attn_k_norm",
          .output = "attn_output",
          .attention_result_norm = "post_attention_norm",
          .mlp_norm = "ffn_norm",
          .gate = "ffn_gate",
          .up = "ffn_up",
          .gate_up = "ffn_up",
          .down = "ffn_down",
          .mlp_result_norm = "post_ffw_norm",
          .router = "ffn_gate_inp",
          .expert_gates = "ffn_gate_exps.weight",
          .expert_ups = "ffn_up_exps.weight",
          .expert_gate_ups = "ffn_gate_up_exps.weight",
          .expert_downs = "ffn_down_exps.weight"};
}

Hyperparameters read_gguf_sizes(Settings& settings, const TensorTable& tensors) {
  Hyperparameters sizes;
  sizes.layers = static_cast<int>(settings.size("block_count"));
  sizes.hidden = settings.size("embedding_length");
  const std::vector<int64_t>& embedding = tensors.at("token_embd.weight").shape;
  sizes.vocabulary = embedding.empty() ? 0 : embedding[0];
  sizes.heads = settings.size("attention.head_count");
  sizes.shared_heads = settings.size("attention.head_count_kv", sizes.heads);
  sizes.head_size = settings.size("attention.key_length", sizes.hidden / sizes.heads);
  settings.support("attention.value_length",
                   settings.size("attention.value_length", sizes.head_size) == sizes.head_size);
  sizes.max_positions = settings.size("context_length");
  return sizes;
}

// Llama 3's scaling and LongRoPE come as tensors with a factor for each pair. The others come as keys.
Rotary read_gguf_rotary(Settings& settings, const Hyperparameters& sizes, TensorTable& tensors) {
  Rotary rotary(settings.positive("rope.freq_base", 10000), settings.size("rope.dimension_count", sizes.head_size),
                sizes.head_size);
  const auto factors = [&](const char* name) { return read_floats(tensors.take(name, {std::ssize(rotary.periods)})); };
  const int64_t original_context = settings.size("rope.scaling.original_context_length", sizes.max_positions);
  if (tensors.has("rope_freqs.weight")) {
    rotary.divide(factors("rope_freqs.weight"));
  } else if (tensors.has("rope_factors_long.weight")) {
    rotary.scale(
        Rotary::LongRope{factors("rope_factors_short.weight"), factors("rope_factors_long.weight"), original_context});
  }
  rotary.amplitude = settings.positive("rope.scaling.attn_factor", 1);

  const std::string type = settings.text("rope.scaling.type", "linear");
  const double factor = settings.number("rope.scaling.factor", settings.number("rope.scale_linear", 0));
  const bool is_scaled = factor != 0 && factor != 1 && type != "none" && type != "longrope";
  settings.support("rope.scaling.type", type == "none" || type == "linear" || type == "yarn" ||
                                            (type == "longrope" && !rotary.long_frequencies.empty()));
  settings.support("rope.scaling.factor", !is_scaled || rotary.long_frequencies.empty());
  if (type == "yarn") {
    const Rotary::Yarn yarn{factor, settings.positive("rope.scaling.yarn_beta_slow", 1),
                            settings.positive("rope.scaling.yarn_beta_fast", 32),
                            static_cast<double>(original_context)};
    if (is_scaled) rotary.scale(yarn);
    rotary.amplitude *= settings.positive("rope.scaling.yarn_attn_factor", yarn_amplitude(factor));
  } else if (is_scaled) {
    rotary.divide(factor);
  }
  return rotary;
}

// Layers with a window have a base of their own, and no scaling.
void read_gguf_gemma(Settings& settings, Configuration& model) {
  const Hyperparameters& sizes = model.sizes;
  model.activation = Activation::kGeluTanh;
  model.embedding_scale = std::sqrt(static_cast<double>(sizes.hidden));
  model.logit_cap = settings.number("final_logit_softcapping", 0);
  // The file does not say that the model of 27B scales its scores in another way. It is known by its layers.
  constexpr int kLayersOf27B = 62;
  if (sizes.layers == kLayersOf27B)
    model.attention_scale = std::sqrt(static_cast<double>(sizes.heads) / static_cast<double>(sizes.hidden));

  model.rotaries.emplace_back(settings.positive("rope.freq_base_swa", 10000), 2 * model.rotaries[0].periods.size(),
                              sizes.head_size);
  const char* key = "attention.sliding_window_pattern";
  const nlohmann::json* pattern = settings.find(key);
  const bool is_listed = pattern && pattern->is_array();
  require<ModelError>(!is_listed || pattern->size() == model.layers.size(), "{} does not list every layer", key);
  for (size_t index = 0; Configuration::Layer& layer : model.layers) {
    const bool slides =
        is_listed ? (*pattern)[index] == true || (*pattern)[index] == 1 : (index + 1) % settings.size(key, 6) != 0;
    if (!slides) layer.window = 0;
    layer.rotary = layer.window > 0 ? 1 : 0;
    ++index;
  }
}

}  // namespace

Checkpoint read_gguf_checkpoint(formats::Storage& storage) {
  GgufFile file = read_gguf(storage);
  Settings general(file.metadata, "general.");
  const std::string name = general.text("architecture");
  const Architecture& architecture = find_architecture(&Architecture::gguf_name, name);
  require<UnsupportedError>(general.text("type", "model") != "adapter", "it is an adapter, and not a whole model");

  Settings settings(file.metadata, name + ".");
  Configuration model = start_configuration(architecture, read_gguf_sizes(settings, file.tensors));
  model.epsilon = settings.number("attention.layer_norm_rms_epsilon");
  model.rotaries.push_back(read_gguf_rotary(settings, model.sizes, file.tensors));
  model.rotates_neighbours = name == "llama";  // whose rows of queries and keys are permuted for that
  for (Configuration::Layer& layer : model.layers) layer.window = settings.count("attention.sliding_window", 0);
  if (architecture.has_experts) {
    model.experts = {settings.size("expert_count"), settings.size("expert_used_count"),
                     settings.size("expert_feed_forward_length"), settings.flag("expert_weights_norm", true)};
    model.mlp_width = settings.count("feed_forward_length", 0);
  } else {
    model.mlp_width = settings.size("feed_forward_length");
  }
  if (name == "gemma3") read_gguf_gemma(settings, model);
  model.attention_scale = settings.positive("attention.scale", model.attention_scale);

  for (const char* key : {"expert_count", "expert_used_count"})
    settings.support(key, architecture.has_experts || settings.count(key, 0) == 0);
  for (const char* key : {"expert_shared_feed_forward_length", "expert_shared_count"})
    settings.support(key, settings.count(key, 0) == 0);
  settings.support("attention.causal", settings.flag("attention.causal", true));
  for (const char* harmless :
       {"vocab_size", "pooling_type", "attention.layer_norm_epsilon", "rope.scaling.finetuned", "tensor_data_layout"})
    settings.find(harmless);
  settings.refuse_unread();
  return {std::move(model), gguf_names(), std::move(file.tensors)};
}

}  // namespace pumice::language
