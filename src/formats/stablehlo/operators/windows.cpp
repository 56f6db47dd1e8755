// Sliding windows as StableHLO has them.
#include "formats/stablehlo/operators/windows.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::stablehlo {

Window make_window(const Integers& sizes, const Integers& strides, const Integers& dilations, Shape padding) {
  require<ModelError>(strides.size() == sizes.size() && dilations.size() == sizes.size(),
                      "there must be a stride and a dilation for each of {} axes", sizes.size());
  if (padding.empty()) padding.resize(2 * sizes.size());
  require<ModelError>(padding.size() == 2 * sizes.size(), "the padding must have two numbers for each of {} axes",
                      sizes.size());
  Window window;
  for (size_t i = 0; i < sizes.size(); ++i) {
    require<ModelError>(sizes[i] > 0 && strides[i] > 0 && dilations[i] > 0,
                        "a window's sizes, strides and dilations must be positive");
    window.push_back({sizes[i], strides[i], dilations[i], padding[2 * i], padding[2 * i + 1]});
  }
  return window;
}

Window read_window(const OperationCall& call, const Integers& sizes, std::string_view dilations, Shape padding) {
  return make_window(sizes, call.integers("window_strides", sizes.size(), 1), call.integers(dilations, sizes.size(), 1),
                     std::move(padding));
}

Value dilate_and_crop(Value x, int first, const Integers& dilations, Window& window, Value fill) {
  for (size_t i = 0; i < window.size(); ++i) {
    const int axis = first + static_cast<int>(i);
    require<ModelError>(dilations[i] > 0, "the input's dilations must be positive");
    x = spread(x, axis, dilations[i], fill);
    const Size size = x.size(axis);
    const Size low = window[i].pad_before;
    const Size high = window[i].pad_after;
    Builder& builder = x.builder();
    const Size before = builder.likely_max(low, 0);
    const Size after = builder.likely_max(high, 0);
    // If this is negative, the crop at one end reaches into the padding at the other, and only padding is left.
    const Size rest = size - (before - low) - (after - high);
    const Size kept = builder.likely_max(rest, 0);
    x = slice(x, axis, {kept == 0 ? 0 : before - low, kept, 1});
    window[i].pad_before = builder.choose(0, rest, before, max(0, low + size + high));
    window[i].pad_after = builder.choose(0, rest, after, 0);
  }
  return x;
}

Shape window_positions(Value x, int first, const Window& window) {
  Shape shape;
  for (const WindowAxis& axis : window)
    shape.push_back(x.builder().likely_max(axis.positions(x.size(first + std::ssize(shape))), 0));
  return shape;
}

// A short axis gets the padding for one position, which is then cut off. Where the builder may guess that the axis is
// long enough, neither leaves a trace.
Value slide_window(Value x, const Window& window, const std::function<Value(const Window&)>& kernel) {
  const Shape positions = window_positions(x, 1, window);
  Window padded = window;
  for (int axis = 1; WindowAxis& along : padded) {
    const Size lacking = along.span() - (along.pad_before + x.size(axis++) + along.pad_after);
    along.pad_after = along.pad_after + x.builder().likely_max(0, lacking);
  }
  Value y = kernel(padded);
  for (int axis = 1; const Size& count : positions) y = slice(y, axis++, {0, count, 1});
  return y;
}

Value gather_windows(Value x, const Window& window, Value fill) {
  const Shape places = window_positions(x, 0, window);
  Shape before;
  Shape after;
  for (const WindowAxis& axis : window) {
    before.push_back(axis.pad_before);
    after.push_back(axis.pad_after);
  }
  const int rank = x.rank();
  x = unsqueeze(pad(x, before, after, fill), {rank});
  for (int axis = 0; axis < rank; ++axis) {
    const WindowAxis& along = window[axis];
    if (along.size == 1 || places[axis] == 0) {
      x = slice(x, axis, {0, places[axis], along.stride});
      continue;
    }
    const Value starts = x.builder().iota(places[axis]) * static_cast<double>(along.stride);
    const Value taps = unsqueeze(starts, {1}) + x.builder().iota(along.size) * static_cast<double>(along.dilation);
    x = merge_axes(move_axis(gather(x, taps, axis, op::Gather::Bounds::kClamped), axis + 1, rank + 1), rank, rank + 2);
  }
  return x;
}

}  // namespace pumice::stablehlo
