// Reading elements by index. Indices are i32 or i64; a negative one counts from the end, and one that is out of range
// fails the run.
#pragma once

#include "graph/operators.hpp"

namespace pumice {

/// Row-major i32 offsets from an index for each of `extents`. An index out of range gives an offset that is, too.
Value flat_offsets(const std::vector<Value>& indices, const Shape& extents);
/// Where in the flattened data `gather_elements` reads.
Value element_offsets(Value data, Value indices, int axis);

/// result[i, j, k] = data[i, indices[i, j, k], k], for axis 1.
Value gather_elements(Value data, Value indices, int axis);
/// The same, for indices that broadcast to the data's sizes on the other axes.
Value gather_along(Value data, Value indices, int axis);
/// The last axis of `indices` holds coordinates into the axes of `data` that follow its first `batch_axes`, which the
/// two share.
Value gather_slices(Value data, Value indices, int batch_axes);
/// The column less the row, as i32, for each element of the matrices in the last two axes of `x`.
Value diagonal_offsets(Value x);

}  // namespace pumice
