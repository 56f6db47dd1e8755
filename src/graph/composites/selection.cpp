// Choosing elements where the data decides how many.
#include "graph/composites/selection.hpp"

#include "graph/composites/math.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

Value inverse_permutation(Value order) {
  return scatter(broadcast_to(scalar_like(order, 0), order.shape()), order, positions(order, 0), 0);
}

}  // namespace

Value is_any(Value mask) { return reshape(reduce(ScalarOp::kMax, cast(flat(mask), DType::kI32), {0}), {}) > 0; }

Selection true_positions(Value mask) {
  const Value all = positions(mask, 0);
  const Value zero = scalar_like(all, 0);
  if (mask.size(0) == 0) return {all, zero};
  const Value totals = scan(ScalarOp::kAdd, cast(mask, DType::kI32), 0);
  // The count is the last total, or 0 if the mask turns out to be empty.
  const Size last = min(mask.size(0), 1);
  const Value count = reshape(reduce(ScalarOp::kAdd, slice(totals, 0, {mask.size(0) - last, last, 1}), {0}), {});
  return {scatter(broadcast_to(zero, mask.shape()), select(mask, totals - 1, op::Scatter::kNowhere), all, 0), count};
}

std::vector<Value> unravel(Value positions, const Shape& shape) {
  std::vector<Value> coordinates(shape.size(), positions);
  for (size_t axis = shape.size(); axis-- > 1;) {
    const Value extent = index_scalar(positions.builder(), max(shape[axis], 1));
    coordinates[axis - 1] = coordinates[axis] / extent;
    coordinates[axis] = coordinates[axis] % extent;
  }
  return coordinates;
}

Classes equal_rows(Value rows, bool sorted) {
  const Value all = rows.builder().iota(rows.size(0));
  if (rows.size(0) == 0) return {scalar_like(all, 0), all, all, all};
  const auto at = [](Value x, Value places) { return gather(x, places, 0, op::Gather::Bounds::kClamped); };
  const Value keys = merge_axes(sort_keys(rows), 1, 3);
  const Value order = sort(keys);
  const Value differs = cast(~equal(at(keys, order), at(keys, at(order, all - 1))), DType::kI32);
  const Value opens = equal(all, 0) | (flat(reduce(ScalarOp::kMax, differs, {1})) > 0);

  const auto [starts, count] = true_positions(opens);
  const Value ends = select(all + 1 < count, at(starts, all + 1), index_scalar(rows.builder(), rows.size(0)));
  const Classes classes{count, at(order, starts), ends - starts,
                        at(scan(ScalarOp::kAdd, cast(opens, DType::kI32), 0) - 1, inverse_permutation(order))};
  if (sorted) return classes;
  const Value by_first = argsort(select(all < count, classes.first, kMaxElements), 0);
  return {count, at(classes.first, by_first), at(classes.sizes, by_first),
          at(inverse_permutation(by_first), classes.of_row)};
}

}  // namespace pumice
