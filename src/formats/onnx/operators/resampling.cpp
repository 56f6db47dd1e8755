// Operators that resize images or sample them at given points.
#include "graph/composites/resampling.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/loops.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/regions.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

// An axis is scaled by `numerator / denominator`, and then has `size` elements.
struct Scaling {
  int axis = 0;
  Size size;
  Size numerator = 1;
  Size denominator = 1;

  double factor() const {
    return static_cast<double>(Builder::require_static(numerator)) /
           static_cast<double>(Builder::require_static(denominator));
  }
};

// A scale such as 0.6 or 1/3 is stored rounded. Its continued fraction finds the ratio that was meant, so that sizes
// and ties come out as they do in the frameworks, and in integers.
Scaling by_factor(Value x, int axis, double factor) {
  require<ModelError>(factor > 1e-6 && factor < 1e6, "the scale {} is out of range", factor);
  std::pair<int64_t, int64_t> numerators{0, 1};
  std::pair<int64_t, int64_t> denominators{1, 0};
  for (double rest = factor;; rest = 1 / (rest - std::floor(rest))) {
    const auto whole = static_cast<int64_t>(rest);
    numerators = {numerators.second, whole * numerators.second + numerators.first};
    denominators = {denominators.second, whole * denominators.second + denominators.first};
    const Scaling scaling{axis, floor_div(x.size(axis) * numerators.second, denominators.second), numerators.second,
                          denominators.second};
    if (static_cast<float>(scaling.factor()) == static_cast<float>(factor)) return scaling;
  }
}

Scaling to_size(Value x, int axis, const Size& size) {
  const Size& extent = x.size(axis);
  require<ModelError>(size == extent || (x.builder().assume_at_most(0, size) && extent != 0),
                      "axis {} of {} cannot be resized to {}", axis, x.type(), size);
  if (const std::optional<Size> multiple = size == extent ? 1 : exact_div(size, extent))
    return {axis, size, *multiple, 1};
  return {axis, size, size, extent};
}

void keep_aspect_ratio(Value x, std::vector<Scaling>& scalings, bool takes_least) {
  if (scalings.empty()) return;
  const Scaling common =
      takes_least ? std::ranges::min(scalings, {}, &Scaling::factor) : std::ranges::max(scalings, {}, &Scaling::factor);
  for (Scaling& scaling : scalings) {
    const Size size =
        floor_div(2 * x.size(scaling.axis) * common.numerator + common.denominator, 2 * common.denominator);
    scaling = {scaling.axis, size, common.numerator, common.denominator};
  }
}

bool is_given(const Call& call, size_t index) { return call.has(index) && element_count(call[index].shape()) != 0; }

std::vector<Scaling> scalings(const Call& call) {
  const Value x = call[0];
  const Axes axes =
      call.attribute("axes") ? checked_axes(to_shape(call.integers("axes")), x.rank()) : axis_range(0, x.rank());
  std::vector<Scaling> result;
  if (is_given(call, 3)) {
    require<ModelError>(!is_given(call, 2), "both scales and sizes are given");
    const std::vector<Size> sizes = call.sizes(3);
    require<ModelError>(sizes.size() == axes.size(), "there are {} sizes for {} axes", sizes.size(), axes.size());
    for (size_t i = 0; i < axes.size(); ++i) result.push_back(to_size(x, axes[i], sizes[i]));
    const std::string_view policy = call.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
    if (policy != "stretch") keep_aspect_ratio(x, result, policy == "not_larger");
    return result;
  }
  std::vector<double> factors;
  if (call.attribute("height_scale")) {
    factors = {1, 1, call.real("height_scale"), call.real("width_scale")};
  } else {
    factors = call.opset() < 9 ? call.reals("scales") : call.constant(call.opset() < 11 ? 1 : 2).reals();
  }
  require<ModelError>(factors.size() == axes.size(), "there are {} scales for {} axes", factors.size(), axes.size());
  for (size_t i = 0; i < axes.size(); ++i) result.push_back(by_factor(x, axes[i], factors[i]));
  return result;
}

