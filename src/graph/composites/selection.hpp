// Choosing elements where the data decides how many. Each result has room for the most that there can be.
#pragma once

#include "graph/operators.hpp"

namespace pumice {

struct Selection {
  Value positions;  ///< i32. Those from `count` on are 0.
  Value count;      ///< An i32 scalar.
};

/// Whether any element is true, as a scalar.
Value is_any(Value mask);

/// Where a bool vector is true, in order.
Selection true_positions(Value mask);

/// The coordinates in `shape` of row-major positions, one tensor for each axis.
std::vector<Value> unravel(Value positions, const Shape& shape);

/// All i32. The vectors `first` and `sizes` have `count` entries that mean something.
struct Classes {
  Value count;
  Value first;   ///< Each class's first row.
  Value sizes;   ///< Its number of rows.
  Value of_row;  ///< Each row's class.
};

/// The classes of equal rows of a matrix, in the order of their values if `sorted`, and else of their first rows.
Classes equal_rows(Value rows, bool sorted);

}  // namespace pumice
