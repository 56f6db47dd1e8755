// Discrete Fourier transforms along one axis of any fixed length, as NumPy defines them.
#pragma once

#include "graph/composites/complex.hpp"

namespace pumice {

Complex fourier_transform(const Complex& z, int axis, bool is_inverse);
/// Gives the first length / 2 + 1 frequencies.
Complex real_fourier_transform(Value x, int axis);
Value inverse_real_fourier_transform(const Complex& z, int axis, int64_t length);

}  // namespace pumice
