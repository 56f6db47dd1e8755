// Generating tokens from a language model, for any number of streams at once.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <vector>

#include "pumice/model.hpp"

namespace pumice {

namespace generate {
class Session;
struct Stream;
}  // namespace generate

struct GeneratorOptions {
  std::optional<Device> device = {};  ///< By default, `get_first_device()`.
  Precision precision = Precision::kModel;
  Quantization quantize = Quantization::kNone;
  /// The most tokens in a stream, with its prompt. By default the model's own limit, or less where memory is short.
  std::optional<int64_t> context = {};
  int64_t max_streams = 32;  ///< How many share a step, at most 256. Further ones wait their turn.
  /// How many tokens' keys and values are kept, for all streams together. By default, memory decides.
  std::optional<int64_t> cache_tokens = {};
  /// How many layers run on the device. The rest run on the CPU. By default, as many as fit.
  std::optional<int64_t> gpu_layers = {};
  std::stop_token stop = {};  ///< Cancels the load.
};

/// The settings apply in this order, as in transformers.
struct SamplingOptions {
  double repetition_penalty =
      1;                   ///< Divides the positive logits of the stream's tokens so far, and multiplies the rest.
  double temperature = 1;  ///< With 0, each token is the first of the likeliest.
  int64_t top_k = 0;       ///< Keeps so many of the likeliest tokens, or with 0 all.
  double top_p = 1;        ///< Keeps the likeliest tokens until they have this much probability.
  double min_p = 0;        ///< Keeps the tokens that have this share of the likeliest one's probability.
  std::optional<uint64_t> seed = {};  ///< By default, a new one for each stream.
};

struct StreamOptions {
  std::optional<int64_t> max_tokens = {};  ///< By default, until the context is full.
  SamplingOptions sampling = {};
  std::vector<int32_t> stop_tokens = {};  ///< Any of these ends the stream, and is not given.
};

enum class FinishReason : uint8_t {
  kStop,    ///< A stop token came.
  kLength,  ///< It has `max_tokens`, or the context is full.
  kCancelled,
};

struct GeneratorStats {
  uint64_t running_streams = 0;  ///< Those that have a place in the batch.
  uint64_t waiting_streams = 0;
  uint64_t cache_tokens = 0;       ///< How many the cache can hold.
  uint64_t used_cache_tokens = 0;  ///< The part of it that running streams have.
  uint64_t layers = 0;
  uint64_t gpu_layers = 0;

  // These count from the load.
  uint64_t steps = 0;
  uint64_t prompt_tokens = 0;
  uint64_t cached_tokens = 0;  ///< Those of the prompts that were found in the cache.
  uint64_t generated_tokens = 0;
  uint64_t preemptions = 0;  ///< Times that a stream had to give up its place for a while.
  uint64_t recordings = 0;   ///< Times that kernels were chosen and recorded for new sizes.
};

/// The tokens that follow one prompt. It keeps its generator alive. Any thread may call any method at any time.
class PUMICE_API TokenStream {
 public:
  TokenStream(std::shared_ptr<generate::Session> session, std::shared_ptr<generate::Stream> stream)
      : session_(std::move(session)), stream_(std::move(stream)) {}
  TokenStream(TokenStream&&) noexcept = default;
  TokenStream& operator=(TokenStream&& other) noexcept;
  ~TokenStream() { close(); }

  /// The next token, or nothing at the end. If none is ready, the call runs a step for all streams, or waits for the
  /// thread that does. A call that is cancelled closes the stream, and throws.
  std::optional<int32_t> next(const std::stop_token& stop = {}) const;
  /// Frees its place, and drops the tokens that were not read. It does not wait.
  void close() const noexcept;

  /// Empty while there may be more to read, and after an error.
  std::optional<FinishReason> finish_reason() const;
  /// How many of the prompt's tokens were found in the cache. It is known with the first token.
  int64_t cached_tokens() const;

 private:
  std::shared_ptr<generate::Session> session_;
  std::shared_ptr<generate::Stream> stream_;
};

/// A language model with its cache of keys and values. Copies share it, and any number of threads may use it at once.
class PUMICE_API Generator {
 public:
  /// Loads a GGUF file, or a folder with config.json and safetensors.
  explicit Generator(const std::filesystem::path& path, const GeneratorOptions& options = {});

  /// Checks the arguments and returns at once. The prompt must leave the context room for a token.
  TokenStream start(std::span<const int32_t> prompt, const StreamOptions& options = {}) const;
  /// Compiles now all that any mix of streams can need, which is otherwise done in the step that first needs it.
  void warm_up(const std::stop_token& stop = {}) const;

  Device device() const;
  int64_t context() const;
  int64_t vocabulary_size() const;
  int64_t max_streams() const;
  GeneratorStats stats() const;

 private:
  std::shared_ptr<generate::Session> session_;
};

}  // namespace pumice
