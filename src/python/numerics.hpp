// The part of pumice._graph that has the matrix factorisations and the special functions.
#pragma once

#include <nanobind/nanobind.h>

namespace pumice::python {

void bind_numerics(nanobind::module_& module);

}  // namespace pumice::python
