// Functions of f32 with C's edge cases. Vulkan's own are missing, loose, or undefined there, and drivers differ.
#pragma once

#include "gpu/lang/kernel.hpp"

namespace pumice::gpu {

Expr copy_sign(Expr magnitude, Expr sign);
/// Exact wherever the quotient is, which the device's own division (2.5 ulp) need not be. It takes f64 too.
Expr divide(Expr a, Expr b);
/// Exact, as fmod is.
Expr remainder(Expr a, Expr b);
Expr log(Expr x);
Expr pow(Expr x, Expr y);
Expr tanh(Expr x);
Expr erf(Expr x);
Expr sin(Expr x);
Expr cos(Expr x);
Expr atan2(Expr y, Expr x);

}  // namespace pumice::gpu
