// The same step over another space of rows and columns.
#pragma once

#include "plan/plan.hpp"

namespace pumice::plan {

/// Those of the body and the stores. Each has the axes [rows, columns].
std::vector<Layout*> layouts_of(Step& step);

/// A map with rows of another length, or nothing if a cut would fall inside a digit of some layout.
std::optional<Step> with_columns(Step map, const Size& columns);

/// With rows and columns swapped. Its reductions then run down the columns, which only its caller knows.
Step transposed(Step step);

}  // namespace pumice::plan
