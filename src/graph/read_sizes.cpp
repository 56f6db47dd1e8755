// Sizes that data decides: which values the host has to read, so that the rest of a shape stays an expression.
//
// In `concat([1], 256 * frames, [-1])` only `frames` is data. Reading just that keeps the 1 and the -1 constants, and
// lets every shape that is computed from `frames` share its symbol.
#include <algorithm>

#include "base/visit.hpp"
#include "graph/operators.hpp"
#include "graph/source.hpp"

namespace pumice {
namespace {

constexpr int64_t kMaxReadElements = 4 * int64_t{kMaxRank};
constexpr int kMaxDepth = 64;  // which bounds the stack

bool is_short_list(const TensorType& type) {
  return (type.dtype == DType::kI64 || type.dtype == DType::kI32 || type.dtype == DType::kBool) &&
         is_static(type.shape) && element_count(type.shape).constant() <= kMaxReadElements;
}

// Whether it only puts its operands' elements together into a shape.
bool only_collects(const Primitive& primitive) {
  const auto* elementwise = std::get_if<op::Elementwise>(&primitive);
  if (elementwise) return elementwise->op == ScalarOp::kCast || elementwise->op == ScalarOp::kSelect;
  return std::holds_alternative<op::Concat>(primitive) || std::holds_alternative<op::Reshape>(primitive);
}

// What is read must not be negative. So we look through neither a maximum nor the like, whose operands may well be.
bool is_shape_arithmetic(const Primitive& primitive) {
  using enum ScalarOp;
  return match(
      primitive, [](const op::Concat&) { return true; }, [](const op::Gather&) { return true; },
      [](const op::Elementwise& elementwise) {
        return std::ranges::count(std::array{kCast, kAdd, kSub, kMul, kDiv, kEqual, kSelect}, elementwise.op) > 0;
      },
      [&](const auto&) { return is_view(primitive); });
}

bool is_folded(Value value) { return value.as<op::Sizes>() != nullptr || value.as<op::Constant>() != nullptr; }

}  // namespace

// Gives the value as sizes or as a constant, or nothing for a bool that the sizes do not decide.
std::optional<Value> Builder::fold_by_reading(Value value, bool may_be_negative, int depth) {
  if (is_folded(value)) return value;
  if (is_constant(value)) return constant(require_constant(value));
  if (const auto known = read_.find(value.ref()); known != read_.end()) return Value(*this, known->second);
  const auto remember = [&](Value folded) { return Value(*this, read_[value.ref()] = folded.ref()); };

  Node node = value.node();
  const auto fold_operand = [&](Ref& operand) {
    const std::optional<Value> folded = fold_by_reading({*this, operand}, may_be_negative, depth + 1);
    if (folded) operand = folded->ref();
    return folded.has_value();
  };
  // To look through the arithmetic behind a size is to guess that its operands are not negative either.
  const bool may_look = may_be_negative || guessing_ == Guessing::kAll ? is_shape_arithmetic(node.primitive)
                                                                       : only_collects(node.primitive);
  if (depth < kMaxDepth && may_look &&
      std::ranges::all_of(
          node.operands, [&](Ref operand) { return is_short_list(graph_.type(operand)); }) &&
      std::all_of(node.operands.begin(), node.operands.end(), fold_operand)) {
    if (const Value copy = adopt(std::move(node)); is_folded(copy)) return remember(copy);
  }
  if (value.dtype() == DType::kBool) return std::nullopt;

  return remember(sizes(value.type(), new_symbols_for(value, may_be_negative)));
}

std::vector<Size> Builder::new_symbols_for(Value value, bool may_be_negative) {
  if (may_be_negative && guessing_ == Guessing::kCallSizes) {  // as the difference of two sizes, of which one is 0
    const Value above = maximum(value, 0);
    std::vector<Size> values = new_symbols_for(above, false);
    const std::vector<Size> below = new_symbols_for(maximum(-value, 0), false);
    std::ranges::transform(values, below, values.begin(), std::minus());
    return values;
  }
  may_be_negative = may_be_negative && guessing_ == Guessing::kNone;
  add(op::ReadSizes{next_symbol_, may_be_negative}, {value});
  std::vector<Size> symbols(element_count(value.shape()).constant());
  for (Size& symbol : symbols)
    symbol =
        Size::symbol_in(next_symbol_++, may_be_negative ? Interval{INT64_MIN, INT64_MAX} : Interval{0, kMaxElements});
  return symbols;
}

std::vector<Size> Builder::read(Value value, bool may_be_negative) {
  const bool can_read = reading_ != Reading::kNone && is_short_list(value.type());
  const std::optional<Value> folded = can_read ? fold_by_reading(value, may_be_negative, 0) : std::nullopt;
  if (!folded) throw NeedsHost{};
  return require_sizes(*folded);
}

std::vector<Size> Builder::read_sizes(Value value) {
  return is_folded(value) || is_constant(value) ? require_sizes(value) : read(value, false);
}

}  // namespace pumice
