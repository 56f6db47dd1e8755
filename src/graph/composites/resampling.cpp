// Reading a tensor between its elements.
#include "graph/composites/resampling.hpp"

#include <cmath>

#include "base/check.hpp"
#include "graph/composites/math.hpp"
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

Value resample(Value x, int axis, const Coordinates& coordinates, const Filter& filter) {
  axis = x.axis(axis);
  const auto read = [&](Value indices) { return gather(x, indices, axis, op::Gather::Bounds::kClamped); };
  if (filter.kind == Filter::Kind::kNearest) return read(rounded(coordinates, filter.rounding));

  Builder& builder = x.builder();
  const DType wide = arithmetic_type(x.dtype());
  const int64_t count = 2 * reach(filter);
  const Value steps = builder.iota(count) - index_scalar(builder, reach(filter) - 1);
  const Value taps = unsqueeze(coordinates.whole, {1}) + steps;
  const Value fraction = cast(coordinates.remainder, wide) / cast(coordinates.unit, wide);
  Value weights = weight_at(cast(steps, wide) - unsqueeze(fraction, {1}), filter);
  if (filter.excludes_outside) weights = select((taps >= 0) & (taps < index_scalar(builder, x.size(axis))), weights, 0);
  if (filter.excludes_outside || filter.stretch != 1) weights = weights / reduce(ScalarOp::kAdd, weights, {1});

  if (count > kMaxUnrolledTaps) {
    const Value terms = widen(read(taps)) * along_axis(weights, axis, x.rank() + 1);
    return cast(squeeze(reduce(ScalarOp::kAdd, terms, {axis + 1}), {axis + 1}), x.dtype());
  }
  const auto term = [&](int64_t tap) {
    return widen(read(take(taps, 1, tap))) * along_axis(take(weights, 1, tap), axis, x.rank());
  };
  Value sum = term(0);
  for (int64_t tap = 1; tap < count; ++tap) sum = sum + term(tap);
  return cast(sum, x.dtype());
}

Value sample(Value x, Value image, const std::vector<Value>& coordinates, const Sampling& sampling) {
  Builder& builder = x.builder();
  const int count = static_cast<int>(coordinates.size());
  require<ModelError>(count > 0 && x.rank() == count + 2, "{} does not have {} spatial axes", x.type(), count);
  const Filter filter{.kind = sampling.kind};
  const DType wide = is_float(x.dtype()) ? arithmetic_type(x.dtype()) : DType::kF32;

  // Each spatial axis adds an axis of taps, after those of the points.
  const int first = coordinates[0].rank();
  const int rank = first + count;
  Value row = along_axis(image, 0, rank);
  Value inside = builder.scalar(DType::kBool, 1);
  Value weight = builder.scalar(wide, 1);
  for (int i = 0; i < count; ++i) {
    const Value coordinate = along_axis(cast(coordinates[i], wide), 0, rank);
    const Value extent = builder.size_scalar(wide, x.size(2 + i));
    Value tap = round(mirrored(coordinate, extent, sampling.outside));
    if (sampling.kind != Filter::Kind::kNearest) {
      const Value steps = builder.iota(2 * reach(filter)) - index_scalar(builder, reach(filter) - 1);
      tap = floor(coordinate) + along_axis(cast(steps, wide), first + i, rank);
      weight = weight * weight_at(tap - coordinate, filter);
      tap = mirrored(tap, extent, sampling.outside);
    }
    if (sampling.outside == Sampling::Outside::kZeros) inside = inside & (tap >= 0) & (tap < extent);
    row = row * index_scalar(builder, x.size(2 + i)) + cast(clamp(tap, 0, extent - 1), DType::kI32);
  }
  const Value values = gather(merge_axes(move_axis(x, 1, -1), 0, count + 1), row, 0);
  const auto per_channel = [&](Value value) { return along_axis(value, 0, rank + 1); };
  const Axes tap_axes = axis_range(first, rank);
  if (sampling.kind == Filter::Kind::kNearest) return squeeze(select(per_channel(inside), values, 0), tap_axes);
  const Value terms = select(per_channel(inside), cast(values, wide) * per_channel(weight), 0);
  return cast(squeeze(reduce(sampling.combine, terms, tap_axes), tap_axes), x.dtype());
}

}  // namespace pumice
