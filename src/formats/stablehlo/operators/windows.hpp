// Sliding windows as StableHLO has them: on any axes, with holes in the input too, and with padding that may be
// negative.
#pragma once

#include <functional>

#include "formats/stablehlo/operation_call.hpp"

namespace pumice::stablehlo {

/// `padding` has two numbers for each axis, or none.
Window make_window(const Integers& sizes, const Integers& strides, const Integers& dilations, Shape padding);
/// The same, with the strides and dilations that the operation's attributes give.
Window read_window(const OperationCall& call, const Integers& sizes, std::string_view dilations, Shape padding);

// In these, the window covers the axes from `first` on.

/// Puts `fill` between the elements, and crops where the padding is negative. The window keeps the positive padding.
Value dilate_and_crop(Value x, int first, const Integers& dilations, Window& window, Value fill);
/// None along an axis that is too short for the window.
Shape window_positions(Value x, int first, const Window& window);

/// What `kernel`, a convolution or a pool, gives for `x`, which is [n, spatial..., c]. Unlike the kernel, this serves
/// an axis that turns out too short for the window.
Value slide_window(Value x, const Window& window, const std::function<Value(const Window&)>& kernel);

/// [positions..., taps], for a window on every axis.
Value gather_windows(Value x, const Window& window, Value fill);

}  // namespace pumice::stablehlo
