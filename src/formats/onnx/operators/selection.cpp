// Operators whose outputs' sizes the data decides. Each gives two values for an output: a tensor with room to spare,
// and the shape that a later node trims it to (see `split_off_trims`).
#include "graph/composites/selection.hpp"

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/loops.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/source.hpp"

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

// The first `count` places along `axis`, if that can be read here, and else all of them. A trim would do the same
// later, but the nodes in between would work on all the room that there is.
Value at_least_first(Value x, int axis, Value count) {
  try {
    return slice(x, axis, {0, x.builder().read_sizes(count)[0], 1});
  } catch (const NeedsHost&) {
    return x;
  }
}

// As the least corner and then the greatest.
Value box_corners(Value boxes, bool is_centred) {
  const Value pairs = split_axis(boxes, 2, {2, 2});
  const Value first = slice(pairs, 2, {0, 1, 1});
  const Value second = slice(pairs, 2, {1, 1, 1});
  const Values corners = is_centred ? Values{first - second / 2, first + second / 2}
                                    : Values{minimum(first, second), maximum(first, second)};
  return merge_axes(concat(corners, 2), 2, 4);
}

Items non_max_suppression(const Call& call) {
  Builder& builder = call.builder();
  const Value scores = cast(call.ranked(1, 3), DType::kF32);
  const Value boxes = cast(call.ranked(0, 3), DType::kF32);
  require<ModelError>(builder.assume_equal(boxes.size(0), scores.size(0)) &&
                          builder.assume_equal(boxes.size(1), scores.size(2)) && builder.assume_equal(boxes.size(2), 4),
                      "the boxes {} do not suit the scores {}", call[0].type(), call[1].type());
  for (const size_t limit : {2, 3, 4}) {  // which are checked even if there are no boxes
    if (call.has(limit)) call.scalar(limit);
  }
  if (element_count(scores.shape()) == 0 || !call.has(2))
    return trimmed(broadcast_to(builder.scalar(DType::kI64, 0), {0, 3}), 0, index_scalar(builder, 0));

  const Value most = cast(clamp(call.scalar(2), 0, kMaxElements), DType::kI32);
  const Size limit =
      builder.is_constant(most) ? min(scores.size(2), builder.require_constant(most)[0].integer()) : scores.size(2);
  Values operands{box_corners(reshape(boxes, {scores.size(0), scores.size(2), 4}), call.flag("center_point_box")),
                  scores, most, call.has(3) ? cast(call.scalar(3), DType::kF32) : scalar_like(scores, 0)};
  if (call.has(4)) operands.push_back(cast(call.scalar(4), DType::kF32));
  Value taken = builder.add(op::Suppress{limit}, operands);

  const Value counts = index_scalar(builder, limit) + reduce(ScalarOp::kAdd, minimum(taken, 0), {2});
  const Value count = reshape(reduce(ScalarOp::kAdd, counts, {0, 1}), {});
  constexpr int64_t kShortRow = 128;  // whose padding costs less than another open size would
  if (!is_at_most(limit, kShortRow))
    taken = at_least_first(taken, 2, reshape(reduce(ScalarOp::kMax, counts, {0, 1}), {}));
  const Value places = at_least_first(true_positions(flat(taken >= 0)).positions, 0, count);
  Values coordinates = unravel(places, taken.shape());
  coordinates[2] = gather(flat(taken), places, 0, op::Gather::Bounds::kClamped);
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
