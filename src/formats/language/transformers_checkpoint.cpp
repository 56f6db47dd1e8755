// What config.json and a folder's tensor names mean. Defaults are those of transformers, which leaves some keys out.
//
// It ignores the keys that an architecture does not know, and so does this. Only among RoPE's is every one an error.
#include <algorithm>
#include <array>
#include <cmath>

#include "base/check.hpp"
#include "formats/language/checkpoint.hpp"
#include "formats/language/safetensors.hpp"
#include "formats/language/settings.hpp"

namespace pumice::language {
namespace {

struct Defaults {
  std::string_view model_type;
  int64_t vocabulary, hidden, mlp_width, layers, heads;
  int64_t shared_heads;  // 0 for as many as there are heads
  int64_t head_size;     // 0 for the hidden size over the heads
  int64_t max_positions, window;
  double epsilon = 1e-6;
};

constexpr auto kDefaults = std::to_array<Defaults>({
    {"llama", 32000, 4096, 11008, 32, 32, 0, 0, 2048, 0},
    {"mistral", 32000, 4096, 14336, 32, 32, 8, 0, 131072, 4096},
    {"ministral", 32000, 4096, 14336, 32, 32, 8, 0, 131072, 4096},
    {"qwen2", 151936, 4096, 22016, 32, 32, 32, 0, 32768, 4096},
    {"qwen3", 151936, 4096, 22016, 32, 32, 32, 128, 32768, 4096},
    {"qwen3_moe", 151936, 2048, 6144, 24, 32, 4, 0, 32768, 4096},
    {"gemma3_text", 262208, 2304, 9216, 26, 8, 4, 256, 131072, 4096},
    {"phi3", 32064, 3072, 8192, 32, 32, 0, 0, 4096, 0, 1e-5},
});

// The decoder lies under one of several prefixes, by the class and the version that saved it.
TensorNames transformers_names(const Architecture& architecture, const TensorTable& tensors) {
  std::string body = "model.";
  for (const char* prefix : {"", "language_model.model.", "model.language_model."}) {
    if (tensors.has(fmt::format("{}embed_tokens.weight", prefix))) body = prefix;
  }
  return {.embedding = body + "embed_tokens",
          .last_norm = body + "norm",
          .head = body.starts_with("language_model.") ? "language_model.lm_head" : "lm_head",
          .layer = body + "layers.",
          .attention_norm = "input_layernorm",
          .query = "self_attn.q_proj",
          .key = "self_attn.k_proj",
          .value = "self_attn.v_proj",
          .query_key_value = "self_attn.qkv_proj",
          .query_norm = "self_attn.q_norm",
          .key_norm = "self_attn.k_norm",
          .output = "self_attn.o_proj",
          .attention_result_norm = "post_attention_layernorm",
          .mlp_norm = architecture.normalizes_results ? "pre_feedforward_layernorm" : "post_attention_layernorm",
          .gate = "mlp.gate_proj",
          .up = "mlp.up_proj",
          .gate_up = "mlp.gate_up_proj",
          .down = "mlp.down_proj",
          .mlp_result_norm = "post_feedforward_layernorm",
          .router = "mlp.gate",
          .expert_gates = "mlp.experts.gate_proj",
          .expert_ups = "mlp.experts.up_proj",
          .expert_gate_ups = "mlp.experts.gate_up_proj",
          .expert_downs = "mlp.experts.down_proj"};
}

Hyperparameters read_config_sizes(Settings& config, const Defaults& defaults) {
  Hyperparameters sizes;
  sizes.layers = static_cast<int>(config.size("num_hidden_layers", defaults.layers));
  sizes.hidden = config.size("hidden_size", defaults.hidden);
  sizes.vocabulary = config.size("vocab_size", defaults.vocabulary);
  sizes.heads = config.size("num_attention_heads", defaults.heads);
  const bool shares_none = defaults.shared_heads == 0 || config.is_null("num_key_value_heads");
  sizes.shared_heads = config.size("num_key_value_heads", shares_none ? sizes.heads : defaults.shared_heads);
  sizes.head_size = config.size("head_dim", defaults.head_size > 0 ? defaults.head_size : sizes.hidden / sizes.heads);
  sizes.max_positions = config.size("max_position_embeddings", defaults.max_positions);
  return sizes;
}

void read_yarn(Settings& rope, double factor, double original_context, Rotary& rotary) {
  const auto unless_zero = [&](const char* key, double fallback) {
    return rope.number(key, 0) > 0 ? rope.positive(key) : fallback;
  };
  rotary.scale(Rotary::Yarn{factor, unless_zero("beta_slow", 1), unless_zero("beta_fast", 32), original_context,
                            rope.flag("truncate", true)});
  const double above = rope.number("mscale", 0);
  const double below = rope.number("mscale_all_dim", 0);
  const double usual =
      above > 0 && below > 0 ? yarn_amplitude(factor, above) / yarn_amplitude(factor, below) : yarn_amplitude(factor);
  rotary.amplitude = rope.positive("attention_factor", usual);
}

// `rope` is a section of `config`. Before version 5, transformers kept the base and the share that is rotated outside.
Rotary read_config_rotary(Settings rope, Settings& config, double base, const Configuration& model) {
  const Hyperparameters& sizes = model.sizes;
  const bool is_phi = model.architecture.model_type == "phi3";
  const double share = rope.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 1));
  (rope.has("partial_rotary_factor") ? rope : config)
      .support("partial_rotary_factor", is_phi ? share <= 1 : share == 1);
  Rotary rotary(rope.positive("rope_theta", base), static_cast<int64_t>(static_cast<double>(sizes.head_size) * share),
                sizes.head_size);

