// 64-bit integers on a device that has none: each becomes a vector of two words, the low one first.
#include <algorithm>
#include <utility>

#include "base/check.hpp"
#include "gpu/lowering/lowering.hpp"
#include "gpu/lowering/rewrite.hpp"

namespace pumice::gpu {
namespace {

constexpr double kWordRange = 0x1p32;

bool is_wide(Type type) { return type == Type::kI64 || type == Type::kU64; }
Type lowered(Type type) { return is_wide(type) ? Type::kU32x2 : type; }

struct Wide {
  Expr low;
  Expr high;
};

Wide split(Expr vector) { return {extract(vector, 0), extract(vector, 1)}; }
Expr join(Wide x) { return Kernel::apply(Op::kCompose, {x.low, x.high}, Type::kU32x2); }

Expr as_signed(Expr word) { return bitcast(word, Type::kI32); }
Expr sign_of(Expr word) { return bitcast(as_signed(word) >> 31, Type::kU32); }
Expr is_negative(Wide x) { return as_signed(x.high) < 0; }

Wide choose(Expr condition, Wide a, Wide b) {
  return {select(condition, a.low, b.low), select(condition, a.high, b.high)};
}

Expr are_equal(Wide a, Wide b) { return (a.low == b.low) & (a.high == b.high); }

Expr is_less(Wide a, Wide b, bool has_sign) {
  return select(a.high == b.high, a.low < b.low, has_sign ? as_signed(a.high) < as_signed(b.high) : a.high < b.high);
}

Wide add(Wide a, Wide b) {
  const Expr low = a.low + b.low;
  return {low, a.high + b.high + select(low < a.low, 1, 0)};
}

Wide subtract(Wide a, Wide b) { return {a.low - b.low, a.high - b.high - select(a.low < b.low, 1, 0)}; }
Wide negate(Wide x) { return subtract({0, 0}, x); }
Wide negate_if(Expr condition, Wide x) { return choose(condition, negate(x), x); }
Wide magnitude(Wide x) { return negate_if(is_negative(x), x); }

// The low words are multiplied in halves, so that no partial sum overflows.
Wide multiply(Wide a, Wide b) {
  const Expr middle = (a.low >> 16) * (b.low & 0xFFFF) + (((a.low & 0xFFFF) * (b.low & 0xFFFF)) >> 16);
  const Expr other_middle = (a.low & 0xFFFF) * (b.low >> 16) + (middle & 0xFFFF);
  const Expr carried = (a.low >> 16) * (b.low >> 16) + (middle >> 16) + (other_middle >> 16);
  return {a.low * b.low, carried + a.low * b.high + a.high * b.low};
}

// What crosses from one word to the other is shifted in two goes, since a shift by 32 is undefined.
Wide shift_left(Wide x, Expr count) {
  const Expr within = count & 31;
  const Expr low = x.low << within;
  return choose(count < 32, {low, (x.high << within) | ((x.low >> 1) >> (31 - within))}, {0, low});
}

Wide shift_right(Wide x, Expr count, bool has_sign) {
  const Expr within = count & 31;
  const Expr high = has_sign ? bitcast(as_signed(x.high) >> as_signed(within), Type::kU32) : x.high >> within;
  return choose(count < 32, {(x.low >> within) | ((x.high << 1) << (31 - within)), high},
                {high, has_sign ? sign_of(x.high) : 0});
}

struct Division {
  Wide quotient;
  Wide remainder;
};

// Indices and sizes fit a word, and take the device's own division. The rest is long division, in which the dividend
// moves into the remainder bit by bit, and leaves its place to the quotient.
Division divide_unsigned(Wide a, Wide b) {
  Kernel& k = Kernel::of({a.low});
  const Expr divisor = max(b.low, 1);
  const Var quotient = k.var(join({a.low / divisor, 0}));
  const Var remainder = k.var(join({a.low % divisor, 0}));
  k.when((a.high | b.high) != 0, [&] {
    quotient = join(a);
    remainder = k.add(Op::kCompose, Type::kU32x2, {0, 0});
    k.loop(0, 64, 1, [&](Expr) {
      const Wide bits = split(quotient);
      const Wide doubled = add(split(remainder), split(remainder));  // it has fewer bits than have moved in
      const Wide rest{doubled.low | (bits.high >> 31), doubled.high};
      const Expr is_short = is_less(rest, b, false);
      remainder = join(choose(is_short, rest, subtract(rest, b)));
      quotient = join(add(add(bits, bits), {select(is_short, 0, 1), 0}));
    });
  });
  return {split(quotient), split(remainder)};
}

Wide divide_signed(Wide a, Wide b) {
  return negate_if(is_negative(a) != is_negative(b), divide_unsigned(magnitude(a), magnitude(b)).quotient);
}

// An f32 would be rounded more than once by the plain sum. So that only finds where the leading 28 or 29 bits are,
// which then round as the whole does, provided that the last of them tells whether any were dropped.
Expr unsigned_to_float(Wide x, Type type) {
  const Expr sum = convert(x.high, type) * kWordRange + convert(x.low, type);
  if (type == Type::kF64) return sum;
  constexpr int kBias = 127;
  const Expr dropped = max(bitcast(sum, Type::kU32) >> 23, kBias + 28) - (kBias + 28);
  const Wide kept = shift_right(x, dropped, false);
  const Expr sticky = select(are_equal(shift_left(kept, dropped), x), 0, 1);
  return convert(as_signed(kept.low | sticky), type) * bitcast((dropped + kBias) << 23, type);
}

Expr from_wide(Wide x, bool has_sign, Type to) {
  if (!is_float(to)) return bitcast(x.low, to);
  const Expr size = unsigned_to_float(has_sign ? magnitude(x) : x, to);
  return has_sign ? select(is_negative(x), -size, size) : size;
}

Wide to_wide(Expr x) {
  if (!is_float(x.type())) return {bitcast(x, Type::kU32), is_signed(x.type()) ? sign_of(x) : 0};
  const Expr high = floor(abs(x) * (1 / kWordRange));
  return negate_if(x < 0.0, {convert(floor(abs(x) - high * kWordRange), Type::kU32), convert(high, Type::kU32)});
}

// Of operands that are all wide.
Expr compute(Op op, Wide a, Wide b, bool has_sign) {
  switch (op) {
    case Op::kAdd:
      return join(add(a, b));
    case Op::kSub:
      return join(subtract(a, b));
    case Op::kMul:
      return join(multiply(a, b));
    case Op::kDiv:
      return join(has_sign ? divide_signed(a, b) : divide_unsigned(a, b).quotient);
    case Op::kRem:
      return join(divide_unsigned(a, b).remainder);
    case Op::kNeg:
      return join(negate(a));
    case Op::kAbs:
      return join(magnitude(a));
    case Op::kNot:
      return join({~a.low, ~a.high});
    case Op::kAnd:
    case Op::kOr:
    case Op::kXor:
      return join({Kernel::apply(op, {a.low, b.low}), Kernel::apply(op, {a.high, b.high})});
    case Op::kShiftLeft:
      return join(shift_left(a, b.low));
    case Op::kShiftRight:
      return join(shift_right(a, b.low, has_sign));
    case Op::kMin:
      return join(choose(is_less(a, b, has_sign), a, b));
    case Op::kMax:
      return join(choose(is_less(a, b, has_sign), b, a));
    case Op::kEqual:
      return are_equal(a, b);
    case Op::kLess:
      return is_less(a, b, has_sign);
    case Op::kLessEqual:
      return ~is_less(b, a, has_sign);
    default:
      fail<UnsupportedError>("the device has no 64-bit integers");
  }
}

// `from` is the type that the first operand had.
Expr lower_instruction(Kernel& k, const Instruction& instruction, std::span<const Expr> x, Type from) {
  const Type to = instruction.type;
  switch (instruction.op) {
    case Op::kConstant:
      return join({k.constant(Type::kU32, instruction.immediate & UINT32_MAX),
                   k.constant(Type::kU32, instruction.immediate >> 32)});
    case Op::kVariable:
    case Op::kRead:
    case Op::kWrite:
    case Op::kLoad:
      return k.add(instruction.op, lowered(to), x, instruction.immediate);
    case Op::kBitcast:
      return bitcast(x[0], lowered(to));
    case Op::kConvert:
      if (!is_wide(from)) return join(to_wide(x[0]));
      return is_wide(to) ? x[0] : from_wide(split(x[0]), is_signed(from), to);
    case Op::kSelect:
      return join(choose(x[0], split(x[1]), split(x[2])));
    default:
      return compute(instruction.op, split(x.front()), split(x.back()), is_signed(from));
  }
}

}  // namespace

KernelIr split_wide_integers(const KernelIr& kernel) {
  std::vector<ArrayDeclaration> arrays = kernel.arrays;
  for (ArrayDeclaration& array : arrays) array.element = lowered(array.element);
  Kernel k(kernel.threads, std::move(arrays));
  rewrite(kernel, k, [&](const Instruction& instruction, std::span<const Expr> operands) -> std::optional<Expr> {
    const Type from = operands.empty() ? Type::kVoid : kernel.instructions[instruction.operands[0]].type;
    if (!is_wide(from) && !is_wide(instruction.type)) return std::nullopt;
    return lower_instruction(k, instruction, operands, from);
  });
  return k.ir();
}

}  // namespace pumice::gpu
