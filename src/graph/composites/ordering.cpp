// Running totals and sorting, and what is made of them.
#include "graph/composites/ordering.hpp"

#include "base/check.hpp"
#include "graph/composites/indexing.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

// What op::Sort takes to order `axis`. Scores are ranked as they are, since to convert them all would take longer than
// to select a few.
Value keys_in_order(Value x, int axis, bool descending) {
  x = move_axis(x, axis, -1);
  if (descending && arithmetic_type(x.dtype()) == DType::kF32) return unsqueeze(widen(x), {x.rank()});
  return descending ? ~sort_keys(x) : sort_keys(x);
}

}  // namespace

// Floats are only looked at as bits, since a GPU's comparisons may take subnormals for zero.
Value ordered_bits(Value x) {
  const DType word = size_of(x.dtype()) == 8 ? DType::kU64 : DType::kU32;
  if (x.dtype() == word) return x;
  const auto number = [&](uint64_t bits) {
    return x.builder().constant(Literal(Scalar::of_integer(word, static_cast<int64_t>(bits))));
  };
  const Value sign = number(uint64_t{1} << (8 * size_of(word) - 1));
  const Value bits = bitcast(x, word);
  if (!is_float(x.dtype())) return bits ^ sign;
  const Value magnitude = bits & ~sign;
  const Value infinity = number(Scalar::highest(x.dtype()).bits());
  return select(magnitude > infinity, number(UINT64_MAX), select(bits > sign, sign - magnitude, sign + magnitude));
}

DType accumulator_type(DType dtype) {
  if (is_float(dtype)) return arithmetic_type(dtype);
  return size_of(dtype) < 4 ? DType::kI32 : dtype;
}

Value accumulate(ScalarOp op, Value x, int axis, bool exclusive) {
  axis = x.axis(axis);
  if (x.size(axis) == 0) return x;
  Value terms = cast(x, accumulator_type(x.dtype()));
  if (exclusive) {
    const Value earlier = gather(terms, x.builder().iota(x.size(axis)) - 1, axis, op::Gather::Bounds::kClamped);
    const Value identity = x.builder().constant(Literal(identity_of(op, x.dtype())));
    terms = select(positions(x, axis) > 0, earlier, cast(identity, terms.dtype()));
  }
  return cast(scan(op, terms, axis), x.dtype());
}

Value sort_keys(Value x) {
  const Value bits = unsqueeze(ordered_bits(cast(x, accumulator_type(x.dtype()))), {x.rank()});
  if (bits.dtype() == DType::kU32) return bits;
  const Value shifts = x.builder().constant(Literal::of_integers(DType::kU64, {2}, std::array<int64_t, 2>{32, 0}));
  return cast(binary(ScalarOp::kShiftRight, bits, shifts), DType::kU32);
}

Value argsort(Value x, int axis, bool descending) {
  return move_axis(sort(keys_in_order(x, axis, descending)), -1, axis);
}

Value is_last_of_run(Value x, int axis) {
  Builder& builder = x.builder();
  const Value next = gather(x, builder.iota(x.size(axis)) + 1, axis, op::Gather::Bounds::kClamped);
  return ~equal(x, next) | equal(positions(x, axis), index_scalar(builder, x.size(axis) - 1));
}

Ranked top_k(Value x, int axis, const Size& count, bool greatest) {
  Builder& builder = x.builder();
  axis = x.axis(axis);
  require<ModelError>(builder.assume_at_most(0, count) && builder.assume_at_most(count, x.size(axis)),
                      "axis {} of {} does not have {} elements", axis, x.type(), count);
  if (count == 1 && size_of(x.dtype()) <= 4) {  // two reductions are far less work than a sort
    const Value keys = squeeze(sort_keys(x), {x.rank()});
    const Value is_best = equal(keys, reduce(greatest ? ScalarOp::kMax : ScalarOp::kMin, keys, {axis}));
    const Value first = reduce(ScalarOp::kMin, select(is_best, positions(x, axis), kMaxElements), {axis});
    return {gather_along(x, first, axis), first};
  }
  const Value order = move_axis(builder.add(op::Sort{count}, {keys_in_order(x, axis, greatest)}), -1, axis);
  return {gather_along(x, order, axis), order};
}

}  // namespace pumice
