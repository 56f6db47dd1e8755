// RoIAlign and its gradient. Values here have the axes [boxes, rows, columns, samples down, samples across], and
// perhaps then the channels.
#include "graph/composites/regions.hpp"

#include <cmath>

#include "base/check.hpp"
#include "graph/composites/loops.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/resampling.hpp"
#include "graph/composites/scatter.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

constexpr int kRank = 5;

Value corners_of(Value boxes, const RegionBins& bins) {
  require<ModelError>(boxes.builder().assume_equal(boxes.size(1), 4), "the regions {} must have 4 columns",
                      boxes.type());
  return widen(boxes) * bins.scale - (bins.has_half_pixels ? 0.5 : 0);
}

// Where each box starts along a spatial axis, and the length of its bins.
std::pair<Value, Value> start_and_step(Value corners, const RegionBins& bins, int axis) {
  const Value start = along_axis(take(corners, 1, 1 - axis), 0, kRank);
  const Value length = along_axis(take(corners, 1, 3 - axis), 0, kRank) - start;
  const Value count = corners.builder().size_scalar(corners.dtype(), bins.counts[axis]);
  return {start, (bins.has_half_pixels ? length : maximum(length, 1)) / count};
}

Value samples_along(Value corners, const RegionBins& bins, int axis) {
  constexpr int kMost = 32767;  // so that the product of two is an i32
  const Value step = start_and_step(corners, bins, axis).second;
  if (bins.samples > 0) return broadcast_to(index_scalar(corners.builder(), bins.samples), step.shape());
  return cast(select(step > 0, minimum(ceil(step), kMost), 0), DType::kI32);
}

// With an axis for the channels.
Value samples_in_bin(Value corners, const RegionBins& bins) {
  return unsqueeze(samples_along(corners, bins, 0) * samples_along(corners, bins, 1), {kRank});
}

// How far down and across its bin the sample of this number lies, as fractions.
Values fractions_of(Value number, Value corners, const RegionBins& bins) {
  const Value down = maximum(samples_along(corners, bins, 0), 1);
  const Value across = maximum(samples_along(corners, bins, 1), 1);
  const auto fraction = [&](Value index, Value count) {
    return (cast(index, corners.dtype()) + 0.5) / cast(count, corners.dtype());
  };
  return {fraction(number / across, down), fraction(number % across, across)};
}

struct Points {
  Values coordinates;
  Value inside;  // with an axis for the channels
};

Points points_at(const Values& fractions, Value corners, const RegionBins& bins, const Shape& extents) {
  Builder& builder = corners.builder();
  Values coordinates;
  Value inside = builder.scalar(DType::kBool, 1);
  for (int i = 0; i < 2; ++i) {
    const auto [start, step] = start_and_step(corners, bins, i);
    const Value bin = along_axis(cast(builder.iota(bins.counts[i]), corners.dtype()), 1 + i, kRank);
    const Value coordinate = start + (bin + fractions[i]) * step;
    const Value extent = builder.size_scalar(corners.dtype(), extents[i]);
    inside = inside & (coordinate >= -1) & (coordinate <= extent);
    coordinates.push_back(clamp(coordinate, 0, extent - 1));
  }
  return {coordinates, unsqueeze(inside, {kRank})};
}

Value sample_bins(Value x, Value corners, Value images, const Values& fractions, const RegionBins& bins,
                  ScalarOp combine) {
  const auto [coordinates, inside] = points_at(fractions, corners, bins, sizes_between(x, 2, 4));
  return select(inside, sample(x, images, coordinates, {.outside = Sampling::Outside::kEdge, .combine = combine}), 0);
}

Value rows_of(Value x, Value rows) { return gather(x, rows, 0, op::Gather::Bounds::kClamped); }

// As many samples as there are boxes. Each stands for the sample of that number in all bins of its box.
struct Batch {
  Value boxes;  // a vector
  Value corners;
  Value images;
  Values fractions;
  Value is_live;  // with an axis for the channels
};

// The samples from `first` on, where those of each box end at `ends`. A box marks its first sample in the batch, and a
// running maximum fills in its others.
Batch batch_from(Value first, Value ends, Value corners, Value images, const RegionBins& bins) {
  const Value slot = positions(ends, 0);
  const Value counts = flat(samples_in_bin(corners, bins));
  const Value size = ends.builder().size_scalar(ends.dtype(), ends.size(0));
  const Value starts = ends - cast(counts, ends.dtype()) - first;
  const Value takes_part = (counts > 0) & (ends > first) & (starts < size);
  const Value places = select(takes_part, cast(maximum(starts, 0), DType::kI32), op::Scatter::kNowhere);
  const Value boxes =
      scan(ScalarOp::kMax, scatter(broadcast_to(scalar_like(slot, 0), slot.shape()), places, slot, 0), 0);
  const Value number = slot - cast(rows_of(starts, boxes), DType::kI32);
  return {boxes, rows_of(corners, boxes), rows_of(images, boxes),
          fractions_of(along_axis(number, 0, kRank), rows_of(corners, boxes), bins),
          along_axis(number < rows_of(counts, boxes), 0, kRank + 1)};
}

