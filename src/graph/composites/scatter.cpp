// Writing elements by index. Sorting brings the updates of one element together, so that one thread writes it.
#include "graph/composites/scatter.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "graph/composites/indexing.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

// Whether it can be seen now that no two places along the axis are the same.
bool are_distinct(Value places, int axis) {
  if (places.size(axis) == 1) return true;
  if (!places.builder().is_constant(places)) return false;
  std::vector<int64_t> known = places.builder().require_constant(move_axis(places, axis, -1)).integers();
  const int64_t count = places.size(axis).constant();
  for (auto row = known.begin(); row != known.end(); row += count) {
    std::sort(row, row + count);
    if (std::adjacent_find(row, row + count) != row + count) return false;
  }
  return true;
}

}  // namespace

Value scatter_along(Value data, Value indices, Value updates, int axis, std::optional<ScalarOp> combine) {
  axis = data.axis(axis);
  require<ModelError>(updates.rank() == data.rank() && updates.dtype() == data.dtype(),
                      "the updates {} do not suit the data {}", updates.type(), data.type());
  if (element_count(updates.shape()) == 0) return data;
  Value places = flat_offsets({with_rank(indices, data.rank())}, {data.size(axis)});
  Shape spread = places.shape();
  spread[axis] = updates.size(axis);
  places = broadcast_to(places, spread);

  Value targets = places;
  const bool may_repeat = !are_distinct(places, axis);
  if (may_repeat) {
    const Value order = argsort(places, axis);
    places = gather_along(places, order, axis);
    updates = gather_along(updates, order, axis);
    targets = select(is_last_of_run(places, axis), places, op::Scatter::kNowhere);
  }
  if (combine) {
    const DType wide = accumulator_type(data.dtype());
    Value total = cast(updates, wide);
    if (may_repeat) total = scan(*combine, total, axis, places);
    updates = cast(binary(*combine, cast(gather_along(data, places, axis), wide), total), data.dtype());
  }
  return scatter(data, targets, updates, axis);
}

Value scatter_elements(Value data, Value indices, Value updates, int axis, std::optional<ScalarOp> combine) {
  Builder& builder = data.builder();
  axis = data.axis(axis);
  require<ModelError>(indices.rank() == data.rank() &&
                          std::ranges::equal(indices.shape(), updates.shape(),
                                             [&](const Size& a, const Size& b) { return builder.assume_equal(a, b); }),
                      "the indices {} and the updates {} must have one shape, of the rank of the data {}",
                      indices.type(), updates.type(), data.type());
  updates = reshape(updates, indices.shape());
  Shape whole = data.shape();
  whole[axis] = indices.size(axis);
  if (indices.shape() == whole) return scatter_along(data, indices, updates, axis, combine);
  const Value offsets = element_offsets(data, indices, axis);
  return reshape(scatter_along(flat(data), flat(offsets), flat(updates), 0, combine), data.shape());
}

Value scatter_slices(Value data, Value indices, Value updates, std::optional<ScalarOp> combine) {
  const int64_t depth = Builder::require_static(indices.size(-1));
  require<ModelError>(depth > 0 && depth <= data.rank(), "the indices {} do not suit the data {}", indices.type(),
                      data.type());
  const auto leading = static_cast<int>(depth);
  const Shape slice_shape = sizes_between(data, leading, data.rank());
  const Shape expected = joined(sizes_between(indices, 0, indices.rank() - 1), slice_shape);
  require<ModelError>(
      std::ranges::equal(updates.shape(), expected,
                         [&](const Size& a, const Size& b) { return data.builder().assume_equal(a, b); }),
      "the updates are {}, but must have the shape {}", updates.type(), to_string(expected));
  std::vector<Value> coordinates;
  coordinates.reserve(leading);
  for (int axis = 0; axis < leading; ++axis) coordinates.push_back(take(indices, -1, axis));
  const Value offsets = flat(flat_offsets(coordinates, sizes_between(data, 0, leading)));
  const Value rows = merge_axes(data, 0, leading);
  return reshape(scatter_along(rows, along_axis(offsets, 0, rows.rank()),
                               reshape(updates, joined(offsets.shape(), slice_shape)), 0, combine),
                 data.shape());
}

}  // namespace pumice
