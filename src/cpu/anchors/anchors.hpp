// The routines for steps with an anchor. None is made for an empty result.
#pragma once

#include "cpu/routine.hpp"

namespace pumice::cpu {

enum class ConvolutionMethod : uint8_t {
  kGemm,
  kDepthwise,
  kWinograd,      ///< With the filter transformed at load, to four times its size.
  kLeanWinograd,  ///< With the filter transformed as it is used, kWinogradChannels at a time.
};

inline constexpr int64_t kWinogradChannels = 32;

/// Where the parts of a filter for Winograd's method lie, in floats. The first two are each cut into panels.
struct WinogradFilter {
  int64_t channels = 0;
  int64_t outputs = 0;
  bool is_lean = false;

  /// The points come first, as [points, channels], unless the filter is lean. Then come its own weights, as
  /// [3, 3, channels] for each run of kWinogradChannels.
  int64_t weights() const { return is_lean ? 0 : kWinogradPoints * channels * outputs; }
  /// For each channel, the size of its weights beside those of the channel with the largest.
  int64_t gains() const { return weights() + 3 * 3 * channels * outputs; }
  int64_t size() const { return gains() + channels; }
};

/// It depends on nothing that changes from run to run, because the filter is packed to suit it.
ConvolutionMethod choose_method(const plan::Step& step, bool has_constant_floats);

/// Whether a matmul's B is so narrow that the columns would leave most lanes empty. It is not packed then.
bool has_few_columns(const plan::Anchor& anchor);

std::unique_ptr<Routine> make_matmul(const plan::Step& step, Specializer& specializer);
std::unique_ptr<Routine> make_convolution(const plan::Step& step, Specializer& specializer);
std::unique_ptr<Routine> make_winograd(const plan::Step& step, bool is_lean, Specializer& specializer);
/// Pooling and depthwise convolution.
std::unique_ptr<Routine> make_sliding_window(const plan::Step& step, Specializer& specializer);
std::unique_ptr<Routine> make_attention(const plan::Step& step, Specializer& specializer);
std::unique_ptr<Routine> make_attention_matmul(const plan::Step& step, Specializer& specializer);

// These give null for a matmul that they do not suit.
/// For rounded activations, for experts, and for a row or two times narrow weights.
std::unique_ptr<Routine> make_gathered_matmul(const plan::Step& step, Specializer& specializer);
/// For very few rows or columns in f32.
std::unique_ptr<Routine> make_matvec(const plan::Step& step, Specializer& specializer);

}  // namespace pumice::cpu
