// Reading a tensor between its elements.
#include "graph/composites/resampling.hpp"

#include <cmath>

#include "base/check.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/scatter.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

// Up to here taps are summed one by one, which is elementwise work. Beyond, they are an axis to reduce.
constexpr int64_t kMaxUnrolledTaps = 4;

// How many elements on each side of a coordinate have a weight.
int64_t reach(const Filter& filter) {
  return static_cast<int64_t>(std::ceil((filter.kind == Filter::Kind::kCubic ? 2 : 1) * filter.stretch));
}

Value weight_at(Value distance, const Filter& filter) {
  const Value d = filter.stretch == 1 ? abs(distance) : abs(distance) / filter.stretch;
  if (filter.kind == Filter::Kind::kLinear) return relu(1 - d);
  const double a = filter.cubic_coefficient;  // Keys' kernel
  return select(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, select(d < 2, a * (d - 1) * (d - 2) * (d - 2), 0));
}

// The derivative of `weight_at`, for a filter that is not stretched. The distance runs from coordinate to tap.
Value slope_at(Value distance, const Filter& filter) {
  const Value direction = select(distance > 0, scalar_like(distance, 1), -1);
  if (filter.kind == Filter::Kind::kLinear) return direction;
  const Value d = abs(distance);
  const double a = filter.cubic_coefficient;
  return direction * select(d <= 1, (2 * (a + 3) - 3 * (a + 2) * d) * d, a * (2 - d) * (3 * d - 4));
}

Value rounded(const Coordinates& coordinates, Rounding rounding) {
  const auto& [whole, remainder, unit] = coordinates;
  if (rounding == Rounding::kDown) return whole;
  if (rounding == Rounding::kUp) return whole + cast(remainder > 0, DType::kI32);
  const Value rest = unit - remainder;
  return whole + cast(rounding == Rounding::kHalfUp ? remainder >= rest : remainder > rest, DType::kI32);
}

Value mirrored(Value coordinate, Value extent, Sampling::Outside outside) {
  if (outside == Sampling::Outside::kZeros || outside == Sampling::Outside::kEdge) return coordinate;
  const double low = outside == Sampling::Outside::kMirroredAtEdges ? -0.5 : 0;
  const Value span = extent - (1 + 2 * low);
  return select(span > 0, low + span - abs(abs(coordinate - low) % (2 * span) - span), 0);
}

// What some points read, with an axis of taps for each spatial axis after those of the points.
struct Footprint {
  Value rows;  // into [n * spatial..., c]
  Value inside;
  Value weights;
};

Footprint footprint(const Shape& extents, Value image, const std::vector<Value>& coordinates, const Sampling& sampling,
                    DType wide) {
  Builder& builder = image.builder();
  const Filter filter{.kind = sampling.kind};
  const int count = static_cast<int>(coordinates.size());
  const int first = coordinates[0].rank();
  const int rank = first + count;
  Footprint result{along_axis(image, 0, rank), builder.scalar(DType::kBool, 1), builder.scalar(wide, 1)};
  for (int i = 0; i < count; ++i) {
    Value coordinate = along_axis(cast(coordinates[i], wide), 0, rank);
    const Value extent = builder.size_scalar(wide, extents[i]);
    // From here on every tap reads the edge. Much further out, a float could not tell the taps apart.
    if (sampling.outside == Sampling::Outside::kEdge) coordinate = clamp(coordinate, -2, extent + 1);
    Value tap = round(mirrored(coordinate, extent, sampling.outside));
    if (sampling.kind != Filter::Kind::kNearest) {
      const Value steps = builder.iota(2 * reach(filter)) - index_scalar(builder, reach(filter) - 1);
      tap = floor(coordinate) + along_axis(cast(steps, wide), first + i, rank);
      result.weights = result.weights * (sampling.slope_along == i ? slope_at : weight_at)(tap - coordinate, filter);
      tap = mirrored(tap, extent, sampling.outside);
    }
    if (sampling.outside == Sampling::Outside::kZeros) result.inside = result.inside & (tap >= 0) & (tap < extent);
    const Value clamped = select(tap > 0, minimum(tap, extent - 1), 0);  // a NaN too
    result.rows = result.rows * index_scalar(builder, extents[i]) + cast(clamped, DType::kI32);
  }
  return result;
}

}  // namespace

Coordinates evenly_spaced(Builder& builder, const Size& count, const Size& slope, const Size& offset,
                          const Size& divisor) {
  // Shifted by whole elements, so that no numerator is negative.
  const Size shift = ceil_div(max(-offset, 0), divisor);
  const Size start = offset + shift * divisor;
  const DType dtype = builder.guess_at_most(count * slope + start + divisor, kMaxElements) ? DType::kI32 : DType::kI64;
  const Value numerators =
      cast(builder.iota(count), dtype) * builder.size_scalar(dtype, slope) + builder.size_scalar(dtype, start);
  const Value unit = builder.size_scalar(dtype, divisor);
  return {cast(numerators / unit, DType::kI32) - index_scalar(builder, shift), numerators % unit, unit};
}

