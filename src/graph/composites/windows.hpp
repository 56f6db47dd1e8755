// Convolution and pooling with channels first: tensors are [n, c, spatial...].
#pragma once

#include <optional>

#include "graph/operators.hpp"

namespace pumice {

/// The element under each tap at each position of the window, as i32 [positions, size]. Those in the padding are out of
/// range.
Value window_taps(Builder& builder, const WindowAxis& axis, const Size& extent);

/// Pads so that the window has ceil(extent / stride) positions. An odd amount has its extra element after the axis,
/// unless `extra_before`.
void pad_to_same(WindowAxis& axis, const Size& extent, bool extra_before);
/// Pads further, so that a last window that only partly fits counts too, unless it would start in the padding.
Window with_partial_windows(Window window);

/// The filter is [o, c / groups, window...], and the bias [o].
Value convolve(Value x, Value filter, std::optional<Value> bias, const Window& window, int64_t groups);
/// The gradient of `convolve` with respect to its input. The filter is [c, o / groups, window...]. Padding removes
/// elements from the result, and adds zeros to it where it is negative.
Value convolve_transposed(Value x, Value filter, std::optional<Value> bias, const Window& window, int64_t groups);

Value max_pool(Value x, const Window& window);
Value sum_pool(Value x, const Window& window);
/// How many elements of `x` lie under each window, with as much padding as `counted` has. It is in the arithmetic type
/// of `x`, and broadcasts with the pooled tensor.
Value pool_counts(Value x, const Window& window, const Window& counted);
/// Divides the sums by `pool_counts`.
Value average_pool(Value x, const Window& window, const Window& counted);
/// Where in its channel the first greatest element of each window lies, as an i32 offset in row-major order.
Value max_pool_offsets(Value x, const Window& window);
/// The gradient with respect to an input of `shape`, from that of the pooled tensor and its offsets. It is widened.
Value max_pool_gradient(Value gradient, Value offsets, const Shape& shape, const Window& window);
/// The same for windows of any form, by a scatter.
Value scatter_to_offsets(Value gradient, Value offsets, const Shape& shape);

}  // namespace pumice
