// Operators that resize images or sample them at given points.
#include "graph/composites/resampling.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/math.hpp"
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
  if (mode != "half_pixel" && !builder.assume_at_most(2, size)) return evenly_spaced(builder, size, 0, 0, 1);
  if (mode != "align_corners") return evenly_spaced(builder, size, 2 * q, q - p, 2 * p);
  require<UnsupportedError>(
      builder.assume_equal(size * q, extent * p),
      "align_corners with a scale that gives a fractional size has two meanings: ONNX's own tests "
      "round it one way, and ONNX Runtime and PyTorch another. Export the model with sizes instead");
  return evenly_spaced(builder, size, extent - 1, 0, size - 1);
}

// Whether nearest-neighbour resizing by a whole factor repeats each element that often.
bool only_repeats(std::string_view mode, const Filter& filter, const Scaling& scaling) {
  if (filter.kind != Filter::Kind::kNearest || scaling.denominator != 1) return false;
  if (mode == "asymmetric") return filter.rounding == Rounding::kDown;
  return mode == "half_pixel" && (filter.rounding == Rounding::kHalfDown || filter.rounding == Rounding::kHalfUp);
}

// The coordinates of the resized axis within the region that input 1 gives.
Value cropped_coordinates(const Call& call, const Scaling& scaling, int64_t index, int64_t count) {
  Builder& builder = call.builder();
  const Value region = reshape(cast(call[1], DType::kF32), {2, count});
  const Value start = take(take(region, 0, 0), 0, index);
  const Value end = take(take(region, 0, 1), 0, index);
  const Value last = builder.size_scalar(DType::kF32, call[0].size(scaling.axis) - 1);
  if (!builder.assume_at_most(2, scaling.size)) return broadcast_to((start + end) * 0.5 * last, {scaling.size});
  // The ends are exact, so that a region which reaches the border does not leave it.
  const Value step = builder.iota(scaling.size);
  const Value inner = start * last + cast(step, DType::kF32) * (end - start) * last /
                                         builder.size_scalar(DType::kF32, scaling.size - 1);
  return select(equal(step, index_scalar(builder, scaling.size - 1)), end * last, inner);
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
      const Value reals = cropped_coordinates(call, scaling, i, std::ssize(all));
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

  std::vector<Value> coordinates;
  for (int axis = 2; axis < x.rank(); ++axis) {
    const Value shifted = take(grid, -1, x.rank() - 1 - axis) + 1;  // the grid has the innermost axis first
    const Value extent = call.builder().size_scalar(grid.dtype(), x.size(axis));
    coordinates.push_back(aligns_corners ? shifted * 0.5 * (extent - 1) : (shifted * extent - 1) * 0.5);
  }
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
  Builder& builder = call.builder();
  const Value x = widen(call.ranked(0, 4));
  const int64_t samples = call.integer("sampling_ratio", 0);
  require<UnsupportedError>(samples > 0, "a sampling ratio that adapts to each region is not supported");
  const bool is_half_pixel = call.opset() >= 16 && call.choice("coordinate_transformation_mode",
                                                               {"half_pixel", "output_half_pixel"}) == "half_pixel";
  const Value corners = widen(call.ranked(1, 2)) * call.real("spatial_scale", 1) - (is_half_pixel ? 0.5 : 0);

  // The points are [regions, rows, columns, samples down, samples across].
  std::vector<Value> coordinates;
  Value inside = builder.scalar(DType::kBool, 1);
  for (int i = 0; i < 2; ++i) {
    const int64_t bins = call.integer(i == 0 ? "output_height" : "output_width", 1);
    const Value start = along_axis(take(corners, 1, 1 - i), 0, 5);
    const Value length = along_axis(take(corners, 1, 3 - i), 0, 5) - start;
    const Value bin = (is_half_pixel ? length : maximum(length, 1)) / static_cast<double>(bins);
    const Value within =
        (along_axis(cast(builder.iota(samples), x.dtype()), 3 + i, 5) + 0.5) / static_cast<double>(samples);
    const Value coordinate = start + (along_axis(cast(builder.iota(bins), x.dtype()), 1 + i, 5) + within) * bin;
    const Value extent = builder.size_scalar(x.dtype(), x.size(2 + i));
    inside = inside & (coordinate >= -1) & (coordinate <= extent);
    coordinates.push_back(clamp(coordinate, 0, extent - 1));
  }
  const bool is_mean = call.choice("mode", {"avg", "max"}) == "avg";
  const Sampling sampling{.outside = Sampling::Outside::kEdge, .combine = is_mean ? ScalarOp::kAdd : ScalarOp::kMax};
  const Value values =
      select(unsqueeze(inside, {5}), sample(x, cast(call.ranked(2, 1), DType::kI32), coordinates, sampling), 0);
  const Value combined = squeeze(reduce(sampling.combine, values, {3, 4}), {3, 4});
  return move_axis(cast(is_mean ? combined / std::pow(samples, 2) : combined, call[0].dtype()), -1, 1);
}

constexpr Operator kOperators[] = {
    {"AffineGrid", 2, affine_grid},
    {"GridSample", 2, grid_sample},
    {"Resize", 4, resize, "align_corners not with a scale that gives a fractional size"},
    {"RoiAlign", 3, roi_align, "sampling_ratio above 0"},
    {"Upsample", 2, resize},
};

}  // namespace

OperatorSection resampling_operators() { return {"Resizing and sampling", kOperators}; }

}  // namespace pumice::onnx