// Goes through the samples of all boxes in batches, so that one large box does not hold up the rest. The body gets
// `operand` back inside the loop.
Value for_each_batch(Value initial, Value operand, Value corners, Value images, const RegionBins& bins,
                     const std::function<Value(Value total, Value operand, const Batch& batch)>& body) {
  if (corners.size(0) == 0) return initial;
  const Value counts = cast(flat(samples_in_bin(corners, bins)), DType::kI64);
  const Value all = reshape(reduce(ScalarOp::kAdd, counts, {0}), {});
  const auto turn = [&](const Values& now, const Values& fixed) -> Values {
    const Value next = now[1] + now[1].builder().size_scalar(DType::kI64, corners.size(0));
    return {next < fixed[0], next, body(now[2], fixed[4], batch_from(now[1], fixed[1], fixed[2], fixed[3], bins))};
  };
  const Values fixed{all, scan(ScalarOp::kAdd, counts, 0), corners, images, operand};
  return repeat_while({all > 0, scalar_like(all, 0), initial}, fixed, turn)[2];
}

Value adaptive_samples(Value x, Value corners, Value images, const RegionBins& bins, ScalarOp combine) {
  const double identity = combine == ScalarOp::kAdd ? 0 : -INFINITY;
  const Value nothing =
      broadcast_to(scalar_like(x, identity), {corners.size(0), bins.counts[0], bins.counts[1], 1, 1, x.size(1)});
  const auto take_in = [&](Value total, Value image, const Batch& batch) {
    const Value values = sample_bins(image, batch.corners, batch.images, batch.fractions, bins, combine);
    return scatter_along(total, along_axis(batch.boxes, 0, kRank + 1), select(batch.is_live, values, identity), 0,
                         combine);
  };
  const Value total = for_each_batch(nothing, x, corners, images, bins, take_in);
  const Value counts = samples_in_bin(corners, bins);
  return select(counts > 0, combine == ScalarOp::kAdd ? total / cast(counts, x.dtype()) : total, 0);
}

Value fixed_samples(Value x, Value corners, Value images, const RegionBins& bins, ScalarOp combine) {
  const Value within = (cast(x.builder().iota(bins.samples), x.dtype()) + 0.5) / static_cast<double>(bins.samples);
  const Values fractions{along_axis(within, 3, kRank), along_axis(within, 4, kRank)};
  const Value total = reduce(combine, sample_bins(x, corners, images, fractions, bins, combine), {3, 4});
  return combine == ScalarOp::kAdd ? total / std::pow(bins.samples, 2) : total;
}

Value image_indices(Value images) { return along_axis(cast(images, DType::kI32), 0, kRank); }

}  // namespace

Value align_regions(Value x, Value boxes, Value images, const RegionBins& bins, ScalarOp combine) {
  const auto combined = bins.samples > 0 ? fixed_samples : adaptive_samples;
  const Value result = combined(widen(x), corners_of(boxes, bins), image_indices(images), bins, combine);
  return move_axis(cast(squeeze(result, {3, 4}), x.dtype()), -1, 1);
}

// A scatter holds all of its terms at once. For one batch, those are four times the gradient's size.
Value align_regions_gradient(Value gradient, const Shape& shape, Value boxes, Value images, const RegionBins& bins) {
  const Value corners = corners_of(boxes, bins);
  const Value of_bins = unsqueeze(move_axis(widen(gradient), 1, -1), {3, 4});
  const Value shares = of_bins / cast(maximum(samples_in_bin(corners, bins), 1), of_bins.dtype());
  const Value zeros = broadcast_to(scalar_like(shares, 0), {shape[0], shape[2], shape[3], shape[1]});
  const auto add = [&](Value total, Value of_boxes, const Batch& batch) {
    const auto [coordinates, inside] = points_at(batch.fractions, batch.corners, bins, {shape[2], shape[3]});
    const Value values = select(inside & batch.is_live, rows_of(of_boxes, batch.boxes), 0);
    return add_samples(total, values, batch.images, coordinates, {.outside = Sampling::Outside::kEdge});
  };
  return move_axis(for_each_batch(zeros, shares, corners, image_indices(images), bins, add), -1, 1);
}

}  // namespace pumice
