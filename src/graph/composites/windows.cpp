// Convolution and pooling with channels first.
#include "graph/composites/windows.hpp"

#include "base/check.hpp"
#include "base/integers.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

Value to_channels_last(Value x) {
  require<UnsupportedError>(x.dtype() != DType::kF64, "convolution and pooling of f64 are not supported");
  return move_axis(x, 1, -1);
}

// Adds the bias while channels are last, where it can join the kernel that makes `y`.
Value to_channels_first(Value y, std::optional<Value> bias = {}) {
  if (bias) {
    require<ModelError>(bias->rank() == 1 && y.builder().assume_equal(bias->size(0), y.size(-1)),
                        "the bias is {}, but there are {} output channels", bias->type(), y.size(-1));
  }
  return move_axis(bias ? y + *bias : y, -1, 1);
}

void require_filter(Value x, Value filter, const Window& window, int64_t groups) {
  require<ModelError>(x.rank() == std::ssize(window) + 2 && filter.rank() == x.rank(),
                      "the filter {} does not suit the input {}", filter.type(), x.type());
  require<ModelError>(groups > 0, "the number of groups is {}", groups);
}

// Output element q * stride + phase takes the taps phase, phase + stride, ... from the inputs q, q - 1, ... So each
// phase is a plain convolution. This is the filter that computes them all, as channels [groups, phases..., o / groups].
Value filter_of_phases(Value filter, const Window& window, int64_t groups) {
  const int count = static_cast<int>(window.size());
  Axes taps;
  Axes phases;
  filter = split_axis(filter, 0, {groups, floor_div(filter.size(0), groups)});
  for (int i = 0; i < count; ++i) {
    const int axis = 3 + 2 * i;
    const int64_t stride = window[i].stride;
    const int64_t length = round_up(window[i].span(), stride);
    filter = pad_or_crop(dilate(filter, axis, window[i].dilation), axis, 0, length - window[i].span());
    filter = reverse(split_axis(filter, axis, {length / stride, stride}), axis);
    taps.push_back(axis);
    phases.push_back(axis + 1);
  }
  Axes order = taps;
  order.insert(order.end(), {1, 0});
  order.insert(order.end(), phases.begin(), phases.end());
  order.push_back(2);
  return merge_axes(transpose(filter, order), count + 1, filter.rank());
}

// [n, positions..., groups * phases... * channels] -> [n, (position, phase)..., groups * channels]
Value interleave_phases(Value y, const Window& window, int64_t groups, const Size& channels) {
  const int count = static_cast<int>(window.size());
  Shape parts{groups};
  Shape result{y.size(0)};
  Axes order{0};
  for (int i = 0; i < count; ++i) {
    parts.emplace_back(window[i].stride);
    result.push_back(y.size(1 + i) * window[i].stride);
    order.insert(order.end(), {1 + i, count + 2 + i});
  }
  order.insert(order.end(), {count + 1, 2 * count + 2});
  return reshape(transpose(split_axis(y, -1, joined(parts, {channels})), order), joined(result, {channels * groups}));
}

}  // namespace

void pad_to_same(WindowAxis& axis, const Size& extent, bool extra_before) {
  const Size total = max((ceil_div(extent, axis.stride) - 1) * axis.stride + axis.span() - extent, 0);
  axis.pad_before = floor_div(total + (extra_before ? 1 : 0), 2);
  axis.pad_after = total - axis.pad_before;
}

Window with_partial_windows(Window window) {
  for (WindowAxis& axis : window) axis.pad_after = min(axis.pad_after + axis.stride - 1, axis.span() - 1);
  return window;
}

Value convolve(Value x, Value filter, std::optional<Value> bias, const Window& window, int64_t groups) {
  require_filter(x, filter, window, groups);
  Axes order = axis_range(2, filter.rank());
  order.insert(order.end(), {1, 0});
  return to_channels_first(convolution(to_channels_last(x), transpose(filter, order), window, groups), bias);
}

