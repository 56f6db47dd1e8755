// Sliding windows as StableHLO has them: on any axes, with holes in the input too, and with padding that may be
// negative.
#pragma once

#include "formats/stablehlo/call.hpp"

namespace pumice::stablehlo {

/// `padding` has two numbers for each axis, or none.
Window read_window(const Call& call, const Integers& sizes, std::string_view dilations, Integers padding);

// In these, the window covers the axes from `first` on.

/// Puts `fill` between the elements, and removes those that negative padding does. The window keeps the rest.
Value dilate_and_crop(Value x, int first, const Integers& dilations, Window& window, Value fill);
Shape window_positions(Value x, int first, const Window& window);

/// [positions..., taps], for a window on every axis.
Value gather_windows(Value x, const Window& window, Value fill);

}  // namespace pumice::stablehlo
