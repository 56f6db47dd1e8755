// The part of pumice._graph that builds recurrent layers.
#pragma once

#include "python/interpreter.hpp"

namespace pumice::python {

void bind_recurrent(nb::module_& module);

}  // namespace pumice::python
