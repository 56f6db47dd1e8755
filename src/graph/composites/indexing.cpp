// Reading elements by index.
#include "graph/composites/indexing.hpp"

#include "base/check.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

// Builds offsets into merged axes from their coordinates, outermost first.
class FlatIndex {
 public:
  explicit FlatIndex(Builder& builder)
      : offset_(builder.scalar(DType::kI32, 0)), is_valid_(builder.scalar(DType::kBool, 1)) {}

  void add_position(Value position, const Size& extent) {
    offset_ = offset_ * index_scalar(offset_.builder(), extent) + position;
  }

  void add_index(Value index, const Size& extent) {
    require<ModelError>(index.dtype() == DType::kI32 || index.dtype() == DType::kI64,
                        "indices are {}, but must be i32 or i64", index.type());
    const Value limit = index.builder().size_scalar(index.dtype(), extent);
    is_valid_ = is_valid_ & (index >= -limit) & (index < limit);
    add_position(cast(select(index < 0, index + limit, index), DType::kI32), extent);
  }

  // An index that is out of range could land in a neighbouring row, so it is sent beyond them all.
  Value offsets() const { return select(is_valid_, offset_, kMaxElements); }

 private:
  Value offset_;
  Value is_valid_;
};

}  // namespace

Value flat_offsets(const std::vector<Value>& indices, const Shape& extents) {
  FlatIndex index(indices.at(0).builder());
  for (size_t axis = 0; axis < indices.size(); ++axis) index.add_index(indices[axis], extents[axis]);
  return index.offsets();
}

Value element_offsets(Value data, Value indices, int axis) {
  require<ModelError>(indices.rank() == data.rank(), "the indices {} and the data {} differ in rank", indices.type(),
                      data.type());
  FlatIndex index(data.builder());
  for (int other = 0; other < data.rank(); ++other) {
    if (other == data.axis(axis)) {
      index.add_index(indices, data.size(other));
      continue;
    }
    require<ModelError>(data.builder().assume_at_most(indices.size(other), data.size(other)),
                        "the indices {} are longer than the data {} on axis {}", indices.type(), data.type(), other);
    index.add_position(positions(indices, other), data.size(other));
  }
  return index.offsets();
}

Value gather_elements(Value data, Value indices, int axis) {
  return gather(flat(data), element_offsets(data, indices, axis), 0);
}

Value gather_along(Value data, Value indices, int axis) {
  if (element_count(indices.shape()) == indices.size(axis)) return gather(data, flat(indices), axis);
  Shape shape = data.shape();
  shape[data.axis(axis)] = indices.size(axis);
  return gather_elements(data, broadcast_to(indices, shape), axis);
}

Value gather_slices(Value data, Value indices, int batch_axes) {
  const int64_t depth = Builder::require_static(indices.size(-1));
  require<ModelError>(batch_axes >= 0 && batch_axes < indices.rank() && depth > 0 && batch_axes + depth <= data.rank(),
                      "the indices {} do not suit the data {}", indices.type(), data.type());
  const int end = batch_axes + static_cast<int>(depth);
  FlatIndex index(data.builder());
  for (int axis = 0; axis < batch_axes; ++axis) {
    require<ModelError>(data.builder().assume_equal(indices.size(axis), data.size(axis)),
                        "the indices {} and the data {} differ on batch axis {}", indices.type(), data.type(), axis);
    index.add_position(positions(take(indices, -1, 0), axis), data.size(axis));
  }
  for (int axis = batch_axes; axis < end; ++axis)
    index.add_index(take(indices, -1, axis - batch_axes), data.size(axis));
  return gather(merge_axes(data, 0, end), index.offsets(), 0);
}

Value diagonal_offsets(Value x) { return positions(x, -1) - positions(x, -2); }

}  // namespace pumice
