// The builder, for the front ends that are written in Python.
#pragma once

#include <nanobind/nanobind.h>

namespace pumice::python {

void bind_recipes(nanobind::module_& module);

}  // namespace pumice::python
