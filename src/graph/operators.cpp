// The primitives as functions on values, with NumPy's conventions.
#include "graph/operators.hpp"

#include <algorithm>

#include "base/check.hpp"

namespace pumice {
namespace {

// Gives `axis` the size `size` if a guard can make it so. If not, the primitive's own rules will complain.
Value conform(Value x, int axis, const Size& size) {
  if (x.shape()[axis] == size || !x.builder().assume_equal(x.shape()[axis], size)) return x;
  Shape shape = x.shape();
  shape[axis] = size;
  return x.builder().add(op::Reshape{shape}, {x});
}

// Gives `axis` the size `size`, or else size 1, from which it broadcasts.
Value stretch(Value x, int axis, const Size& size) {
  Builder& builder = x.builder();
  const Size& extent = x.shape()[axis];
  if (extent == 1 || extent == size || !builder.assume_broadcasts(extent, size)) return x;
  if (builder.guess_equal(extent, size) || extent == 0 || is_at_most(2, extent)) return conform(x, axis, size);
  if (size == 1 || is_at_most(extent + 1, size) || is_at_most(size + 1, extent)) return conform(x, axis, 1);
  if (builder.guessing() == Guessing::kNone) return builder.add(op::Stretch{axis, size}, {x});
  return builder.add(op::Gather{axis, op::Gather::Bounds::kClamped}, {x, builder.iota(size)});
}

// Gives `x` the rank of `shape`, and its sizes on every axis that does not broadcast.
Value align(Value x, const Shape& shape) {
  x = with_rank(x, static_cast<int>(shape.size()));
  for (int axis = 0; axis < std::ssize(shape); ++axis) x = stretch(x, axis, shape[axis]);
  return x;
}

Value without_broadcast(Value x) { return x.as<op::Broadcast>() ? x.operand(0) : x; }

// Broadcasts after the operation instead of before it, so that it is done on fewer elements.
Value apply(ScalarOp op, DType dtype, std::vector<Value> operands) {
  Builder& builder = operands.at(0).builder();
  Shape shape;
  for (const Value operand : operands) shape = broadcast_shapes(builder, shape, operand.shape());
  for (Value& operand : operands) {
    if (operand.rank() > 0) operand = without_broadcast(align(operand, shape));
  }
  return broadcast_to(builder.add(op::Elementwise{op, dtype}, operands), shape);
}

Shape batch_of(Value matrix) { return {matrix.shape().begin(), matrix.shape().end() - 2}; }

Shape matrix_shape(Shape batch, const Size& rows, const Size& columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

Value without_axis(Value x, int axis) {
  Shape shape = x.shape();
  shape.erase(shape.begin() + x.axis(axis));
  return reshape(x, shape);
}

void assume_window_fits(Value x, const Window& window) {
  for (size_t i = 0; i < window.size() && i + 1 < x.shape().size(); ++i) {
    if (window[i].stride > 0) std::ignore = x.builder().assume_at_most(1, window[i].positions(x.shape()[i + 1]));
  }
}

}  // namespace

Value reshape(Value x, Shape shape) {
  if (x.shape() == shape) return x;
  Builder& builder = x.builder();
  for (const Size& size : shape) std::ignore = builder.assume_at_most(0, size);
  if (!builder.assume_equal(element_count(x.shape()), element_count(shape))) {
    fail<ModelError>("{} cannot be reshaped to {}", x.type(), to_string(shape));
  }
  if (const auto* constant = x.as<op::Constant>(); constant && is_static(shape)) {
    return builder.constant(constant->value.reshaped(to_constants(shape)));
  }
  if (x.as<op::Broadcast>() && element_count(x.operand(0).shape()) == 1) {
    return broadcast_to(reshape(x.operand(0), {}), shape);
  }
  if (x.as<op::Reshape>()) return reshape(x.operand(0), std::move(shape));
  return builder.add(op::Reshape{std::move(shape)}, {x});
}

Value transpose(Value x, Axes permutation) {
  const Axes identity = axis_range(0, x.rank());
  if (permutation == identity) return x;
  if (const auto* earlier = x.as<op::Transpose>(); earlier && std::ranges::is_permutation(permutation, identity)) {
    return transpose(x.operand(0), permuted(earlier->permutation, permutation));
  }
  return x.builder().add(op::Transpose{std::move(permutation)}, {x});
}

Value swap_axes(Value x, int first, int second) {
  Axes permutation = axis_range(0, x.rank());
  std::swap(permutation[x.axis(first)], permutation[x.axis(second)]);
  return transpose(x, permutation);
}

Value with_rank(Value x, int rank) {
  require<ModelError>(x.rank() <= rank, "{} has more than {} axes", x.type(), rank);
  Shape shape = x.shape();
  shape.insert(shape.begin(), rank - x.rank(), 1);
  return reshape(x, shape);
}

Value broadcast_to(Value x, const Shape& shape) {
  x = align(x, shape);
  if (x.shape() == shape) return x;
  for (const Size& size : shape) std::ignore = x.builder().assume_at_most(0, size);
  const Value result = x.builder().add(op::Broadcast{shape}, {x});
  return x.as<op::Broadcast>() ? x.builder().add(op::Broadcast{shape}, {x.operand(0)}) : result;
}

Shape broadcast_shapes(Builder& builder, const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  for (size_t i = 1; i <= shorter.size(); ++i) {
    Size& size = result[result.size() - i];
    const Size& other = shorter[shorter.size() - i];
    const Size both = builder.broadcast_size(size, other);
    if (!builder.assume_broadcasts(size, both) || !builder.assume_broadcasts(other, both))
      fail<ModelError>("shapes {} and {} do not broadcast", to_string(a), to_string(b));
    size = both;
  }
  return result;
}

Value slice(Value x, std::vector<op::Slice::Range> ranges) {
  const auto is_whole = [](const op::Slice::Range& range, const Size& size) {
    return range.start == 0 && range.count == size && (range.step == 1 || size == 1);
  };
  if (std::ranges::equal(ranges, x.shape(), is_whole)) return x;
  return x.builder().add(op::Slice{std::move(ranges)}, {x});
}

Value slice(Value x, int axis, const op::Slice::Range& range) {
  std::vector<op::Slice::Range> ranges;
  for (const Size& size : x.shape()) ranges.push_back({0, size, 1});
  ranges[x.axis(axis)] = range;
  return slice(x, std::move(ranges));
}

Value pad(Value x, std::vector<Size> before, std::vector<Size> after, Value scalar) {
  const Shape none(x.rank(), 0);
  if (before == none && after == none) return x;
  for (const auto* side : {&before, &after}) {
    for (const Size& size : *side) std::ignore = x.builder().assume_at_most(0, size);
  }
  return x.builder().add(op::Pad{std::move(before), std::move(after)}, {x, scalar});
}

Value concat(const std::vector<Value>& parts, int axis) {
  require<ModelError>(!parts.empty(), "there is nothing to concatenate");
  axis = parts[0].axis(axis);
  std::vector<Value> conformed = parts;
  for (Value& part : conformed) {
    for (int other = 0; other < std::min(part.rank(), parts[0].rank()); ++other) {
      if (other != axis) part = conform(part, other, parts[0].shape()[other]);
    }
  }
  return parts.size() == 1 ? parts[0] : parts[0].builder().add(op::Concat{axis}, conformed);
}

Value gather(Value data, Value indices, int axis, op::Gather::Bounds bounds) {
  axis = data.axis(axis);
  Builder& builder = data.builder();
  const Size extent = data.shape()[axis];
  // One known index is a slice, which costs nothing.
  if (const auto* known = indices.as<op::Constant>(); known && known->value.size() == 1 &&
                                                      is_signed_integer(indices.dtype()) &&
                                                      bounds == op::Gather::Bounds::kChecked) {
    const int64_t index = known->value[0].integer();
    const Size position = index < 0 ? extent + index : Size(index);
    require<ModelError>(builder.assume_at_most(0, position) && builder.assume_at_most(position, extent - 1),
                        "index {} is out of range for axis {} of {}", index, axis, data.type());
    Shape shape = data.shape();
    shape.insert(shape.erase(shape.begin() + axis), indices.rank(), 1);
    return reshape(slice(data, axis, {position, 1, 1}), shape);
  }
  const Value result = builder.add(op::Gather{axis, bounds}, {data, indices});
  // An empty axis has nothing to read, which is no fault if nothing is read.
  if (!is_at_most(1, extent)) std::ignore = builder.assume_at_most(min(element_count(result.shape()), 1), extent);
  return extent == 0 ? broadcast_to(builder.scalar(data.dtype(), 0), Shape(result.shape())) : result;
}

Value scatter(Value data, Value indices, Value updates, int axis) {
  axis = data.axis(axis);
  for (int other = 0; other < std::min(data.rank(), updates.rank()); ++other) {
    if (other != axis) updates = conform(updates, other, data.shape()[other]);
  }
  if (indices.dtype() == DType::kI64)
    indices = cast(minimum(maximum(indices, -kMaxElements), kMaxElements), DType::kI32);
  return data.builder().add(op::Scatter{axis}, {data, without_broadcast(align(indices, updates.shape())), updates});
}

Value elementwise(ScalarOp op, std::vector<Value> operands) {
  const DType dtype = info(op).gives_bool ? DType::kBool : operands.back().dtype();
  return apply(op, dtype, std::move(operands));
}

Value cast(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  // Positions are i32, and frameworks hand them around as i64, which then need never be stored.
  if (dtype == DType::kI32 && x.dtype() == DType::kI64 && x.is(ScalarOp::kCast) && x.operand(0).dtype() == dtype)
    return x.operand(0);
  return apply(ScalarOp::kCast, dtype, {x});
}

Value bitcast(Value x, DType dtype) {
  require<ModelError>(size_of(dtype) == size_of(x.dtype()), "{} and {} differ in width", x.dtype(), dtype);
  const auto is_reinterpreted = [](DType type) { return is_float(type) || is_small(type); };
  return x.dtype() != dtype && (is_reinterpreted(x.dtype()) || is_reinterpreted(dtype))
             ? apply(ScalarOp::kBitcast, dtype, {x})
             : cast(x, dtype);
}

Value Operand::beside(const Operand& other) const {
  if (value_) return *value_;
  if (!other.value_) internal_error("an operation on two numbers has no graph to join");
  return other.value_->builder().scalar(other.value_->dtype(), number_);
}

Value power(Operand base, Operand exponent) {
  const Value x = base.beside(exponent);
  const Value y = exponent.beside(base);
  const std::optional<Scalar> known = uniform_value(y);
  const auto shaped = [&](Value result) {
    return broadcast_to(result, broadcast_shapes(x.builder(), x.shape(), y.shape()));
  };
  if (known && x.dtype() == y.dtype()) {
    if (known->real() == 1) return shaped(x);
    if (known->real() == 2) return shaped(x * x);
    if (known->real() == 3) return shaped(x * x * x);
    // A root differs from a power at minus infinity and minus zero.
    if (known->real() == 0.5) return shaped(abs(select(equal(x, -INFINITY), x, sqrt(x))));
  }
  return elementwise(ScalarOp::kPow, {x, y});
}

std::optional<Scalar> uniform_value(Value x) {
  while (is_view(x.node().primitive)) x = x.operand(0);
  const auto* constant = x.as<op::Constant>();
  return constant && constant->value.size() == 1 ? std::optional(constant->value[0]) : std::nullopt;
}

Value reduce(ScalarOp op, Value x, Axes axes) {
  for (int& axis : axes) axis = x.axis(axis);
  std::ranges::sort(axes);
  require<ModelError>(std::ranges::adjacent_find(axes) == axes.end(), "an axis is named twice");
  std::erase_if(axes, [&](int axis) { return x.shape()[axis] == 1; });
  return axes.empty() ? x : x.builder().add(op::Reduce{op, std::move(axes)}, {x});
}

Value scan(ScalarOp op, Value x, int axis, std::optional<Value> groups) {
  if (x.size(axis) == 1) return x;
  std::vector<Value> operands{x};
  if (groups) operands.push_back(broadcast_to(*groups, x.shape()));
  return x.builder().add(op::Scan{op, x.axis(axis)}, operands);
}

Value matmul(Value a, Value b) {
  Builder& builder = a.builder();
  require<ModelError>(a.rank() > 0 && b.rank() > 0 && builder.assume_equal(a.size(-1), b.size(b.rank() == 1 ? 0 : -2)),
                      "{} cannot be multiplied by {}", a.type(), b.type());
  if (b.rank() == 1) return without_axis(matmul(a, reshape(b, {b.size(0), 1})), -1);
  if (a.rank() == 1) return without_axis(matmul(with_rank(a, 2), b), -2);

  const Shape batch = broadcast_shapes(builder, batch_of(a), batch_of(b));
  const Size& rows = a.size(-2);
  const Size& depth = simpler(a.size(-1), b.size(-2));
  const Size& columns = b.size(-1);
  if (depth == 1 && a.dtype() == b.dtype()) return a * b;  // which also keeps `precision` from narrowing positions
  if (b.rank() == 2 && !batch.empty()) {                   // one tall product is faster than a batch of short ones
    return reshape(matmul(reshape(a, {element_count(batch) * rows, depth}), b), matrix_shape(batch, rows, columns));
  }
  a = broadcast_to(a, matrix_shape(batch, rows, depth));
  b = broadcast_to(b, matrix_shape(batch, depth, columns));
  if (arithmetic_type(a.dtype()) == DType::kF32) return builder.add(op::MatMul{}, {a, b});

  // Integers and f64 have no matrix kernels. Fusion makes one row kernel of this, with no product in memory.
  Shape left = a.shape();
  Shape right = b.shape();
  left.emplace_back(1);
  right.insert(right.end() - 2, 1);
  return without_axis(reduce(ScalarOp::kAdd, reshape(a, left) * reshape(b, right), {-2}), -2);
}

Value convolution(Value x, Value filter, Window window, int64_t groups) {
  for (const Size& size : filter.shape()) Builder::require_static(size);
  if (x.rank() == filter.rank() && x.rank() >= 2) x = conform(x, x.rank() - 1, filter.size(-2) * groups);
  assume_window_fits(x, window);
  return x.builder().add(op::Convolution{std::move(window), groups}, {x, filter});
}

Value pool(ScalarOp op, Value x, Window window) {
  assume_window_fits(x, window);
  return x.builder().add(op::Pool{op, std::move(window)}, {x});
}

}  // namespace pumice
