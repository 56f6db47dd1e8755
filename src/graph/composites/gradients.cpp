// Gradients that are more than a few elementwise operations.
#include "graph/composites/gradients.hpp"

#include "graph/composites/shapes.hpp"
#include "graph/composites/windows.hpp"

namespace pumice {

// It is itself a convolution, in which the batch and the channels trade places, as do strides and dilations.
Value filter_gradient(Value x, Value gradient, const Window& window, int64_t groups) {
  Window swapped;
  for (int i = 0; i < std::ssize(window); ++i) {
    WindowAxis& axis = swapped.emplace_back(WindowAxis{.size = Builder::require_static(gradient.size(2 + i)),
                                                       .stride = window[i].dilation,
                                                       .dilation = window[i].stride,
                                                       .pad_before = window[i].pad_before});
    axis.pad_after = max(window[i].span() + axis.span() - 1 - x.size(2 + i) - axis.pad_before, 0);
  }
  const Value by_channel = merge_axes(swap_axes(split_axis(x, 1, {groups, floor_div(x.size(1), groups)}), 0, 2), 1, 3);
  Value result = convolve(by_channel, swap_axes(gradient, 0, 1), std::nullopt, swapped, groups);
  for (int i = 0; i < std::ssize(window); ++i) result = slice(result, 2 + i, {0, window[i].size, 1});
  return swap_axes(result, 0, 1);
}

}  // namespace pumice
