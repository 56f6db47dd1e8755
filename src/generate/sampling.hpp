// The graphs that turn logits into tokens. Each has "rows" rows, and every row its own settings.
#pragma once

#include <memory>
#include <vector>

#include "base/target.hpp"
#include "generate/step.hpp"
#include "graph/source.hpp"

namespace pumice::generate {

/// A way to draw tokens, which leaves out the work that some settings do not need.
enum class Sampler : uint8_t {
  kGreedy,
  kUnranked,  ///< For neither top_k nor top_p.
  kNucleus,   ///< For top_p without top_k.
  kFew,       ///< For a small top_k, on a device that selects quickly.
  kGeneral,
};

/// The samplers that `choose_sampler` may give for this device.
std::vector<Sampler> samplers_for(const Target& target);
Sampler choose_sampler(const SamplingOptions& options, int64_t vocabulary, const Target& target);

/// What a sampler takes beside the logits. A row draws nothing until it is set.
class SamplerInputs {
 public:
  SamplerInputs(Sampler sampler, int64_t rows, int64_t vocabulary);

  /// The row's random numbers depend only on the draw's seed and the position of its token.
  void set(int64_t row, const Draw& draw, int64_t position);
  /// They borrow from this.
  std::vector<Input> with_logits(const Array& logits) const;

 private:
  int64_t runners_;
  std::vector<int32_t> slots_;
  std::vector<float> settings_;
  std::vector<float> times_;
};

/// Gives "tokens", i32 [rows], and writes them to their slots.
std::shared_ptr<const Source> sampler_source(Sampler sampler, int64_t vocabulary, const TensorInfo& slots,
                                             const Target& target);

/// Gives "logits" with a row's "penalty", f32 [rows], on the tokens in "seen", u32 [rows, words], and on its latest,
/// "tokens", i32 [rows].
std::shared_ptr<const Source> penalty_source(int64_t vocabulary, const TensorInfo& slots);

}  // namespace pumice::generate