Filter::Kind filter_kind(std::string_view mode) {
  if (mode == "nearest") return Filter::Kind::kNearest;
  return mode.ends_with("cubic") ? Filter::Kind::kCubic : Filter::Kind::kLinear;
}

Rounding rounding(const Call& call, const Scaling& scaling) {
  if (call.opset() < 11) return scaling.factor() < 1 ? Rounding::kUp : Rounding::kDown;
  const std::string_view mode =
      call.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"});
  if (mode.starts_with("round")) return mode.ends_with("floor") ? Rounding::kHalfDown : Rounding::kHalfUp;
  return mode == "floor" ? Rounding::kDown : Rounding::kUp;
}

Coordinates source_coordinates(Builder& builder, std::string_view mode, const Size& extent, const Scaling& scaling) {
  const auto& [axis, size, p, q] = scaling;
  if (mode == "asymmetric") return evenly_spaced(builder, size, q, 0, p);
  if (mode == "tf_half_pixel_for_nn") return evenly_spaced(builder, size, 2 * q, q, 2 * p);
  if (mode == "half_pixel_symmetric") return evenly_spaced(builder, size, 2 * q, q - p + extent * p - size * q, 2 * p);
  if (mode == "half_pixel") return evenly_spaced(builder, size, 2 * q, q - p, 2 * p);
  // The other modes put a sole element at 0.
  if (mode != "align_corners") return evenly_spaced(builder, size, 2 * q, builder.choose(2, size, q - p, 0), 2 * p);
  return evenly_spaced(builder, size, extent - 1, 0, builder.likely_max(size - 1, 1));
}

// Whether nearest-neighbour resizing by a whole factor repeats each element that often.
bool only_repeats(std::string_view mode, const Filter& filter, const Scaling& scaling) {
  if (filter.kind != Filter::Kind::kNearest || scaling.denominator != 1) return false;
  if (mode == "asymmetric") return filter.rounding == Rounding::kDown;
  return mode == "half_pixel" && (filter.rounding == Rounding::kHalfDown || filter.rounding == Rounding::kHalfUp);
}

// `count` coordinates along a last axis, from one fraction of the way through `extent` elements to another.
Value cropped_coordinates(Value start, Value end, const Size& extent, const Size& count) {
  Builder& builder = start.builder();
  const Value last = builder.size_scalar(DType::kF32, extent - 1);
  const Value middle = (start + end) * 0.5 * last;
  if (is_at_most(count, 1)) return broadcast_to(middle, broadcast_shapes(builder, middle.shape(), {count}));
  // The ends are exact, so that a region which reaches the border does not leave it.
  const Value step = builder.iota(count);
  const Value inner =
      start * last + cast(step, DType::kF32) * (end - start) * last / builder.size_scalar(DType::kF32, count - 1);
  const Value spaced = select(equal(step, index_scalar(builder, count - 1)), end * last, inner);
  return builder.guess_at_most(2, count) ? spaced : select(index_scalar(builder, count) < 2, middle, spaced);
}

