// Fits a model and its cache into memory.
#include "generate/placement.hpp"

#include <algorithm>
#include <bit>

#include "base/check.hpp"
#include "base/log.hpp"
#include "generate/step.hpp"
#include "hal/hal.hpp"

namespace pumice::generate {
namespace {

// Layers go to the CPU before a default context is cut below this.
constexpr int64_t kLeastContext = 4096;
// By default the cache takes half of the memory that is left, but no more than the weights do, or than this.
constexpr int64_t kModestCacheBytes = int64_t{1} << 30;

// Longer chunks make better use of a large GPU. A CPU gains nothing from them, and its caches lose.
constexpr int64_t kLongChunk = 2048;
constexpr int64_t kShortChunk = 512;
// What a token in a chunk needs at most for each element of its hidden state. A feed-forward layer is several times as
// wide, and has two projections.
constexpr int64_t kWorkingBytesPerElement = 64;
// The logits, and what sampling makes of them.
constexpr int64_t kWorkingBytesPerLogit = 16;

const Target& target_of(const Device& device) { return hal_of(device)->target(); }

int64_t free_bytes(const Device& device) {
  const MemoryStats memory = device.memory_stats();
  return static_cast<int64_t>(memory.budget_bytes - std::min(memory.live_bytes, memory.budget_bytes));
}

// What a stage needs of its device.
class Footprint {
 public:
  explicit Footprint(const Decoder& decoder) : decoder_(decoder), shape_(decoder.hyperparameters()) {}

  int64_t weight_bytes(const Stage& stage) const {
    uint64_t bytes = stage.first_layer == 0 ? decoder_.embedding_bytes() : 0;
    for (int layer = stage.first_layer; layer < stage.end_layer; ++layer) bytes += decoder_.layer_bytes(layer);
    return static_cast<int64_t>(bytes + (stage.end_layer == shape_.layers ? decoder_.head_bytes() : 0));
  }

  // A chunk works on a copy of one layer's keys and values, which counts as one more layer.
  int64_t bytes_per_token(const Stage& stage) const {
    return (stage.end_layer - stage.first_layer + 1) * 2 * key_bytes();
  }

  // What is left for the cache.
  int64_t spare_bytes(const Stage& stage, const Limits& limits) const {
    return free_bytes(stage.device) - weight_bytes(stage) - limits.chunk * shape_.hidden * kWorkingBytesPerElement -
           limits.padded_rows(limits.streams) * shape_.vocabulary * kWorkingBytesPerLogit;
  }

  bool fits(const Stage& stage, const Limits& limits, int64_t tokens) const {
    return tokens <= spare_bytes(stage, limits) / bytes_per_token(stage);
  }

  // A layer's keys are one tensor, which a kernel must be able to bind.
  int64_t most_tokens(const Device& device) const {
    const Target& target = target_of(device);
    const uint64_t bytes = std::min({target.max_binding_bytes, target.max_buffer_bytes,
                                     static_cast<uint64_t>(kMaxElements) * size_of(decoder_.cache_dtype())});
    return static_cast<int64_t>(bytes) / key_bytes() / kPageTokens * kPageTokens;
  }

 private:
  int64_t key_bytes() const {
    return shape_.shared_heads * shape_.head_size * static_cast<int64_t>(size_of(decoder_.cache_dtype()));
  }

