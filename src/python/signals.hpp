// The part of pumice._graph for signals and images: complex numbers, Fourier transforms, resampling and boxes.
#pragma once

#include "python/interpreter.hpp"

namespace pumice::python {

void bind_signals(nb::module_& module);

}  // namespace pumice::python
