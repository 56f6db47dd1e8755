// Convolutions and pools.
#include "formats/onnx/operators/windows.hpp"

#include <algorithm>
#include <utility>

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/resampling.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/composites/windows.hpp"

namespace pumice::onnx {
namespace {

// A list of `count` numbers that are at least `least`, which is also their default.
Integers per_axis(const Call& call, std::string_view name, size_t count, int64_t least) {
  Integers values = call.integers(name, Integers());
  if (values.empty()) values.assign(count, least);
  require<ModelError>(values.size() == count, "{} has {} values, but must have {}", name, values.size(), count);
  const auto is_in_range = [&](int64_t value) { return value >= least && value <= kMaxElements; };
  require<ModelError>(std::ranges::all_of(values, is_in_range), "{} must be at least {} and below 2^31", name, least);
  return values;
}

std::string_view auto_pad(const Call& call) {
  return call.choice("auto_pad", {"NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"});
}

// With the padding that is written out, whatever auto_pad says.
Window explicit_window(const Call& call, Value x, const Integers& sizes) {
  const size_t count = sizes.size();
  require<ModelError>(count > 0 && count + 2 == x.shape().size(), "a window of {} axes cannot slide over {}", count,
                      x.type());
  const Integers strides = per_axis(call, "strides", count, 1);
  const Integers dilations = per_axis(call, "dilations", count, 1);
  const Integers pads = auto_pad(call) == "VALID" ? Integers(2 * count, 0) : per_axis(call, "pads", 2 * count, 0);
  Window window;
  for (size_t i = 0; i < count; ++i) {
    require<ModelError>(sizes[i] > 0 && sizes[i] <= kMaxElements, "a window has the size {}", sizes[i]);
    window.push_back({sizes[i], strides[i], dilations[i], pads[i], pads[count + i]});
  }
  return window;
}

Window padded_window(const Call& call, Value x, const Integers& sizes) {
  Window window = explicit_window(call, x, sizes);
  if (!auto_pad(call).starts_with("SAME")) return window;
  for (size_t i = 0; i < window.size(); ++i) pad_to_same(window[i], x.shape()[2 + i], auto_pad(call) == "SAME_LOWER");
  return window;
}

Integers filter_sizes(const Call& call, Value filter) {
  Integers sizes;
  for (const Size& size : sizes_between(filter, 2, filter.rank())) sizes.push_back(Builder::require_static(size));
  require<ModelError>(call.integers("kernel_shape", sizes) == sizes, "kernel_shape does not match the filter {}",
                      filter.type());
  return sizes;
}

Value conv(const Call& call) {
  return convolve(call[0], call[1], call.optional(2), convolution_window(call, call[0], call[1]),
                  call.integer("group", 1));
}

// Any `pads` stand in for the attribute.
Value conv_transpose(const Call& call, const Shape& pads, std::optional<Value> bias) {
  const Value x = call[0];
  Window window = explicit_window(call, x, filter_sizes(call, call[1]));
  require<ModelError>(pads.empty() || pads.size() == 2 * window.size(), "there are {} pads for {} spatial axes",
                      pads.size(), window.size());
  const Integers extra = per_axis(call, "output_padding", window.size(), 0);
  const Integers wanted = call.integers("output_shape", Integers());
  require<ModelError>(wanted.empty() || wanted.size() == window.size() || wanted.size() == x.shape().size(),
                      "output_shape has {} values for {} spatial axes", wanted.size(), window.size());
  for (size_t i = 0; i < window.size(); ++i) {
    WindowAxis& axis = window[i];
    const Size& extent = x.shape()[2 + i];
    if (!pads.empty()) {
      axis.pad_before = pads[i];
      axis.pad_after = pads[window.size() + i];
    }
    if (!wanted.empty() || auto_pad(call).starts_with("SAME")) {
      const Size size = wanted.empty() ? extent * axis.stride : wanted[wanted.size() - window.size() + i];
      const Size total = (extent - 1) * axis.stride + axis.span() + extra[i] - size;
      axis.pad_before = max(floor_div(total + (auto_pad(call) == "SAME_UPPER" ? 0 : 1), 2), 0);
      axis.pad_after = total - axis.pad_before;
    }
    axis.pad_after = axis.pad_after - extra[i];
  }
  return convolve_transposed(x, call[1], bias, window, call.integer("group", 1));
}

Window pool_window(const Call& call) {
  const Window window = padded_window(call, call[0], call.integers("kernel_shape"));
  return call.flag("ceil_mode") && !auto_pad(call).starts_with("SAME") ? with_partial_windows(window) : window;
}

Axes spatial_axes(Value x) {
  require<ModelError>(x.rank() >= 2, "the input is {}, but must have a batch and channels", x.type());
  return axis_range(2, x.rank());
}

Items max_pool(const Call& call) {
  const Value x = call[0];
  const Window window = pool_window(call);
  if (!call.is_used(1)) return {pumice::max_pool(x, window)};
  const auto number = [&](const Size& size) { return index_scalar(call.builder(), size); };
  Value offset = max_pool_offsets(x, window);
  if (call.flag("storage_order")) {  // to column-major
    Value rest = std::exchange(offset, number(0));
    for (int axis = x.rank() - 1; axis >= 2; --axis) {
      offset = offset * number(x.size(axis)) + rest % number(x.size(axis));
      rest = rest / number(x.size(axis));
    }
  }
  const Value channel = positions(x, 0) * number(x.size(1)) + positions(x, 1);
  return {pumice::max_pool(x, window),
          cast(channel * number(element_count(sizes_between(x, 2, x.rank()))) + offset, DType::kI64)};
}

Value average_pool(const Call& call) {
  const Window window = pool_window(call);
  const Window counted = call.flag("count_include_pad") ? padded_window(call, call[0], call.integers("kernel_shape"))
                                                        : Window(window.size());
  return pumice::average_pool(call[0], window, counted);
}

template <bool kIsGlobal>
Value lp_pool(const Call& call) {
  const double p = call.opset() < 2 ? call.real("p", 2) : static_cast<double>(call.integer("p", 2));
  const Value powers = power(abs(widen(call[0])), p);
  const Value sum =
      kIsGlobal ? reduce(ScalarOp::kAdd, powers, spatial_axes(powers)) : sum_pool(powers, pool_window(call));
  return cast(power(sum, 1 / p), call[0].dtype());
}

// Adds each column of a block to its place in the image. Each pixel reads one block for each tap, so nothing scatters.
Value columns_to_image(const Call& call) {
  Builder& builder = call.builder();
  const Value columns = call.ranked(0, 3);
  const Shape image = call.sizes(1);
  const Integers block = call.constant(2).integers();
  const Size taps = element_count(to_shape(block));
  const Shape result = joined({columns.size(0), floor_div(columns.size(1), taps)}, image);
  const Window window = explicit_window(call, broadcast_to(scalar_like(columns, 0), result), block);

  const auto number = [&](const Size& size) { return index_scalar(builder, size); };
  const int count = static_cast<int>(window.size());
  Size block_count = 1;
  Value tap_offset = number(0);
  Value block_offset = number(0);
  Value exists = builder.scalar(DType::kBool, 1);
  for (int i = 0; i < count; ++i) {
    const WindowAxis& axis = window[i];
    const Value tap = along_axis(builder.iota(axis.size), count + i, 2 * count);
    const Value start =
        along_axis(builder.iota(image[i]), i, 2 * count) + number(axis.pad_before) - tap * number(axis.dilation);
    const Value blocks = number(axis.positions(image[i]));
    exists = exists & (start >= 0) & equal(start % number(axis.stride), 0) & (start / number(axis.stride) < blocks);
    tap_offset = tap_offset * number(axis.size) + tap;
    block_offset = block_offset * blocks + start / number(axis.stride);
    block_count = block_count * axis.positions(image[i]);
  }
  const Value values = gather(reshape(columns, {result[0], result[1], taps * block_count}),
                              tap_offset * number(block_count) + block_offset, 2, op::Gather::Bounds::kClamped);
  return reshape(reduce(ScalarOp::kAdd, select(exists, values, 0), axis_range(2 + count, values.rank())), result);
}

Value deformable_conv(const Call& call) {
  Builder& builder = call.builder();
  const Value x = call[0];
  const Value filter = call[1];
  const Window window = convolution_window(call, x, filter);
  const int count = static_cast<int>(window.size());
  const Size groups = call.integer("offset_group", 1);
  const Size images = x.size(0) * groups;

  // Each image, tap and position has a point to read, which are laid out as [images, taps..., positions...].
  Shape space;
  for (int i = 0; i < count; ++i) space.push_back(window[i].positions(x.size(2 + i)));
  const Shape taps = sizes_between(filter, 2, filter.rank());
  const Shape points = joined(joined({images}, taps), space);
  const Value offsets = reshape(widen(call[2]), joined(joined(joined({images}, taps), {count}), space));
  std::vector<Value> coordinates;
  for (int i = 0; i < count; ++i) {
    Shape shape(points.size(), 1);
    shape[1 + i] = taps[i];
    shape[1 + count + i] = space[i];
    const Value regular = reshape(swap_axes(window_taps(builder, window[i], x.size(2 + i)), 0, 1), shape);
    coordinates.push_back(cast(regular, offsets.dtype()) + take(offsets, 1 + count, i));
  }
  const Value grouped = merge_axes(split_axis(x, 1, {groups, floor_div(x.size(1), groups)}), 0, 2);
  Value samples = sample(grouped, positions(coordinates[0], 0), coordinates, {});
  if (call.has(4)) samples = samples * reshape(call[4], joined(points, {1}));

  const Value columns = reshape(move_axis(samples, -1, 1), joined({x.size(0), x.size(1) * element_count(taps)}, space));
  const Value pointwise = along_axis(merge_axes(filter, 1, filter.rank()), 0, filter.rank());
  return convolve(columns, pointwise, call.optional(3), Window(count), call.integer("group", 1));
}

constexpr Operator kOperators[] = {
    {"AveragePool", 1, average_pool},
    {"Col2Im", 3, columns_to_image},
    {"Conv", 3, conv},
    {"ConvTranspose", 3, [](const Call& call) { return conv_transpose(call, {}, call.optional(2)); }},
    {"DeformConv", 5, deformable_conv},
    {"GlobalAveragePool", 1, [](const Call& call) { return mean(call[0], spatial_axes(call[0])); }},
    {"GlobalLpPool", 1, lp_pool<true>},
    {"GlobalMaxPool", 1, [](const Call& call) { return reduce(ScalarOp::kMax, call[0], spatial_axes(call[0])); }},
    {"LpPool", 1, lp_pool<false>},
    {"MaxPool", 1, max_pool},
    {"com.microsoft.ConvTransposeWithDynamicPads", 4,
     [](const Call& call) { return conv_transpose(call, call.has(2) ? call.sizes(2) : Shape(), call.optional(3)); }},
};

}  // namespace

Window convolution_window(const Call& call, Value x, Value filter) {
  return padded_window(call, x, filter_sizes(call, filter));
}

OperatorSection window_operators() { return {"Convolution and pooling", kOperators}; }

}  // namespace pumice::onnx