  const char* original_key = "original_max_position_embeddings";
  const int64_t own_original = rope.size(original_key, sizes.max_positions);
  const int64_t original = config.size(original_key, is_phi ? 4096 : own_original);
  const double extension = static_cast<double>(sizes.max_positions) / static_cast<double>(original);
  std::string type = rope.text("rope_type", rope.text("type", "default"));
  if (is_phi && (type == "su" || type == "yarn")) type = "longrope";  // its earlier names

  if (type == "linear") {
    rotary.divide(rope.positive("factor"));
  } else if (type == "llama3") {
    rotary.scale(Rotary::Llama3{rope.positive("factor"), rope.positive("low_freq_factor"),
                                rope.positive("high_freq_factor"), static_cast<double>(original)});
  } else if (type == "yarn") {
    read_yarn(rope, rope.positive("factor", extension), static_cast<double>(original), rotary);
  } else if (type == "longrope") {
    rotary.scale(Rotary::LongRope{rope.numbers("short_factor"), rope.numbers("long_factor"), original});
    rotary.amplitude =
        rope.positive("attention_factor", longrope_amplitude(rope.positive("factor", extension), original));
  } else {
    rope.support(rope.has("rope_type") ? "rope_type" : "type", type == "default");
  }
  for (const char* harmless : {"factor", "finetuned"}) rope.find(harmless);
  rope.refuse_unread();
  return rotary;
}

// Says for each layer whether it has a window, where `layer_types` does not.
bool slides_by_default(Settings& config, std::string_view type, int64_t layer) {
  if (type == "gemma3_text") return (layer + 1) % config.size("sliding_window_pattern", 6) != 0;
  return (type != "qwen2" && type != "qwen3") || layer >= config.count("max_window_layers", 28);
}

void read_windows(Settings& config, const Defaults& defaults, Configuration& model) {
  const std::string_view type = defaults.model_type;
  if (type == "llama") return;
  const bool is_off =
      config.is_null("sliding_window") || (type.starts_with("qwen") && !config.flag("use_sliding_window", false));
  const int64_t window = is_off ? 0 : config.count("sliding_window", defaults.window);
  const bool is_listed = config.has("layer_types") && type != "phi3" && type != "qwen3_moe";
  const std::vector<std::string> listed = is_listed ? config.texts("layer_types") : std::vector<std::string>();
  require<ModelError>(!is_listed || listed.size() == model.layers.size(), "\"layer_types\" lists {} of {} layers",
                      listed.size(), model.layers.size());
  for (int64_t index = 0; Configuration::Layer& layer : model.layers) {
    const bool slides = is_listed ? listed[index] == "sliding_attention" : slides_by_default(config, type, index);
    if (is_listed && !slides && listed[index] != "full_attention")
      fail<UnsupportedError>("its layers of the type {:.200?} are not supported", listed[index]);
    layer.window = slides ? window : 0;
    layer.rotary = slides && type == "gemma3_text" ? 1 : 0;
    ++index;
  }
}

