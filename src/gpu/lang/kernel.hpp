// The kernel language: C++ that reads like the shader it builds.
#pragma once

#include <concepts>
#include <functional>
#include <initializer_list>
#include <optional>
#include <span>
#include <utility>

#include "gpu/lang/ir.hpp"

namespace pumice::gpu {

class Kernel;

/// A value in a kernel, or a C++ number that takes the type of the value beside it. Indices are u32, and arithmetic
/// on those that are known folds at once, so a generator needs no special case for a size of 1 or a stride of 0.
class Expr {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  template <std::integral T>
  Expr(T number) : type_(std::is_same_v<T, bool> ? Type::kBool : Type::kU32), number_(static_cast<double>(number)) {}
  Expr(double number) : type_(Type::kF32), number_(number) {}
  // NOLINTEND(google-explicit-constructor)
  Expr(Kernel& kernel, ValueId id, Type type) : kernel_(&kernel), id_(id), type_(type) {}

  Type type() const { return type_; }
  /// The number, if this is an integer or bool that is known now.
  std::optional<uint32_t> known() const;
  /// Whether this is an f32 constant of a kernel, with that value.
  bool is_constant(float number) const;

 private:
  friend class Kernel;

  Kernel* kernel_ = nullptr;
  ValueId id_ = 0;
  Type type_;
  double number_ = 0;
};

/// A mutable local. Assigning stores to it, and a copy is another name for the same one.
class Var {
 public:
  Var(const Var&) = default;
  operator Expr() const;             // NOLINT(google-explicit-constructor)
  void operator=(Expr value) const;  // NOLINT(misc-unconventional-assign-operator)
  void operator=(const Var&) = delete;
  void operator+=(Expr value) const;

 private:
  friend class Kernel;
  Var(Kernel& kernel, Expr variable) : kernel_(&kernel), variable_(variable) {}

  Kernel* kernel_;
  Expr variable_;
};

/// An array in a buffer or in shared memory.
class Memory {
 public:
  Memory(Kernel& kernel, uint32_t id) : kernel_(&kernel), id_(id) {}

  Expr operator[](Expr index) const;
  void store(Expr index, Expr value) const { update(Op::kStore, index, value); }
  /// By kStore, kAtomicAnd or kAtomicOr.
  void update(Op op, Expr index, Expr value) const;

  /// A fragment's rows, or its columns if `column_major`, start `pitch` elements of this array apart.
  Expr load_fragment(Type fragment, Expr index, int pitch, bool column_major) const;
  void store_fragment(Expr index, int pitch, Expr fragment) const;

 private:
  Kernel* kernel_;
  uint32_t id_;
};

class Kernel {
 public:
  explicit Kernel(int threads, std::vector<ArrayDeclaration> arrays = {}) : ir_{threads, std::move(arrays), {}} {}
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;

  int threads() const { return ir_.threads; }
  Expr thread() { return add(Op::kThread, Type::kU32, {}); }
  Expr workgroup(int axis) { return add(Op::kWorkgroup, Type::kU32, {}, axis); }

  Expr constant(Type type, uint64_t bits) { return add(Op::kConstant, type, {}, bits); }
  /// `value` as a value of this kernel, which a plain number becomes in `type`.
  Expr value(Expr value, Type type);
  Var var(Type type) { return {*this, add(Op::kVariable, type, {})}; }
  Var var(Expr initial);

  Memory buffer(int binding, Type element);
  Memory shared(Type element, int length);

  void when(Expr condition, const std::function<void()>& body);
  /// Calls `body` once, to build `for (i = first; i < end; i += step)`.
  void loop(Expr first, Expr end, Expr step, const std::function<void(Expr)>& body,
            Unrolling unrolling = Unrolling::kAny);
  /// Leaves the loop in whose body it directly stands. The loop's bounds must allow several iterations.
  void break_if(Expr condition) {
    if (condition.known() != 0) add(Op::kBreakIf, Type::kVoid, {condition});
  }
  void barrier() { add(Op::kBarrier, Type::kVoid, {}); }

  /// Operands that are plain numbers keep their own type.
  Expr add(Op op, Type type, std::span<const Expr> operands, uint64_t immediate = 0);
  Expr add(Op op, Type type, std::initializer_list<Expr> operands, uint64_t immediate = 0) {
    return add(op, type, std::span(operands), immediate);
  }
  /// An operation on operands of one type, in the kernel that they belong to. The result has that type by default.
  static Expr apply(Op op, std::initializer_list<Expr> operands, std::optional<Type> result = {},
                    uint64_t immediate = 0);
  static Kernel& of(std::initializer_list<Expr> values);
  static Type common_type(std::initializer_list<Expr> values);

  const KernelIr& ir() const { return ir_; }

 private:
  friend class Memory;
  KernelIr ir_;
};

Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator*(Expr a, Expr b);
Expr operator/(Expr a, Expr b);
Expr operator%(Expr a, Expr b);
Expr operator&(Expr a, Expr b);
Expr operator|(Expr a, Expr b);
Expr operator^(Expr a, Expr b);
Expr operator<<(Expr a, Expr b);
Expr operator>>(Expr a, Expr b);
Expr operator==(Expr a, Expr b);
Expr operator<(Expr a, Expr b);
Expr operator<=(Expr a, Expr b);
Expr operator~(Expr x);
Expr min(Expr a, Expr b);
Expr select(Expr condition, Expr if_true, Expr if_false);

// For the terms and factors of a sum whose order is the kernel's to choose, and in which nothing has to cancel exactly.
Expr relaxed_add(Expr a, Expr b);
Expr relaxed_mul(Expr a, Expr b);

inline Expr operator!=(Expr a, Expr b) { return ~(a == b); }
inline Expr operator>(Expr a, Expr b) { return b < a; }
inline Expr operator>=(Expr a, Expr b) { return b <= a; }
inline Expr operator-(Expr x) { return Kernel::apply(Op::kNeg, {x}); }
inline Expr max(Expr a, Expr b) { return Kernel::apply(Op::kMax, {a, b}); }
inline Expr abs(Expr x) { return Kernel::apply(Op::kAbs, {x}); }
inline Expr floor(Expr x) { return Kernel::apply(Op::kFloor, {x}); }
inline Expr round(Expr x) { return Kernel::apply(Op::kRound, {x}); }
inline Expr exp(Expr x) { return Kernel::apply(Op::kExp, {x}); }
inline Expr exp2(Expr x) { return Kernel::apply(Op::kExp2, {x}); }
inline Expr fma(Expr a, Expr b, Expr c) { return Kernel::apply(Op::kFma, {a, b, c}); }
inline Expr is_nan(Expr x) { return x != x; }  // NOLINT(misc-redundant-expression)

inline Expr convert(Expr x, Type type) { return x.type() == type ? x : Kernel::apply(Op::kConvert, {x}, type); }
inline Expr bitcast(Expr x, Type type) { return x.type() == type ? x : Kernel::apply(Op::kBitcast, {x}, type); }
inline Expr extract(Expr vector, int component) { return Kernel::apply(Op::kExtract, {vector}, Type::kU32, component); }
inline Expr unpack_half(Expr word, int half) { return Kernel::apply(Op::kUnpackHalf, {word}, Type::kF32, half); }
inline Expr dot(Dot kind, Expr a, Expr b, Expr sum) {
  return Kernel::of({sum}).add(Op::kDot, sum.type(), {a, b, sum}, static_cast<uint64_t>(kind));
}
inline Expr shuffle_xor(Expr x, int mask) { return Kernel::of({x}).add(Op::kShuffleXor, x.type(), {x, mask}); }

}  // namespace pumice::gpu