Coordinates to_coordinates(Value reals) {
  return {cast(floor(reals), DType::kI32), reals - floor(reals), scalar_like(reals, 1)};
}

Taps filter_taps(const Coordinates& coordinates, const Size& extent, const Filter& filter, DType dtype) {
  Builder& builder = coordinates.whole.builder();
  const Value steps = builder.iota(2 * reach(filter)) - index_scalar(builder, reach(filter) - 1);
  const Value taps = unsqueeze(coordinates.whole, {1}) + steps;
  const Value fraction = cast(coordinates.remainder, dtype) / cast(coordinates.unit, dtype);
  Value weights = weight_at(cast(steps, dtype) - unsqueeze(fraction, {1}), filter);
  if (filter.excludes_outside) weights = select((taps >= 0) & (taps < index_scalar(builder, extent)), weights, 0);
  if (filter.excludes_outside || filter.stretch != 1) weights = weights / reduce(ScalarOp::kAdd, weights, {1});
  return {taps, weights};
}

Value resample(Value x, int axis, const Coordinates& coordinates, const Filter& filter) {
  axis = x.axis(axis);
  const auto read = [&](Value indices) { return gather(x, indices, axis, op::Gather::Bounds::kClamped); };
  if (filter.kind == Filter::Kind::kNearest) return read(rounded(coordinates, filter.rounding));

  const int64_t count = 2 * reach(filter);
  const Taps taps = filter_taps(coordinates, x.size(axis), filter, arithmetic_type(x.dtype()));
  if (count > kMaxUnrolledTaps) {
    const Value terms = widen(read(taps.places)) * along_axis(taps.weights, axis, x.rank() + 1);
    return cast(squeeze(reduce(ScalarOp::kAdd, terms, {axis + 1}), {axis + 1}), x.dtype());
  }
  const auto term = [&](int64_t tap) {
    return widen(read(take(taps.places, 1, tap))) * along_axis(take(taps.weights, 1, tap), axis, x.rank());
  };
  Value sum = term(0);
  for (int64_t tap = 1; tap < count; ++tap) sum = sum + term(tap);
  return cast(sum, x.dtype());
}

Value sample(Value x, Value image, const std::vector<Value>& coordinates, const Sampling& sampling) {
  const int count = static_cast<int>(coordinates.size());
  require<ModelError>(count > 0 && x.rank() == count + 2, "{} does not have {} spatial axes", x.type(), count);
  const DType wide = is_float(x.dtype()) ? arithmetic_type(x.dtype()) : DType::kF32;
  // Only the images need a check. A gather that has none can fuse, and so is never held with all of its taps.
  const Value checked = gather(x.builder().iota(x.size(0)), image, 0);
  const Footprint taps = footprint(sizes_between(x, 2, x.rank()), checked, coordinates, sampling, wide);
  const Value values =
      gather(merge_axes(move_axis(x, 1, -1), 0, count + 1), taps.rows, 0, op::Gather::Bounds::kClamped);
  const auto per_channel = [&](Value value) { return along_axis(value, 0, values.rank()); };
  const Axes tap_axes = axis_range(coordinates[0].rank(), taps.rows.rank());
  if (sampling.kind == Filter::Kind::kNearest) return squeeze(select(per_channel(taps.inside), values, 0), tap_axes);
  const Value terms = select(per_channel(taps.inside), cast(values, wide) * per_channel(taps.weights), 0);
  return cast(squeeze(reduce(sampling.combine, terms, tap_axes), tap_axes), x.dtype());
}

Value add_samples(Value total, Value values, Value image, const std::vector<Value>& coordinates,
                  const Sampling& sampling) {
  const int last = total.rank() - 1;
  const Footprint taps = footprint(sizes_between(total, 1, last), image, coordinates, sampling, total.dtype());
  const int rank = taps.rows.rank();
  const auto per_channel = [&](Value value) { return along_axis(value, 0, rank + 1); };
  const Value per_tap = unsqueeze(values, axis_range(values.rank() - 1, rank));
  const Value terms = select(per_channel(taps.inside), per_tap * per_channel(taps.weights), 0);
  const Value rows = flat(broadcast_to(taps.rows, sizes_between(terms, 0, rank)));
  const Value sums =
      scatter_along(merge_axes(total, 0, last), unsqueeze(rows, {1}), merge_axes(terms, 0, rank), 0, ScalarOp::kAdd);
  return reshape(sums, total.shape());
}

std::vector<Value> grid_coordinates(Value x, Value grid, bool aligns_corners) {
  std::vector<Value> coordinates;
  for (int axis = 2; axis < x.rank(); ++axis) {
    const Value shifted = take(grid, -1, x.rank() - 1 - axis) + 1;
    const Value extent = x.builder().size_scalar(grid.dtype(), x.size(axis));
    coordinates.push_back(aligns_corners ? shifted * 0.5 * (extent - 1) : (shifted * extent - 1) * 0.5);
  }
  return coordinates;
}

}  // namespace pumice
