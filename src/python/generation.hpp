// pumice._native's Generator and TokenStream.
#pragma once

#include <nanobind/nanobind.h>

namespace pumice::python {

/// Devices and the enumerations of loading must be bound already.
void bind_generation(nanobind::module_& module);

}  // namespace pumice::python
