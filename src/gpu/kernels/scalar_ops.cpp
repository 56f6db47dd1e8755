// The graph's scalar operations in the kernel language.
#include "gpu/kernels/scalar_ops.hpp"

#include <cmath>

#include "base/check.hpp"
#include "gpu/kernels/elements.hpp"
#include "gpu/kernels/math.hpp"

namespace pumice::gpu {
namespace {

Expr cast(Expr x, DType from, DType to) {
  Kernel& k = Kernel::of({x});
  const Type type = value_type(to);
  if (to == DType::kBool) return x != 0;
  if (from == DType::kBool) return select(x, k.value(1, type), 0);
  // An integer that f32 must round is beyond the range of f16.
  const bool rounds_twice = from == DType::kF64 ? is_half(to) : size_of(from) >= 4 && to == DType::kBF16;
  if (rounds_twice) return narrow(round_to_odd(x), to);
  // SwiftShader rounds the largest of these twice. Each half converts exactly, so their sum rounds once.
  if (from == DType::kU32 && to == DType::kF32) return convert(x >> 16, type) * 65536.0 + convert(x & 0xFFFF, type);
  if (!pumice::is_float(from) || pumice::is_float(to)) return narrow(convert(x, type), to);

  const Scalar lowest = Scalar::lowest(to);
  const Scalar highest = Scalar::highest(to);
  const Expr is_low = x <= lowest.real();
  const Expr is_high = x >= highest.real();
  const Expr inside = convert(select(is_low | is_high | is_nan(x), 0, x), type);
  return select(is_low, constant(k, lowest), select(is_high, constant(k, highest), inside));
}

// The device may trap on a divisor of 0, and on the lowest integer over -1.
Expr divide_integers(Expr a, Expr b) {
  const Expr negates = is_signed(a.type()) ? b == -1 : false;
  const Expr quotient = a / select((b == 0) | negates, 1, b);
  return select(b == 0, 0, select(negates, -a, quotient));
}

Expr shift(ScalarOp op, Expr x, Expr count, DType dtype) {
  const auto width = static_cast<int>(8 * size_of(dtype));
  const Expr is_inside = bitcast(count, is_64_bit(x.type()) ? Type::kU64 : Type::kU32) < width;
  const Expr clamped = select(is_inside, count, width - 1);
  if (op == ScalarOp::kShiftRight && is_signed(x.type())) return x >> clamped;
  return select(is_inside, op == ScalarOp::kShiftLeft ? x << clamped : x >> clamped, 0);
}

Expr float_function(ScalarOp op, std::span<const Expr> x) {
  require<UnsupportedError>(x[0].type() == Type::kF32, "GPUs have no {} in f64", op);
  switch (op) {
    case ScalarOp::kExp:
      return exp(x[0]);
    case ScalarOp::kLog:
      return log(x[0]);
    case ScalarOp::kSin:
      return sin(x[0]);
    case ScalarOp::kCos:
      return cos(x[0]);
    case ScalarOp::kTanh:
      return tanh(x[0]);
    case ScalarOp::kErf:
      return erf(x[0]);
    case ScalarOp::kRem:
      return remainder(x[0], x[1]);
    case ScalarOp::kPow:
      return pow(x[0], x[1]);
    case ScalarOp::kAtan2:
      return atan2(x[0], x[1]);
    default:
      internal_error("a scalar operation has no GPU form");
  }
}

// The result is not yet wrapped to a narrow type.
Expr compute(ScalarOp op, std::span<const Expr> x, DType dtype) {
  const bool is_real = pumice::is_float(dtype);
  switch (op) {
    case ScalarOp::kNeg:
      return -x[0];
    case ScalarOp::kAbs:
      return is_unsigned_integer(dtype) ? x[0] : abs(x[0]);
    case ScalarOp::kNot:
      return ~x[0];
    case ScalarOp::kFloor:
      return floor(x[0]);
    case ScalarOp::kCeil:
      return Kernel::apply(Op::kCeil, {x[0]});
    case ScalarOp::kRound:
      return round(x[0]);
    case ScalarOp::kSqrt:
      return select(x[0] < 0, NAN, Kernel::apply(Op::kSqrt, {x[0]}));
    case ScalarOp::kAdd:
      return x[0] + x[1];
    case ScalarOp::kSub:
      return x[0] - x[1];
    case ScalarOp::kMul:
      return x[0] * x[1];
    case ScalarOp::kDiv:
      if (!is_real) return divide_integers(x[0], x[1]);
      // The reciprocal in a sigmoid is worth keeping cheap. It is exact only for powers of two, which devices get
      // right.
      return dtype == DType::kF16 && x[0].is_constant(1) ? x[0] / x[1] : divide(x[0], x[1]);
    case ScalarOp::kRem:
      return is_real ? float_function(op, x) : select(x[1] == 0, 0, x[0] - divide_integers(x[0], x[1]) * x[1]);
    case ScalarOp::kMin:
      return is_real ? select((x[0] < x[1]) | is_nan(x[0]), x[0], x[1]) : min(x[0], x[1]);
    case ScalarOp::kMax:
      return is_real ? select((x[0] > x[1]) | is_nan(x[0]), x[0], x[1]) : max(x[0], x[1]);
    case ScalarOp::kAnd:
      return x[0] & x[1];
    case ScalarOp::kOr:
      return x[0] | x[1];
    case ScalarOp::kXor:
      return x[0] ^ x[1];
    case ScalarOp::kShiftLeft:
    case ScalarOp::kShiftRight:
      return shift(op, x[0], x[1], dtype);
    case ScalarOp::kEqual:
      return x[0] == x[1];
    case ScalarOp::kLess:
      return x[0] < x[1];
    case ScalarOp::kLessEqual:
      return x[0] <= x[1];
    case ScalarOp::kSelect:
      return select(x[0], x[1], x[2]);
    default:
      return float_function(op, x);
  }
}

}  // namespace

Expr apply(ScalarOp op, std::span<const Expr> operands, DType from, DType to) {
  if (op == ScalarOp::kCast) return cast(operands[0], from, to);
  if (op == ScalarOp::kBitcast) return decode(to, encode(from, operands, Target{}), 1)[0];
  const Expr result = compute(op, operands, from);
  return is_integer(to) ? narrow(result, to) : result;
}

}  // namespace pumice::gpu
