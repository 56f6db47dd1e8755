// Running totals and sorting, and what is made of them.
#pragma once

#include "graph/operators.hpp"

namespace pumice {

/// The type of 32 bits or more that elements of `dtype` are combined in.
DType accumulator_type(DType dtype);

/// Running results of kAdd, kMul, kMin or kMax along `axis`. If `exclusive`, each leaves out its own element.
Value accumulate(ScalarOp op, Value x, int axis, bool exclusive = false);

/// For `x` of 32 or 64 bits, unsigned integers of that width which compare as its elements do. The two zeros are equal,
/// as all NaNs are, which become the greatest integer.
Value ordered_bits(Value x);
/// The same for any type, as one or two u32 along a new last axis, which compare in turn.
Value sort_keys(Value x);
/// The i32 positions that put `x` in order along `axis`, with equal elements in the order that they have.
Value argsort(Value x, int axis, bool descending = false);

/// Whether the next element along `axis` differs, or there is none.
Value is_last_of_run(Value x, int axis);

struct Ranked {
  Value values;
  Value positions;  ///< i32
};
/// The `count` greatest or least elements along `axis` in order, and among equals the earliest first.
Ranked top_k(Value x, int axis, const Size& count, bool greatest);

}  // namespace pumice
