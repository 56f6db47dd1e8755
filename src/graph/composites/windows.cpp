// Convolution and pooling with channels first.
#include "graph/composites/windows.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "base/integers.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/scatter.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/composites/window_choices.hpp"

namespace pumice {
namespace {

// Up to this many taps or overlapping windows are spelled out, which makes one kernel of them.
constexpr int64_t kMaxSpelledTerms = 9;

bool has_few_terms(const Window& window, int64_t (*terms_of)(const WindowAxis&)) {
  double terms = 1;  // an integer could overflow
  for (const WindowAxis& axis : window) terms *= static_cast<double>(terms_of(axis));
  return terms <= kMaxSpelledTerms;
}

Value to_channels_last(Value x) { return move_axis(x, 1, -1); }

// The windows over a channels-last tensor, spelled out as [n, (position, tap)..., c].
struct Patches {
  Value values;
  Value inside;  // false in the padding
  Value offset;  // in the space, row-major
  Axes tap_axes;
};

Patches patches_of(Value x, const Window& window) {
  Builder& builder = x.builder();
  const int rank = 2 + 2 * static_cast<int>(window.size());
  Patches patches{x, builder.scalar(DType::kBool, 1), builder.scalar(DType::kI32, 0), {}};
  for (int i = 0; i < std::ssize(window); ++i) {
    const Value extent = index_scalar(builder, x.size(1 + i));
    const Value taps = window_taps(builder, window[i], x.size(1 + i));
    patches.values = gather(patches.values, taps, 1 + 2 * i, op::Gather::Bounds::kClamped);
    patches.inside = patches.inside & along_axis((taps >= 0) & (taps < extent), 1 + 2 * i, rank);
    patches.offset = patches.offset * extent + along_axis(taps, 1 + 2 * i, rank);
    patches.tap_axes.push_back(2 + 2 * i);
  }
  return patches;
}

// Integers, f64 and windows of many axes have no kernels of their own.
bool has_kernel(Value x, const Window& window) {
  return arithmetic_type(x.dtype()) == DType::kF32 && window.size() <= 3;
}

Value any_pool(ScalarOp op, Value x, const Window& window) {
  if (has_kernel(x, window)) return pool(op, x, window);
  const Patches patches = patches_of(x, window);
  const Value padding = x.builder().constant(Literal(identity_of(op, x.dtype())));
  return squeeze(reduce(op, select(patches.inside, patches.values, padding), patches.tap_axes), patches.tap_axes);
}

Value any_convolution(Value x, Value filter, const Window& window, int64_t groups) {
  if (has_kernel(x, window)) return convolution(x, filter, window, groups);
  const Patches patches = patches_of(x, window);
  const Value values = split_axis(select(patches.inside, patches.values, 0), -1, {groups, filter.size(-2), 1});
  // To [1, (1, tap)..., groups, c / groups, o / groups].
  filter = swap_axes(split_axis(filter, -1, {groups, floor_div(filter.size(-1), groups)}), -2, -3);
  Axes spread{0};
  for (const int axis : patches.tap_axes) spread.push_back(axis - 1);
  Axes summed = patches.tap_axes;
  summed.push_back(values.rank() - 2);
  const Value y = squeeze(reduce(ScalarOp::kAdd, values * unsqueeze(filter, spread), summed), summed);
  return merge_axes(y, y.rank() - 2, y.rank());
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

Value window_taps(Builder& builder, const WindowAxis& axis, const Size& extent) {
  require<ModelError>(builder.assume_at_most(1, axis.positions(extent)),
                      "a window of {} does not fit in a spatial size of {}", axis.span(), extent);
  const Value starts = builder.iota(axis.positions(extent)) * index_scalar(builder, axis.stride) -
                       index_scalar(builder, axis.pad_before);
  return unsqueeze(starts, {1}) + builder.iota(axis.size) * index_scalar(builder, axis.dilation);
}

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
  require<ModelError>(x.builder().assume_equal(x.size(1), filter.size(1) * groups),
                      "the input has {} channels, but the filter takes {} in each of {} groups", x.size(1),
                      filter.size(1), groups);
  Axes order = axis_range(2, filter.rank());
  order.insert(order.end(), {1, 0});
  return to_channels_first(any_convolution(to_channels_last(x), transpose(filter, order), window, groups), bias);
}

Value convolve_transposed(Value x, Value filter, std::optional<Value> bias, const Window& window, int64_t groups) {
  require_filter(x, filter, window, groups);
  Window of_phases;
  Shape before(x.rank(), 0);
  Shape after(x.rank(), 0);
  for (size_t i = 0; i < window.size(); ++i) {
    const WindowAxis& axis = window[i];
    const int64_t taps = ceil_div(axis.span(), axis.stride);
    // Whole strides that would be cropped are not computed, so long as a position remains for each of the input's.
    int64_t spare = taps - 1;
    const auto padding_for = [&](const Size& cropped, Size& added) {
      const int64_t saved = cropped.is_constant() ? std::clamp<int64_t>(cropped.constant() / axis.stride, 0, spare) : 0;
      spare -= saved;
      added = saved * axis.stride - cropped;
      return taps - 1 - saved;
    };
    of_phases.push_back({.size = taps,
                         .pad_before = padding_for(axis.pad_before, before[1 + i]),
                         .pad_after = padding_for(axis.pad_after + taps * axis.stride - axis.span(), after[1 + i])});
  }
  Value y = any_convolution(to_channels_last(x), filter_of_phases(filter, window, groups), of_phases, groups);
  y = interleave_phases(y, window, groups, filter.size(1));
  return to_channels_first(pad_or_crop(y, before, after, scalar_like(y, 0)), bias);
}

Value max_pool(Value x, const Window& window) {
  return to_channels_first(any_pool(ScalarOp::kMax, to_channels_last(x), window));
}
Value sum_pool(Value x, const Window& window) {
  return to_channels_first(any_pool(ScalarOp::kAdd, to_channels_last(x), window));
}

Value pool_counts(Value x, const Window& window, const Window& counted) {
  Builder& builder = x.builder();
  Value count = builder.scalar(arithmetic_type(x.dtype()), 1);
  for (int i = 0; i < std::ssize(window); ++i) {
    if (window[i].pad_before == counted.at(i).pad_before && is_at_most(window[i].pad_after, counted[i].pad_after)) {
      count = count * static_cast<double>(window[i].size);
      continue;
    }
    const Value taps = window_taps(builder, window[i], x.size(2 + i));
    const Value is_counted = (taps >= index_scalar(builder, -counted[i].pad_before)) &
                             (taps < index_scalar(builder, x.size(2 + i) + counted[i].pad_after));
    count =
        count * along_axis(squeeze(reduce(ScalarOp::kAdd, cast(is_counted, count.dtype()), {1}), {1}), 2 + i, x.rank());
  }
  return count;
}

Value average_pool(Value x, const Window& window, const Window& counted) {
  const Value sum = widen(any_pool(ScalarOp::kAdd, to_channels_last(x), window));
  const Value count = pool_counts(x, window, counted);
  return to_channels_first(cast(sum / (count.rank() == 0 ? count : to_channels_last(count)), x.dtype()));
}

Value max_pool_offsets(Value x, const Window& window) {
  if (has_few_terms(window, [](const WindowAxis& axis) { return axis.size; })) {
    // Testing for the pool's own maximum would be unsafe: a driver may round `x` otherwise in another kernel.
    const auto replaces = [](Value kept, Value candidate) { return ~(kept >= candidate) & ~is_nan(kept); };
    return to_channels_first(choose_in_windows(to_channels_last(x), axis_range(1, x.rank() - 1), window, replaces));
  }
  const Patches patches = patches_of(to_channels_last(x), window);
  const Value greatest = unsqueeze(to_channels_last(max_pool(x, window)), patches.tap_axes);
  const Value is_greatest = patches.inside & (equal(patches.values, greatest) | is_nan(patches.values));
  const Value first = reduce(ScalarOp::kMin, select(is_greatest, patches.offset, kMaxElements), patches.tap_axes);
  return to_channels_first(squeeze(first, patches.tap_axes));
}

Value max_pool_gradient(Value gradient, Value offsets, const Shape& shape, const Window& window) {
  if (!has_few_terms(window, [](const WindowAxis& axis) { return ceil_div(axis.span(), axis.stride); }))
    return scatter_to_offsets(gradient, offsets, shape);
  Shape channels_last = shape;
  std::rotate(channels_last.begin() + 1, channels_last.begin() + 2, channels_last.end());
  const Value source = to_channels_last(widen(gradient));
  return to_channels_first(scatter_to_choices(source, to_channels_last(cast(offsets, DType::kI32)), channels_last,
                                              axis_range(1, source.rank() - 1), window, scalar_like(source, 0),
                                              [](Value total, Value term) { return total + term; }));
}

Value scatter_to_offsets(Value gradient, Value offsets, const Shape& shape) {
  const auto by_channel = [](Value x) { return merge_axes(x, 2, x.rank()); };
  const Value source = by_channel(widen(gradient));
  const Value zeros = by_channel(broadcast_to(scalar_like(source, 0), shape));
  return reshape(scatter_elements(zeros, by_channel(offsets), source, 2, ScalarOp::kAdd), shape);
}

}  // namespace pumice
