// The routines for steps with an anchor. None is made for an empty result.
#pragma once

#include "cpu/routine.hpp"

namespace pumice::cpu {

enum class ConvolutionMethod : uint8_t { kProduct, kDepthwise };

/// It depends on nothing that changes from run to run, because the filter is packed to suit it.
ConvolutionMethod choose_method(const plan::Anchor& anchor);

std::unique_ptr<Routine> make_matmul(const plan::Step& step, Specializer& specializer);
std::unique_ptr<Routine> make_convolution(const plan::Step& step, Specializer& specializer);
/// Pooling and depthwise convolution.
std::unique_ptr<Routine> make_sliding_window(const plan::Step& step, Specializer& specializer);
std::unique_ptr<Routine> make_attention(const plan::Step& step, Specializer& specializer);

}  // namespace pumice::cpu
