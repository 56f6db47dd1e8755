// A GGUF file's metadata, as Python's values.
#pragma once

#include <nanobind/nanobind.h>

namespace pumice::python {

void bind_gguf_metadata(nanobind::module_& module);

}  // namespace pumice::python
