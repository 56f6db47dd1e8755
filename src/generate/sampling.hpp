// The graphs that turn logits into tokens. Each has "rows" rows, and every row its own settings.
#pragma once

#include <array>
#include <memory>
#include <span>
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

/// One row of a sampler's input "settings". The default is for a row that draws nothing.
struct RowSettings {
  static RowSettings of(const Draw& draw, int64_t position);

  int32_t slot = op::Scatter::kNowhere;
  int32_t position = 0;
  std::array<uint32_t, 2> seed = {};
  float inverse_temperature = 1;
  float top_k = 1;
  float top_p = 1;
  float min_p = 0;
};
inline constexpr int64_t kSettingsWords = sizeof(RowSettings) / sizeof(int32_t);

/// From "logits" and "settings", i32 [rows, kSettingsWords], gives "tokens", i32 [rows], and writes them to their slots.
/// A row's random numbers depend only on its seed and position.
std::shared_ptr<const Source> sampler_source(Sampler sampler, int64_t vocabulary, const TensorInfo& slots,
                                             const Target& target);

/// Gives "logits" with a row's "penalty", f32 [rows], on the tokens in "seen", u32 [rows, words], and on its latest,
/// "tokens", i32 [rows].
std::shared_ptr<const Source> penalty_source(int64_t vocabulary, const TensorInfo& slots);

}  // namespace pumice::generate
