// Reading elements by index. Indices are i32 or i64; a negative one counts from the end, and one that is out of range
// fails the run.
#pragma once

#include "graph/operators.hpp"

namespace pumice {

/// result[i, j, k] = data[i, indices[i, j, k], k], for axis 1.
Value gather_elements(Value data, Value indices, int axis);
/// The last axis of `indices` holds coordinates into the axes of `data` that follow its first `batch_axes`, which the
/// two share.
Value gather_slices(Value data, Value indices, int batch_axes);
/// The column less the row, as i32, for each element of the matrices in the last two axes of `x`.
Value diagonal_offsets(Value x);

/// Running sums (kAdd) or products (kMul) along `axis`. It takes one kernel for each factor of 16 in the axis's size.
Value accumulate(ScalarOp op, Value x, int axis, bool exclusive);

struct Ranked {
  Value values;
  Value positions;  ///< i32
};
/// The `count` greatest (kMax) or least (kMin) elements along `axis` in order, and among equals the earliest first. It
/// passes over the axis once for each.
Ranked take_extremes(ScalarOp op, Value x, int axis, int64_t count);

}  // namespace pumice
