// Reading elements by index.
#include "graph/composites/indexing.hpp"

#include "base/check.hpp"
#include "graph/composites/math.hpp"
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

Value gather_elements(Value data, Value indices, int axis) {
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
  return gather(merge_axes(data, 0, data.rank()), index.offsets(), 0);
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

Value accumulate(ScalarOp op, Value x, int axis, bool exclusive) {
  constexpr int64_t kRadix = 16;
  constexpr int64_t kAssumedExtent = kRadix * kRadix * kRadix * kRadix;
  Builder& builder = x.builder();
  axis = x.axis(axis);
  const Size& extent = x.size(axis);
  if (!extent.is_constant() && !builder.assume_at_most(extent, kAssumedExtent)) Builder::require_static(extent);

  // Each round multiplies by kRadix the number of elements, up to its own, that each element has combined.
  Value y = widen(x);
  const Value identity = builder.constant(Literal(identity_of(op, y.dtype())));
  const auto read = [&](Value sources) {
    return select(along_axis(sources >= 0, axis, x.rank() + sources.rank() - 1),
                  gather(y, sources, axis, op::Gather::Bounds::kClamped), identity);
  };
  const int64_t limit = extent.is_constant() ? extent.constant() : kAssumedExtent;
  for (int64_t stride = 1; stride < limit; stride *= kRadix) {
    const Value steps = builder.iota(min(kRadix, ceil_div(Size(limit), stride))) * index_scalar(builder, stride);
    y = squeeze(reduce(op, read(unsqueeze(builder.iota(extent), {1}) - steps), {axis + 1}), {axis + 1});
  }
  return cast(exclusive ? read(builder.iota(extent) - 1) : y, x.dtype());
}

Ranked take_extremes(ScalarOp op, Value x, int axis, int64_t count) {
  Builder& builder = x.builder();
  require<ModelError>(count >= 0 && builder.assume_at_most(count, x.size(axis)),
                      "axis {} of {} does not have {} elements", axis, x.type(), count);
  const Value position = broadcast_to(positions(x, axis), x.shape());
  if (count == 0) return {slice(x, axis, {0, 0, 1}), slice(position, axis, {0, 0, 1})};
  const Value identity = builder.constant(Literal(identity_of(op, x.dtype())));
  Value is_left = builder.scalar(DType::kBool, 1);
  std::vector<Value> chosen;
  while (std::ssize(chosen) < count) {
    const Value extreme = reduce(op, select(is_left, x, identity), {axis});
    const Value is_extreme = is_left & (equal(x, extreme) | is_nan(x));
    chosen.push_back(reduce(ScalarOp::kMin, select(is_extreme, position, kMaxElements), {axis}));
    is_left = is_left & ~equal(position, chosen.back());
  }
  const Value order = concat(chosen, axis);
  return {gather_elements(x, order, axis), order};
}

}  // namespace pumice
