// Rotary position embeddings (RoPE): each pair's frequency, and the ways that those are scaled for long contexts.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "graph/operators.hpp"

namespace pumice::language {

/// Frequencies are f32, and are rounded where transformers rounds them. The last bit of one moves the angle at position
/// 100,000 by up to a hundredth.
struct Rotary {
  /// Unscaled, for the first `size` elements of a head. Throws ModelError unless those are pairs that it has.
  Rotary(double base, int64_t size, int64_t head_size);

  /// Linear scaling.
  void divide(double factor);
  /// With a factor for each pair.
  void divide(std::span<const double> factors);

  struct Llama3 {
    double factor;
    double low_turns;   ///< A pair that turns fewer times than this in the original context is divided by `factor`.
    double high_turns;  ///< One that turns more often stays, and those between are blended.
    double original_context;
  };
  void scale(const Llama3& scaling);

  /// The same idea, but blended by a pair's position.
  struct Yarn {
    double factor;
    double low_turns;
    double high_turns;
    double original_context;
    bool rounds_ends = true;
  };
  void scale(const Yarn& scaling);

  struct LongRope {
    std::vector<double> short_factors;
    std::vector<double> long_factors;  ///< For a sequence that is longer than the original context.
    int64_t original_context;
  };
  void scale(const LongRope& scaling);

  struct Angles {
    Value cosines;
    Value sines;
  };
  /// i32 [batch, length] -> [batch, 1, length, pairs]. See `Decoder::layers` for the context.
  Angles at(Value positions, std::optional<int64_t> context) const;

  double base;
  double amplitude = 1;        ///< Of the cosines and sines.
  std::vector<float> periods;  ///< The positions that each pair takes to turn by one radian, unscaled.
  std::vector<float> frequencies;
  std::vector<float> long_frequencies;  ///< Only of LongRoPE.
  int64_t short_context = 0;
};

/// The amplitudes that the two papers give for a context that is `factor` times the original.
double yarn_amplitude(double factor, double weight = 1);
double longrope_amplitude(double factor, int64_t original_context);

}  // namespace pumice::language