Value resize(const Call& call) {
  Builder& builder = call.builder();
  const std::string_view mode =
      call.opset() < 11 ? "asymmetric"
                        : call.choice("coordinate_transformation_mode",
                                      {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                                       "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"});
  Filter filter{.kind = filter_kind(call.choice("mode", {"nearest", "linear", "bilinear", "cubic"})),
                .cubic_coefficient = call.real("cubic_coeff_a", -0.75),
                .excludes_outside = call.flag("exclude_outside")};
  const bool is_rounded = filter.kind != Filter::Kind::kNearest && !is_float(call[0].dtype());
  Value x = is_rounded ? cast(call[0], size_of(call[0].dtype()) > 2 ? DType::kF64 : DType::kF32) : call[0];
  std::optional<Value> is_outside;

  const std::vector<Scaling> all = scalings(call);
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    const Scaling& scaling = all[i];
    const Size extent = x.size(scaling.axis);
    filter.rounding = rounding(call, scaling);
    filter.stretch = call.flag("antialias") && scaling.size != 0 ? std::max(1 / scaling.factor(), 1.0) : 1;
    if (mode == "tf_crop_and_resize") {
      const Value ends = take(reshape(cast(call[1], DType::kF32), {2, std::ssize(all)}), 1, i);
      const Value reals = cropped_coordinates(take(ends, 0, 0), take(ends, 0, 1), extent, scaling.size);
      const Value beyond =
          along_axis((reals < 0) | (reals > builder.size_scalar(DType::kF32, extent - 1)), scaling.axis, x.rank());
      is_outside = is_outside ? *is_outside | beyond : beyond;
      x = resample(x, scaling.axis, to_coordinates(reals), filter);
    } else if (only_repeats(mode, filter, scaling)) {
      x = repeat_each(x, scaling.axis, scaling.numerator);
    } else if (scaling.numerator != scaling.denominator) {
      x = resample(x, scaling.axis, source_coordinates(builder, mode, extent, scaling), filter);
    }
  }
  if (is_outside) x = select(*is_outside, call.real("extrapolation_value", 0), x);
  return is_rounded ? cast(round(x), call[0].dtype()) : x;
}

// TensorFlow's operator. The inputs are (images, boxes as fractions, each box's image, the size of a crop).
Value crop_and_resize(const Call& call) {
  const Value x = call.ranked(0, 4);
  const Value boxes = cast(call.ranked(1, 2), DType::kF32);
  const Shape sizes = call.sizes(3);
  require<ModelError>(sizes.size() == 2 && call.builder().assume_equal(boxes.size(1), 4),
                      "a crop must have 2 sizes, and a box 4 coordinates");
  const Filter::Kind kind = filter_kind(call.choice("mode", {"bilinear", "nearest"}));
  Values coordinates;
  Value is_outside = call.builder().scalar(DType::kBool, 0);
  for (const int i : {0, 1}) {
    const Size& extent = x.size(2 + i);
    const Value reals = unsqueeze(
        cropped_coordinates(slice(boxes, 1, {i, 1, 1}), slice(boxes, 1, {2 + i, 1, 1}), extent, sizes[i]), {2 - i});
    is_outside = is_outside | (reals < 0) | (reals > call.builder().size_scalar(DType::kF32, extent - 1));
    coordinates.push_back(kind == Filter::Kind::kNearest ? floor(reals + 0.5) : reals);
  }
  const Value images = along_axis(cast(call.ranked(2, 1), DType::kI32), 0, 3);
  const Value crops = sample(x, images, coordinates, {.kind = kind, .outside = Sampling::Outside::kEdge});
  return move_axis(select(unsqueeze(is_outside, {3}), call.real("extrapolation_value", 0), crops), -1, 1);
}

Value grid_sample(const Call& call) {
  const Value x = call[0];
  const Value grid = widen(call.ranked(1, x.rank()));
  require<ModelError>(x.rank() > 2 && call.builder().assume_equal(grid.size(-1), x.rank() - 2) &&
                          call.builder().assume_equal(grid.size(0), x.size(0)),
                      "the grid {} does not suit the input {}", call[1].type(), x.type());
  const bool aligns_corners = call.flag("align_corners");
  Sampling sampling{.kind = filter_kind(call.choice("mode", {"linear", "bilinear", "nearest", "cubic", "bicubic"}))};
  const std::string_view padding = call.choice("padding_mode", {"zeros", "border", "reflection"});
  if (padding == "border") sampling.outside = Sampling::Outside::kEdge;
  if (padding == "reflection")
    sampling.outside = aligns_corners ? Sampling::Outside::kMirroredAtCentres : Sampling::Outside::kMirroredAtEdges;

  const Values coordinates = grid_coordinates(x, grid, aligns_corners);
  return move_axis(sample(x, positions(coordinates[0], 0), coordinates, sampling), -1, 1);
}

