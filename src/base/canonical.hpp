// The one form that elements have inside Pumice, whatever bytes they came in.
//
// NumPy, PyTorch and C take any byte but 0 for true, and a view of other data as bool has such bytes. Kernels rely on
// 0 and 1, so every way in (a literal, an array, a call's input) passes through here.
#pragma once

#include <cstddef>
#include <span>

#include "pumice/dtype.hpp"

namespace pumice {

bool is_canonical(DType dtype, std::span<const std::byte> elements);

/// Gives each element its canonical form on the way. `to` may be the start of `from`.
void copy_canonical(DType dtype, std::span<const std::byte> from, std::byte* to);

}  // namespace pumice
