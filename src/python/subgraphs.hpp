// The part of pumice._graph that builds whole subgraphs: branches, loops and StableHLO modules.
#pragma once

#include "python/interpreter.hpp"

namespace pumice::python {

void bind_subgraphs(nb::module_& module);

}  // namespace pumice::python
