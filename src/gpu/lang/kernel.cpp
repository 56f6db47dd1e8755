// The kernel language: C++ that reads like the shader it builds.
#include "gpu/lang/kernel.hpp"

#include <algorithm>
#include <bit>

#include "base/check.hpp"

namespace pumice::gpu {
namespace {

bool is(Expr value, uint32_t number) { return value.known() == number; }

// Integer identities do not hold for floats: 0 * NaN is not 0.
bool are_exact(Expr a, Expr b) { return !is_float(a.type()) && !is_float(b.type()); }

template <typename Function>
Expr fold_or_apply(Op op, Expr a, Expr b, Function function) {
  const std::optional<uint32_t> x = a.known();
  const std::optional<uint32_t> y = b.known();
  if (x && y) return function(*x, *y);
  const bool compares = op == Op::kEqual || op == Op::kLess || op == Op::kLessEqual;
  return Kernel::apply(op, {a, b}, compares ? std::optional(Type::kBool) : std::nullopt);
}

Expr apply_relaxed(Op op, Expr a, Expr b) {
  return Kernel::apply(op, {a, b}, std::nullopt, static_cast<uint64_t>(Rounding::kRelaxed));
}

}  // namespace

bool KernelIr::uses(Op op) const { return std::ranges::find(instructions, op, &Instruction::op) != instructions.end(); }

std::optional<uint32_t> Expr::known() const {
  if (kernel_ || is_float(type_)) return std::nullopt;
  return static_cast<uint32_t>(static_cast<int64_t>(number_));
}

bool Expr::is_constant(float number) const {
  if (!kernel_ || type_ != Type::kF32) return false;
  const Instruction& maker = kernel_->ir().instructions[id_];
  return maker.op == Op::kConstant && maker.immediate == std::bit_cast<uint32_t>(number);
}

Var::operator Expr() const { return kernel_->add(Op::kRead, variable_.type(), {variable_}); }
void Var::operator+=(Expr value) const { *this = *this + value; }

// NOLINTNEXTLINE(misc-unconventional-assign-operator)
void Var::operator=(Expr value) const {
  kernel_->add(Op::kWrite, Type::kVoid, {variable_, kernel_->value(value, variable_.type())});
}

Expr Memory::operator[](Expr index) const {
  const Type element = kernel_->ir_.arrays[id_].element;
  return kernel_->add(Op::kLoad, element == Type::kU8 || element == Type::kU16 ? Type::kU32 : element, {index}, id_);
}

void Memory::update(Op op, Expr index, Expr value) const {
  kernel_->ir_.arrays[id_].is_written = true;
  kernel_->add(op, Type::kVoid, {index, value}, id_);
}

Expr Memory::load_fragment(Type fragment, Expr index, int pitch, bool column_major) const {
  return kernel_->add(Op::kLoadFragment, fragment, {index, pitch, column_major ? 1 : 0}, id_);
}

void Memory::store_fragment(Expr index, int pitch, Expr fragment) const {
  kernel_->add(Op::kStoreFragment, Type::kVoid, {index, pitch, fragment}, id_);
}

Expr Kernel::value(Expr value, Type type) {
  if (value.kernel_) {
    ensure(value.kernel_ == this && value.type_ == type, "a kernel mixes values of different types");
    return value;
  }
  if (type == Type::kF32) return constant(type, std::bit_cast<uint32_t>(static_cast<float>(value.number_)));
  if (type == Type::kF64) return constant(type, std::bit_cast<uint64_t>(value.number_));
  const auto bits = static_cast<uint64_t>(static_cast<int64_t>(value.number_));
  return constant(type, is_64_bit(type) ? bits : static_cast<uint32_t>(bits));
}

Var Kernel::var(Expr initial) {
  const Var variable = var(initial.type());
  variable = initial;
  return variable;
}

Memory Kernel::buffer(int binding, Type element) {
  const auto same = [&](const ArrayDeclaration& array) { return array.binding == binding && array.element == element; };
  const auto id = static_cast<uint32_t>(std::ranges::find_if(ir_.arrays, same) - ir_.arrays.begin());
  if (id == ir_.arrays.size()) ir_.arrays.push_back({element, binding, 0, false});
  return {*this, id};
}

Memory Kernel::shared(Type element, int length) {
  ir_.arrays.push_back({element, std::nullopt, length, true});
  return {*this, static_cast<uint32_t>(ir_.arrays.size() - 1)};
}

void Kernel::when(Expr condition, const std::function<void()>& body) {
  if (is(condition, 0)) return;
  if (!condition.known()) add(Op::kIf, Type::kVoid, {condition});
  body();
  if (!condition.known()) add(Op::kEndIf, Type::kVoid, {});
}

void Kernel::loop(Expr first, Expr end, Expr step, const std::function<void(Expr)>& body, Unrolling unrolling) {
  if (first.known() && end.known() && step.known() && is(end <= first + step, 1)) {  // the loop runs at most once
    when(first < end, [&] { body(first); });
    return;
  }
  body(add(Op::kLoop, Type::kU32, {first, end, step}, static_cast<uint64_t>(unrolling)));
  add(Op::kEndLoop, Type::kVoid, {});
}

Expr Kernel::add(Op op, Type type, std::span<const Expr> operands, uint64_t immediate) {
  Instruction instruction{op, type, {}, immediate};
  for (const Expr operand : operands) instruction.operands.push_back(value(operand, operand.type()).id_);
  ir_.instructions.push_back(std::move(instruction));
  return {*this, static_cast<ValueId>(ir_.instructions.size() - 1), type};
}

Kernel& Kernel::of(std::initializer_list<Expr> values) {
  const auto* bound = std::ranges::find_if(values, &Expr::kernel_);
  ensure(bound != values.end(), "an operation on plain numbers has no kernel to join");
  return *bound->kernel_;
}

Type Kernel::common_type(std::initializer_list<Expr> values) {
  const auto* bound = std::ranges::find_if(values, &Expr::kernel_);
  return (bound == values.end() ? values.begin() : bound)->type();
}

Expr Kernel::apply(Op op, std::initializer_list<Expr> operands, std::optional<Type> result, uint64_t immediate) {
  Kernel& kernel = of(operands);
  const Type type = common_type(operands);
  std::vector<Expr> typed;
  for (const Expr operand : operands) typed.push_back(kernel.value(operand, type));
  return kernel.add(op, result.value_or(type), typed, immediate);
}

Expr operator+(Expr a, Expr b) {
  if (are_exact(a, b) && (is(a, 0) || is(b, 0))) return is(a, 0) ? b : a;
  return fold_or_apply(Op::kAdd, a, b, std::plus());
}

Expr operator-(Expr a, Expr b) { return is(b, 0) ? a : fold_or_apply(Op::kSub, a, b, std::minus()); }

Expr operator*(Expr a, Expr b) {
  if (are_exact(a, b) && (is(a, 0) || is(b, 0))) return 0;
  if (is(a, 1) || is(b, 1)) return is(a, 1) ? b : a;
  return fold_or_apply(Op::kMul, a, b, std::multiplies());
}

Expr operator/(Expr a, Expr b) {
  if (is(b, 1) || (are_exact(a, b) && is(a, 0))) return a;
  return fold_or_apply(Op::kDiv, a, b, [](uint32_t x, uint32_t y) { return y == 0 ? 0 : x / y; });
}

Expr operator%(Expr a, Expr b) {
  if (is(b, 1) || is(a, 0)) return 0;
  return fold_or_apply(Op::kRem, a, b, [](uint32_t x, uint32_t y) { return y == 0 ? 0 : x % y; });
}

Expr operator&(Expr a, Expr b) {
  if (a.type() == Type::kBool && (a.known() || b.known())) return is(a, 0) || is(b, 1) ? a : b;
  return fold_or_apply(Op::kAnd, a, b, std::bit_and());
}

Expr operator|(Expr a, Expr b) {
  if (is(a, 0) || is(b, 0)) return is(a, 0) ? b : a;
  return fold_or_apply(Op::kOr, a, b, std::bit_or());
}

Expr operator^(Expr a, Expr b) { return fold_or_apply(Op::kXor, a, b, std::bit_xor()); }

Expr operator<<(Expr a, Expr b) {
  return is(b, 0) ? a : fold_or_apply(Op::kShiftLeft, a, b, [](uint32_t x, uint32_t y) { return x << y; });
}

Expr operator>>(Expr a, Expr b) {
  return is(b, 0) ? a : fold_or_apply(Op::kShiftRight, a, b, [](uint32_t x, uint32_t y) { return x >> y; });
}

Expr operator==(Expr a, Expr b) { return fold_or_apply(Op::kEqual, a, b, std::equal_to()); }
Expr operator<(Expr a, Expr b) { return fold_or_apply(Op::kLess, a, b, std::less()); }
Expr operator<=(Expr a, Expr b) { return fold_or_apply(Op::kLessEqual, a, b, std::less_equal()); }
Expr operator~(Expr x) { return x.type() == Type::kBool && x.known() ? Expr(is(x, 0)) : Kernel::apply(Op::kNot, {x}); }

Expr min(Expr a, Expr b) {
  return fold_or_apply(Op::kMin, a, b, [](uint32_t x, uint32_t y) { return std::min(x, y); });
}

Expr relaxed_add(Expr a, Expr b) { return are_exact(a, b) ? a + b : apply_relaxed(Op::kAdd, a, b); }
Expr relaxed_mul(Expr a, Expr b) { return is(b, 1) || are_exact(a, b) ? a * b : apply_relaxed(Op::kMul, a, b); }

Expr select(Expr condition, Expr if_true, Expr if_false) {
  if (condition.known()) return is(condition, 0) ? if_false : if_true;
  Kernel& kernel = Kernel::of({condition});
  const Type type = Kernel::common_type({if_true, if_false});
  return kernel.add(Op::kSelect, type, {condition, kernel.value(if_true, type), kernel.value(if_false, type)});
}

}  // namespace pumice::gpu