void read_experts(Settings& config, Configuration& model) {
  model.experts = {config.count("num_local_experts", config.count("num_experts", 128)),
                   config.size("num_experts_per_tok", 8), config.size("moe_intermediate_size", 768),
                   config.flag("norm_topk_prob", false)};
  const int64_t step = config.size("decoder_sparse_step", 1);
  const std::vector<double> dense =
      config.has("mlp_only_layers") ? config.numbers("mlp_only_layers") : std::vector<double>();
  for (int64_t index = 0; Configuration::Layer& layer : model.layers) {
    layer.has_experts = model.experts.count > 0 && (index + 1) % step == 0;
    ++index;
  }
  for (const double index : dense) {
    if (index < model.sizes.layers) model.layers[static_cast<size_t>(index)].has_experts = false;
  }
}

Activation read_activation(Settings& config, const char* key, const char* fallback) {
  const std::string name = config.text(key, fallback);
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::kGeluTanh;
  if (name == "gelu") return Activation::kGelu;
  config.support(key, name == "silu" || name == "swish");
  return Activation::kSilu;
}

void read_config_gemma(Settings& config, Configuration& model) {
  model.activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh");
  model.norm_offset = 1;
  model.embedding_scale = std::sqrt(static_cast<double>(model.sizes.hidden));
  model.attention_scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar", 256));
  model.logit_cap = config.number("final_logit_softcapping", 0);
  // Gemma 2's models have it. No Gemma 3 does, and transformers reads it but leaves it out of attention.
  config.support("attn_logit_softcapping", !config.has("attn_logit_softcapping"));

  Settings by_layer = config.section("rope_parameters");
  const Settings full = by_layer.section("full_attention");
  const Settings sliding = by_layer.section("sliding_attention");
  by_layer.refuse_unread();
  config.support("rope_scaling", !config.has("rope_scaling") || !config.has("rope_parameters"));
  model.rotaries = {read_config_rotary(config.has("rope_scaling") ? config.section("rope_scaling") : full, config,
                                       config.positive("rope_theta", 1e6), model),
                    read_config_rotary(sliding, config, config.positive("rope_local_base_freq", 10000), model)};
}

Configuration read_config(Settings config, std::string_view type) {
  const Architecture& architecture = find_architecture(&Architecture::model_type, type);
  const Defaults& defaults = *std::ranges::find(kDefaults, type, &Defaults::model_type);
  Configuration model = start_configuration(architecture, read_config_sizes(config, defaults));
  model.mlp_width = config.size("intermediate_size", defaults.mlp_width);
  model.epsilon = config.number("rms_norm_eps", defaults.epsilon);
  model.may_tie_head = config.flag("tie_word_embeddings", type == "gemma3_text");
  const bool has_attention_bias = config.flag("attention_bias", false);
  model.biases = {has_attention_bias || type == "qwen2", has_attention_bias, config.flag("mlp_bias", false)};
  read_windows(config, defaults, model);
  if (architecture.has_experts) read_experts(config, model);
  if (type == "gemma3_text") {
    read_config_gemma(config, model);
  } else {
    model.activation = read_activation(config, "hidden_act", "silu");
    const Settings rope = config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
    model.rotaries = {read_config_rotary(rope, config, config.positive("rope_theta", 10000), model)};
  }
  config.support("is_causal", config.flag("is_causal", true));
  config.support("use_bidirectional_attention", !config.flag("use_bidirectional_attention", false));
  config.support("per_layer_config", !config.has("per_layer_config") || config.find("per_layer_config")->empty());
  return model;
}

}  // namespace

Checkpoint read_transformers_checkpoint(formats::Storage& storage) {
  const nlohmann::json document = parse_json_object(storage.model().bytes);
  Settings config(document);
  const std::string type = config.text("model_type");
  const bool sees_images = type == "gemma3";
  Configuration model =
      sees_images ? read_config(config.section("text_config"), "gemma3_text") : read_config(config, type);
  for (const char* key : {"quantization_config", "quantization"}) {
    require<UnsupportedError>(!config.has(key),
                              "its weights are quantised (see {:?} in config.json), and only floats are read from "
                              "safetensors. Load a GGUF file, or the original with quantize=",
                              key);
  }

  TensorTable tensors = read_safetensors(storage);
  tensors.ignore("rotary_emb.inv_freq");  // which old versions saved, and which follows from the settings
  if (sees_images) {
    for (const char* part : {"vision_tower.", "multi_modal_projector."}) tensors.ignore(part);
  }
  TensorNames names = transformers_names(model.architecture, tensors);
  return {std::move(model), std::move(names), std::move(tensors)};
}

}  // namespace pumice::language
