// The StableHLO writer.
#pragma once

#include <string>

#include "graph/graph.hpp"

namespace pumice::stablehlo {

/// A module with the function as its `main`, in MLIR text. Throws UnsupportedError if a size is not fixed,
/// or for a tensor of a small type.
///
/// StableHLO cannot fail a run, so an index out of range reads the nearest end there, and writes nothing.
std::string write(const Function& function);

}  // namespace pumice::stablehlo
