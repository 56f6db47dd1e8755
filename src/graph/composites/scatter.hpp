// Writing elements by index. Indices are i32 or i64; a negative one counts from the end, and one that is out of range
// fails the run. They may repeat: the last update of an element then stays, or `combine` (kAdd, kMul, kMin or kMax)
// takes in all of them. The result is the same in every run.
#pragma once

#include <optional>

#include "graph/operators.hpp"

namespace pumice {

/// result[i, indices[i, j, k], k] = updates[i, j, k], for axis 1. The indices broadcast to the updates, which have the
/// data's sizes on the other axes.
Value scatter_along(Value data, Value indices, Value updates, int axis, std::optional<ScalarOp> combine = {});
/// The same, for indices and updates of one shape, which may be smaller than the data's on any axis.
Value scatter_elements(Value data, Value indices, Value updates, int axis, std::optional<ScalarOp> combine = {});
/// The last axis of `indices` holds coordinates into the first axes of `data`.
Value scatter_slices(Value data, Value indices, Value updates, std::optional<ScalarOp> combine = {});

}  // namespace pumice
