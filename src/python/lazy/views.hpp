// The device's kernels for the views that all others are made of.
#pragma once

#include <optional>

#include "python/lazy/values.hpp"

namespace pumice::python::lazy {

/// Each method gives None for a call that is unusual or wrong, which is then left to PyTorch's kernel for the CPU.
struct Viewer {
  nb::object as_strided(nb::handle tensor, nb::handle shape, nb::handle strides, std::optional<int64_t> offset) const;
  nb::object view(nb::handle tensor, nb::handle shape) const;

  nb::object reinterpret;        ///< (tensor, shape, strides, added offset), which checks nothing.
  nb::object is_inference;       ///< (tensor)
  nb::object is_inference_mode;  ///< ()
};

}  // namespace pumice::python::lazy
