// How elements are held: in memory as packed words, and in a kernel as values of 32 or 64 bits.
#pragma once

#include <span>
#include <vector>

#include "base/dtype.hpp"
#include "gpu/lang/kernel.hpp"

namespace pumice::gpu {

/// Narrow integers are held extended, and 16-bit floats as f32.
Type value_type(DType dtype);

Expr constant(Kernel& k, Scalar scalar);

Expr decode_at(DType dtype, std::span<const Expr> words, size_t index);
std::vector<Expr> decode(DType dtype, std::span<const Expr> words, int count);
std::vector<Expr> encode(DType dtype, std::span<const Expr> values, const Target& target);
/// Encodes as bf16 in half the instructions, but may flush subnormals, so it suits results of arithmetic and not
/// copies.
std::vector<Expr> encode_computed_bf16(std::span<const Expr> values);

/// Adds the products of two words of f16 to an f32.
Expr dot_halves(Expr a, Expr b, Expr sum, const Target& target);

/// Brings a value of `value_type(dtype)` to one that `dtype` has: integers wrap, and floats round to nearest.
Expr narrow(Expr value, DType dtype);

/// `value` as an f32 that rounds to 16 bits as `value` itself would. The nearest f32 might be a tie that it is not.
Expr round_to_odd(Expr value);

/// Clamps finite values to the range of f16.
std::vector<Expr> saturate_to_f16(std::vector<Expr> values);

}  // namespace pumice::gpu
