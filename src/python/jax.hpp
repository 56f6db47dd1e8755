// What pumice.jax needs of the library.
#pragma once

#include <nanobind/nanobind.h>

namespace pumice::python {

void bind_jax(nanobind::module_& module);

}  // namespace pumice::python
