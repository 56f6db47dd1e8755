// A decoder-only transformer from a GGUF file or a Hugging Face folder, as functions on the builder.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

#include "formats/storage.hpp"
#include "graph/composites/attention.hpp"
#include "graph/composites/experts.hpp"
#include "pumice/model.hpp"

namespace pumice::language {

struct Hyperparameters {
  int layers = 0;
  int64_t hidden = 0;
  int64_t vocabulary = 0;
  int64_t heads = 0;
  int64_t shared_heads = 0;  ///< Of keys and values.
  int64_t head_size = 0;
  int64_t max_positions = 0;  ///< The context that the model was made for. Later positions can be computed too.
};

struct OpenOptions {
  Precision precision = Precision::kModel;
  Quantization quantize = Quantization::kNone;
};

/// It never changes, and any number of threads may build graphs from it. Activations are f32, and each weight is the
/// same Literal in every graph. Build and compile inside `files().while_unchanged`.
class Decoder {
 public:
  /// Takes a GGUF file, a folder, or a folder's config.json. Throws ModelError for damaged files, UnsupportedError for
  /// an architecture, setting or tensor that is not understood, and InputError for options that do not suit the model.
  static std::shared_ptr<const Decoder> open(const std::filesystem::path& path, const OpenOptions& options);
  /// The storage's model is a GGUF file or a config.json.
  static std::shared_ptr<const Decoder> open(formats::Storage storage, const OpenOptions& options);

  const Hyperparameters& hyperparameters() const;
  const SourceFiles& files() const;
  /// What to compile with.
  Precision precision() const;
  DType cache_dtype() const;

  // The sizes of the weights as they are stored. A head that is tied to the embedding counts in both.
  uint64_t embedding_bytes() const;
  uint64_t layer_bytes(int layer) const;
  uint64_t head_bytes() const;
  /// Every weight, for reports.
  std::vector<Literal> constants() const;

  /// i32 or i64 [batch, length] -> [batch, length, hidden]. An id outside the vocabulary fails the run.
  Value embed(Value ids) const;

  /// `q` is [batch, heads, length, head size], and `k` and `v` are [batch, shared heads, length, head size]. All are
  /// in `cache_dtype()`, and rotated. The options have the scale and the bounds. The function stores `k` and `v` in its
  /// cache, adds the queries' offsets, and gives what `attention` does.
  using Attend = std::function<Value(int layer, Value q, Value k, Value v, AttentionOptions options)>;

  /// Applies the layers from `first` up to `end` to [batch, length, hidden]. `positions` is i32, and broadcasts to
  /// [batch, length]. Expert layers lay their rows out as `expert_rows` says, but never in tiles where `length` is the
  /// constant 1.
  ///
  /// LongRoPE (Phi-3) has other frequencies for long sequences, and keys that were cached under one set do not suit the
  /// other. `context`, the most tokens that any sequence will have, fixes the choice. Without it, each row of
  /// `positions` chooses by its greatest, as transformers does.
  Value layers(Value x, Value positions, int first, int end, const Attend& attend, std::optional<int64_t> context = {},
               ExpertRows expert_rows = ExpertRows::kTiled) const;

  /// [..., hidden] -> [..., vocabulary], through the last norm and the head.
  Value logits(Value x) const;

 private:
  struct Parts;

  explicit Decoder(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<const Parts> parts_;
};

}  // namespace pumice::language