Value affine_grid(const Call& call) {
  Builder& builder = call.builder();
  const Shape sizes = call.sizes(1);
  require<ModelError>(sizes.size() == 4 || sizes.size() == 5, "the size has {} values, but must have 4 or 5",
                      sizes.size());
  const int count = static_cast<int>(sizes.size()) - 2;
  const Value theta = reshape(widen(call[0]), joined(joined({sizes[0]}, Shape(count, 1)), {count, count + 1}));
  Value grid = take(theta, -1, count);
  for (int i = 0; i < count; ++i) {
    const Size& extent = sizes[2 + i];
    const Value twice = cast(builder.iota(extent), theta.dtype()) * 2;
    const Value normalized = call.flag("align_corners")
                                 ? twice / builder.size_scalar(theta.dtype(), max(extent - 1, 1)) - 1
                                 : (twice + 1) / builder.size_scalar(theta.dtype(), extent) - 1;
    grid = grid + take(theta, -1, count - 1 - i) * along_axis(normalized, 1 + i, count + 2);
  }
  return cast(grid, call[0].dtype());
}

Value roi_align(const Call& call) {
  const RegionBins bins{
      .counts = {call.integer("output_height", 1), call.integer("output_width", 1)},
      .scale = call.real("spatial_scale", 1),
      .samples = call.integer("sampling_ratio", 0),
      .has_half_pixels = call.opset() >= 16 && call.choice("coordinate_transformation_mode",
                                                           {"half_pixel", "output_half_pixel"}) == "half_pixel"};
  const ScalarOp combine = call.choice("mode", {"avg", "max"}) == "avg" ? ScalarOp::kAdd : ScalarOp::kMax;
  return align_regions(call.ranked(0, 4), call.ranked(1, 2), call.ranked(2, 1), bins, combine);
}

// The maximum is taken along one axis at a time, over the places that each bin covers.
Value max_roi_pool(const Call& call) {
  const Integers bins = call.integers("pooled_shape");
  require<ModelError>(bins.size() == 2 && std::min(bins[0], bins[1]) > 0, "pooled_shape must be two positive sizes");
  const Value regions = widen(call.ranked(1, 2));
  const Value scaled = regions * call.real("spatial_scale", 1);
  const Value corners = sign(scaled) * floor(abs(scaled) + 0.5);
  Value x = gather(call.ranked(0, 4), cast(take(regions, 1, 0), DType::kI32), 0);
  Value is_empty = call.builder().scalar(DType::kBool, 0);
  for (const int axis : {3, 2}) {
    const auto count = static_cast<double>(bins[axis - 2]);
    const Value start = along_axis(take(corners, 1, 4 - axis), 0, 5);
    const Value length = maximum(along_axis(take(corners, 1, 6 - axis), 0, 5) - start + 1, 1) / count;
    const Value bin = along_axis(cast(call.builder().iota(bins[axis - 2]), start.dtype()), axis, 5);
    const Value place = along_axis(cast(call.builder().iota(x.size(axis)), start.dtype()), axis + 1, 5);
    const Value is_covered = (place >= start + floor(bin * length)) & (place < start + ceil((bin + 1) * length));
    x = squeeze(reduce(ScalarOp::kMax, select(is_covered, unsqueeze(x, {axis}), -INFINITY), {axis + 1}), {axis + 1});
    is_empty =
        is_empty | equal(squeeze(reduce(ScalarOp::kMax, cast(is_covered, DType::kI32), {axis + 1}), {axis + 1}), 0);
  }
  return select(is_empty, 0, x);
}

constexpr Operator kOperators[] = {
    {"AffineGrid", 2, affine_grid},
    {"GridSample", 2, grid_sample},
    {"MaxRoiPool", 2, max_roi_pool},
    {"Resize", 4, resize},
    {"RoiAlign", 3, roi_align},
    {"Upsample", 2, resize},
    {"com.microsoft.CropAndResize", 4, crop_and_resize},
    {"com.microsoft.GridSample", 2, grid_sample},
};

}  // namespace

OperatorSection resampling_operators() { return {"Resizing and sampling", kOperators}; }

}  // namespace pumice::onnx