Value convolve_transposed(Value x, Value filter, std::optional<Value> bias, const Window& window, int64_t groups) {
  require_filter(x, filter, window, groups);
  Window of_phases;
  for (const WindowAxis& axis : window) {
    const int64_t taps = ceil_div(axis.span(), axis.stride);
    of_phases.push_back({.size = taps, .pad_before = taps - 1, .pad_after = taps - 1});
  }
  Value y = convolution(to_channels_last(x), filter_of_phases(filter, window, groups), of_phases, groups);
  y = interleave_phases(y, window, groups, filter.size(1));
  Shape before(y.rank(), 0);
  Shape after(y.rank(), 0);
  for (size_t i = 0; i < window.size(); ++i) {
    const WindowAxis& axis = window[i];
    before[1 + i] = -axis.pad_before;
    after[1 + i] = axis.span() - round_up(axis.span(), axis.stride) - axis.pad_after;
  }
  return to_channels_first(pad_or_crop(y, before, after, scalar_like(y, 0)), bias);
}

Value max_pool(Value x, const Window& window) {
  const bool is_byte = x.dtype() == DType::kI8 || x.dtype() == DType::kU8;
  const Value y = pool(ScalarOp::kMax, to_channels_last(is_byte ? cast(x, DType::kF32) : x), window);
  return to_channels_first(cast(y, x.dtype()));
}

Value sum_pool(Value x, const Window& window) {
  return to_channels_first(pool(ScalarOp::kAdd, to_channels_last(x), window));
}

Value average_pool(Value x, const Window& window, const Window& counted) {
  Builder& builder = x.builder();
  const Value sum = widen(pool(ScalarOp::kAdd, to_channels_last(x), window));
  Value count = scalar_like(sum, 1);
  for (int i = 0; i < std::ssize(window); ++i) {
    WindowAxis rest = window[i];
    rest.pad_before = rest.pad_before - counted[i].pad_before;
    rest.pad_after = max(rest.pad_after - counted[i].pad_after, 0);
    if (rest.pad_before == 0 && rest.pad_after == 0) {
      count = count * static_cast<double>(rest.size);
      continue;
    }
    const Size extent = counted[i].pad_before + x.size(2 + i) + counted[i].pad_after;
    const Value starts = builder.iota(sum.size(1 + i)) * static_cast<double>(rest.stride) -
                         builder.size_scalar(DType::kI32, rest.pad_before);
    const Value taps = unsqueeze(starts, {1}) + builder.iota(rest.size) * static_cast<double>(rest.dilation);
    const Value inside = (taps >= 0) & (taps < builder.size_scalar(DType::kI32, extent));
    count = count * along_axis(reduce(ScalarOp::kAdd, cast(inside, sum.dtype()), {1}), 1 + i, x.rank());
  }
  return to_channels_first(cast(sum / count, x.dtype()));
}

Value max_pool_offsets(Value x, const Window& window) {
  Builder& builder = x.builder();
  const Value greatest = max_pool(x, window);
  // Each spatial axis becomes two: the window's position, and the tap within it.
  const int rank = 2 + 2 * static_cast<int>(window.size());
  Value patches = x;
  Value offset = builder.scalar(DType::kI32, 0);
  Value inside = builder.scalar(DType::kBool, 1);
  Axes tap_axes;
  for (int i = 0; i < std::ssize(window); ++i) {
    const WindowAxis& axis = window[i];
    const Value extent = builder.size_scalar(DType::kI32, x.size(2 + i));
    const Value starts = builder.iota(greatest.size(2 + i)) * static_cast<double>(axis.stride) -
                         builder.size_scalar(DType::kI32, axis.pad_before);
    const Value taps = unsqueeze(starts, {1}) + builder.iota(axis.size) * static_cast<double>(axis.dilation);
    patches = gather(patches, taps, 2 + 2 * i, op::Gather::Bounds::kClamped);
    offset = offset * extent + along_axis(taps, 2 + 2 * i, rank);
    inside = inside & along_axis((taps >= 0) & (taps < extent), 2 + 2 * i, rank);
    tap_axes.push_back(3 + 2 * i);
  }
  const Value is_greatest = inside & (equal(patches, unsqueeze(greatest, tap_axes)) | is_nan(patches));
  return squeeze(reduce(ScalarOp::kMin, select(is_greatest, offset, kMaxElements), tap_axes), tap_axes);
}

}  // namespace pumice
