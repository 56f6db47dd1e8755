// The routines for steps with an anchor. None is made for an empty result.
#pragma once

#include "cpu/routine.hpp"

namespace pumice::cpu {

enum class ConvolutionMethod : uint8_t {
  kProduct,
  kDepthwise,
  kWinograd,      ///< With the filter transformed at load, to four times its size.
  kLeanWinograd,  ///< With the filter transformed as it is used, kWinogradChannels at a time.
};

inline constexpr int64_t kWinogradChannels = 32;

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

// These put the depth in the lanes, for want of anything else to fill them. They give null for a step that they do not
// suit.
std::unique_ptr<Routine> make_thin_matmul(const plan::Step& step, Specializer& specializer);
std::unique_ptr<Routine> make_thin_attention(const plan::Step& step, Specializer& specializer);

}  // namespace pumice::cpu
