// Operators whose outputs' sizes the data decides. Each gives two values for an output: a tensor with room to spare,
// and the shape that a later node trims it to (see `split_off_trims`).
#include "graph/composites/selection.hpp"

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/indexing.hpp"
#include "graph/composites/loops.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

Value shape_of(Value x) { return x.builder().sizes({DType::kI32, {x.rank()}}, x.shape()); }

Items trimmed(Value padded, int axis, Value count) {
  return {padded, select(equal(padded.builder().iota(padded.rank()), axis), count, shape_of(padded))};
}

Items non_zero(const Call& call) {
  const Value x = call[0];
  const auto [places, count] = true_positions(flat(cast(x, DType::kBool)));
  const Value coordinates = x.rank() == 0 ? broadcast_to(places, {0, 1}) : stack(unravel(places, x.shape()), 0);
  return trimmed(cast(coordinates, DType::kI64), 1, count);
}

Items compress(const Call& call) {
  const Value x = call.attribute("axis") ? call[0] : flat(call[0]);
  const int axis = call.axis(x, 0);
  const Value mask = cast(call.ranked(1, 1), DType::kBool);
  const auto [places, count] = true_positions(slice(mask, 0, {0, min(mask.size(0), x.size(axis)), 1}));
  return trimmed(gather(x, places, axis, op::Gather::Bounds::kClamped), axis, count);
}

Items unique(const Call& call) {
  const Value x = call.attribute("axis") ? call[0] : flat(call[0]);
  const int axis = call.axis(x, 0);
  const Classes classes = equal_rows(merge_axes(move_axis(x, axis, 0), 1, x.rank()), call.flag("sorted", true));
  Items results = trimmed(gather(x, classes.first, axis, op::Gather::Bounds::kClamped), axis, classes.count);
  const Value fewer = flat(classes.count);
  results.insert(results.end(), {cast(classes.first, DType::kI64), fewer, cast(classes.of_row, DType::kI64),
                                 shape_of(classes.of_row), cast(classes.sizes, DType::kI64), fewer});
  return results;
}

// Boxes are their least and greatest corners, each [..., 2]. One with no area overlaps nothing.
Value overlap_ratio(Value low, Value high, Value other_low, Value other_high) {
  const auto area = [](const Values& sides) { return sides[0] * sides[1]; };
  Values own, other, shared;
  for (int axis = 0; axis < 2; ++axis) {
    const auto along = [&](Value corner) { return take(corner, -1, axis); };
    own.push_back(along(high) - along(low));
    other.push_back(along(other_high) - along(other_low));
    shared.push_back(maximum(minimum(along(high), along(other_high)) - maximum(along(low), along(other_low)), 0));
  }
  return select(area(shared) > 0, area(shared) / (area(own) + area(other) - area(shared)), 0);
}

// Each turn keeps the first box that is left in each row of [images, classes, boxes], and drops those that it overlaps.
Value survivors(Value is_left, Value low, Value high, Value most, Value threshold) {
  const auto any = [](Value mask) {
    return reshape(reduce(ScalarOp::kMax, flat(cast(mask, DType::kI32)), {0}) > 0, {});
  };
  const Value none = broadcast_to(scalar_like(is_left, 0), is_left.shape());
  const auto turn = [&](const Values& now, const Values& given) -> Values {
    const Value place = positions(now[2], 2);
    const Value best = reduce(ScalarOp::kMin, select(now[2], place, kMaxElements), {2});
    const Value readable = unsqueeze(select(equal(best, kMaxElements), 0, best), {3});
    const Value ratio =
        overlap_ratio(given[0], given[1], gather_along(given[0], readable, 2), gather_along(given[1], readable, 2));
    const Value left = now[2] & (place > best) & ~(ratio > given[2]);
    return {(now[1] > 1) & any(left), now[1] - 1, left, now[3] | equal(place, best)};
  };
  return repeat_while({(most > 0) & any(is_left), most, is_left, none}, {low, high, threshold}, turn)[3];
}

Items non_max_suppression(const Call& call) {
  Builder& builder = call.builder();
  const Value scores = widen(call.ranked(1, 3));
  const Value boxes = unsqueeze(widen(call.ranked(0, 3)), {1});
  require<ModelError>(builder.assume_equal(boxes.size(0), scores.size(0)) &&
                          builder.assume_equal(boxes.size(2), scores.size(2)) && builder.assume_equal(boxes.size(3), 4),
                      "the boxes {} do not suit the scores {}", call[0].type(), call[1].type());
  for (const size_t limit : {2, 3, 4}) {  // which are checked even if there are no boxes
    if (call.has(limit)) call.scalar(limit);
  }
  if (element_count(scores.shape()) == 0 || !call.has(2))
    return trimmed(broadcast_to(builder.scalar(DType::kI64, 0), {0, 3}), 0, index_scalar(builder, 0));

  const Value order = argsort(scores, 2, true);
  const Values halves =
      split_evenly(gather_along(broadcast_to(boxes, joined(scores.shape(), {4})), unsqueeze(order, {3}), 2), 3, 2);
  const bool is_centred = call.flag("center_point_box");
  const Value low = is_centred ? halves[0] - halves[1] / 2 : minimum(halves[0], halves[1]);
  const Value high = is_centred ? halves[0] + halves[1] / 2 : maximum(halves[0], halves[1]);
  const Value is_candidate = call.has(4) ? gather_along(scores, order, 2) > cast(call.scalar(4), scores.dtype())
                                         : broadcast_to(builder.scalar(DType::kBool, 1), scores.shape());
  const Value most = cast(clamp(call.scalar(2), 0, kMaxElements), DType::kI32);
  const Value threshold = call.has(3) ? cast(call.scalar(3), low.dtype()) : scalar_like(low, 0);

  const auto [places, count] = true_positions(flat(survivors(is_candidate, low, high, most, threshold)));
  Values coordinates = unravel(places, scores.shape());
  coordinates[2] = gather(flat(order), places, 0, op::Gather::Bounds::kClamped);
  return trimmed(cast(stack(coordinates, 1), DType::kI64), 0, count);
}

constexpr Operator kOperators[] = {
    {"Compress", 2, compress},
    {"NonMaxSuppression", 5, non_max_suppression},
    {"NonZero", 1, non_zero},
    {"Unique", 1, unique},
};

}  // namespace

OperatorSection selection_operators() { return {"Sizes that data decides", kOperators}; }

}  // namespace pumice::onnx