  const Decoder& decoder_;
  const language::Hyperparameters& shape_;
};

void check_options(const GeneratorOptions& options, int64_t max_positions) {
  require<InputError>(options.max_streams >= 1 && options.max_streams <= kMaxRows,
                      "max_streams is {}, but must be from 1 to {}", options.max_streams, kMaxRows);
  require<InputError>(!options.context || (*options.context >= 2 && *options.context <= max_positions),
                      "context is {}, but must be from 2 to the model's limit of {}", options.context.value_or(0),
                      max_positions);
  const int64_t least = options.context.value_or(2);
  require<InputError>(options.cache_tokens.value_or(least) >= least,
                      "cache_tokens is {}, but the cache must hold a context of {} tokens",
                      options.cache_tokens.value_or(0), least);
  require<InputError>(options.gpu_layers.value_or(0) >= 0, "gpu_layers is {}, but must be 0 or more",
                      options.gpu_layers.value_or(0));
}

// The device takes the last layers, since it then also has the head, which is as large as several of them.
std::vector<Stage> split_layers(const Device& device, int layers, int on_device) {
  if (on_device == layers) return {{device, 0, layers}};
  std::vector<Stage> stages{{get_device("cpu"), 0, layers - on_device}};
  if (on_device > 0) stages.push_back({device, layers - on_device, layers});
  return stages;
}

Limits step_limits(const std::vector<Stage>& stages, int64_t streams) {
  const Target& first = target_of(stages.front().device);
  return {.streams = streams,
          .chunk = kShortChunk,
          .pads_batches = target_of(stages.back().device).compiles_kernels,
          .has_cheap_rows = first.fragment.has_value() && !first.is_emulated,
          .has_lazy_memory = first.has_host_memory};
}

std::vector<Stage> choose_stages(const Footprint& footprint, const Device& device, int layers, int64_t tokens,
                                 const GeneratorOptions& options) {
  if (target_of(device).has_host_memory) return split_layers(device, layers, layers);
  if (options.gpu_layers)
    return split_layers(device, layers, static_cast<int>(std::min<int64_t>(*options.gpu_layers, layers)));
  const Limits limits = step_limits({{device}}, options.max_streams);
  int on_device = layers;
  while (on_device > 0 && !footprint.fits({device, layers - on_device, layers}, limits, tokens)) --on_device;
  if (on_device < layers) {
    log_message(LogLevel::kWarning,
                fmt::format("{} has {} MiB free, which is too little for the model and a cache of {} tokens, so {} of "
                            "the {} layers run on the CPU",
                            device.info().uri, free_bytes(device) >> 20, tokens, layers - on_device, layers));
  }
  return split_layers(device, layers, on_device);
}

}  // namespace

int64_t Limits::padded_rows(int64_t rows) const {
  return pads_batches ? static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(rows))) : rows;
}

int64_t Limits::rows_with_prompt(int64_t decoding) const {
  const int64_t usual = padded_rows(decoding);
  if (has_cheap_rows && usual <= 32) return std::max<int64_t>(4 * usual, 16);
  return std::clamp<int64_t>(2 * usual, 4, kMaxRows);
}

int64_t Limits::max_rows() const { return streams == 1 ? 1 : rows_with_prompt(streams - 1); }

// A size of 1 would have kernels of its own.
int64_t Limits::table_width() const { return std::max<int64_t>(2, ceil_div(context, kPageTokens)); }

Placement place(const Decoder& decoder, const Device& device, const GeneratorOptions& options) {
  const auto& shape = decoder.hyperparameters();
  check_options(options, shape.max_positions);
  const Footprint footprint(decoder);
  const int64_t context = options.context.value_or(shape.max_positions);
  const int64_t least = options.cache_tokens.value_or(options.context.value_or(std::min(context, kLeastContext)));
  const std::vector<Stage> stages = choose_stages(footprint, device, shape.layers, least, options);

  Limits limits = step_limits(stages, options.max_streams);
  if (!target_of(stages.front().device).has_host_memory) {
    limits.chunk = kLongChunk;
    if (!footprint.fits(stages.front(), limits, 2 * std::min(least, kMaxElements))) limits.chunk = kShortChunk;
  }

  int64_t tokens = options.cache_tokens.value_or(round_up(context, kPageTokens) * options.max_streams);
  for (const Stage& stage : stages) {
    const int64_t most = footprint.most_tokens(stage.device);
    const bool is_asked_for = options.cache_tokens || options.context;
    require<InputError>(most >= (is_asked_for ? least : kPageTokens),
                        "a cache of {} tokens is too large for {}, which can address {}", least,
                        stage.device.info().uri, most);
    if (options.cache_tokens) continue;
    const int64_t bytes =
        std::min(footprint.spare_bytes(stage, limits) / 2, std::max(footprint.weight_bytes(stage), kModestCacheBytes));
    tokens = std::min({tokens, most, std::max(least, bytes / footprint.bytes_per_token(stage))});
  }
  limits.pages = ceil_div(tokens, kPageTokens);
  limits.context = std::min(context, limits.pages * kPageTokens);
  return {stages, limits};
}

}  // namespace pumice::generate
