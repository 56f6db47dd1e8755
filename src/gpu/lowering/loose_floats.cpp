// Makes up for the liberties that drivers take with floats.
#include "gpu/lowering/lowering.hpp"
#include "gpu/lowering/rewrite.hpp"

namespace pumice::gpu {
namespace {

// Clears the lower half of the significant bits: 12 of 24, or 27 of 53. A product of two halves then fits the type.
Expr high_half(Expr x) {
  if (x.type() == Type::kF32) return bitcast(bitcast(x, Type::kU32) & 0xFFFFF000, Type::kF32);
  const Expr words = bitcast(x, Type::kU32x2);
  return bitcast(Kernel::apply(Op::kCompose, {extract(words, 0) & 0xF8000000, extract(words, 1)}, Type::kU32x2),
                 Type::kF64);
}

// Dekker's product, of which each part cancels the leading bits of what is left.
Expr residual_without_fma(Expr a, Expr quotient, Expr b) {
  const Expr q_high = high_half(quotient);
  const Expr q_low = quotient - q_high;
  const Expr b_high = high_half(b);
  const Expr b_low = b - b_high;
  return a - q_high * b_high - q_low * b_high - q_high * b_low - q_low * b_low;
}

// The same value, but of unknown origin to the driver, which cannot know that grids have no third axis.
Expr opaque(Expr x) { return select(Kernel::of({x}).workgroup(2) == 0, x, 1.0); }

std::optional<Expr> tighten(const Target& target, const Instruction& instruction, std::span<const Expr> x) {
  const auto divide = [&](Expr a, Expr b) { return target.misfolds_zeros ? opaque(a) / opaque(b) : a / b; };
  const bool is_loosest = target.multiply_add == MultiplyAdd::kSplit;
  switch (instruction.op) {
    case Op::kResidual:
      return target.multiply_add == MultiplyAdd::kFused ? fma(-x[1], x[2], x[0])
                                                        : residual_without_fma(x[0], x[1], x[2]);
    case Op::kFma:
      return is_loosest ? std::optional(x[0] * x[1] + x[2]) : std::nullopt;
    case Op::kDiv:
      return is_loosest ? x[0] * divide(Kernel::of({x[0]}).value(1.0, instruction.type), x[1]) : divide(x[0], x[1]);
    case Op::kConvert:  // Drivers drop a conversion to f32 that is followed by one back to f64.
      return x[0].type() == Type::kF64 ? std::optional(opaque(convert(x[0], instruction.type))) : std::nullopt;
    case Op::kExp:  // These clamp their argument, and are the only functions that have been seen to lose a NaN.
    case Op::kExp2:
      if (target.preserves_nan) return std::nullopt;
      return select(is_nan(x[0]), x[0], Kernel::apply(instruction.op, {x[0]}));
    default:
      return std::nullopt;
  }
}

}  // namespace

KernelIr tighten_floats(const KernelIr& kernel, const Target& target) {
  Kernel k(kernel.threads, kernel.arrays);
  rewrite(kernel, k, [&](const Instruction& instruction, std::span<const Expr> operands) {
    return is_float(instruction.type) ? tighten(target, instruction, operands) : std::nullopt;
  });
  return k.ir();
}

}  // namespace pumice::gpu
