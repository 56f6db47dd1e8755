// Guesses how the sizes of a call follow from a few symbols, from the sizes of earlier calls.
//
// A graph that knows `rows == batch * length` folds its reshapes away, where one with three symbols must copy. Each
// call is checked against the guess, so a wrong one costs a compilation and never a result.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "graph/size.hpp"

namespace pumice::model {

/// One number in each of several calls. The last is the call to compile for.
using Observations = std::vector<int64_t>;

/// An expression for each number: a constant if it never changed, and else one over new symbols from `first_symbol` on.
/// Each symbol is one of the numbers, or its negative. A number that is now 0, 1 or -1 stays a constant, since so much
/// hangs on those, and so does one that is too large for a size and stands for "the end".
std::vector<Size> relate_sizes(std::span<const Observations> numbers, int first_symbol);

}  // namespace pumice::model
