// Keeps elementwise work from spreading along axes where nothing varies.
//
// Exporters build a mask for every query and key, even where the queries' part is all true. Once that is one number,
// the mask has a single row, and attention loads far less of it.
#include <algorithm>

#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

bool is_uniform(const Literal& literal) {
  const std::span<const std::byte> bytes = literal.bytes();
  const size_t each = size_of(literal.dtype());
  return literal.size() > 1 && std::ranges::equal(bytes.subspan(each), bytes.first(bytes.size() - each));
}

bool is_number(Value x, int64_t number) { return uniform_value(x) == Scalar::of_integer(x.dtype(), number); }

bool keeps_numbers(Value x) {
  return is_view(x.node().primitive) || (x.is(ScalarOp::kCast) && x.dtype() == DType::kI64) ||
         (x.is(ScalarOp::kAdd) && is_number(x.operand(1), 0)) || (x.is(ScalarOp::kMul) && is_number(x.operand(1), 1));
}

bool is_position(Value x) {
  while (is_signed_integer(x.dtype()) && keeps_numbers(x)) x = x.operand(0);
  return x.as<op::Iota>() != nullptr;
}

bool is_always_true(Value value) {
  return value.is(ScalarOp::kLessEqual) && is_position(value.operand(1)) && is_number(value.operand(0), 0);
}

// The number that all of a value's elements are, as a scalar, or else the value.
Value shrunk(Value x) {
  if (x.rank() == 0) return x;
  Value source = x;
  while (is_view(source.node().primitive)) source = source.operand(0);
  const auto* constant = source.as<op::Constant>();
  const bool is_one_number = constant && (constant->value.size() == 1 || is_uniform(constant->value));
  return is_one_number && element_count(x.shape()) != 1 ? x.builder().constant(Literal(constant->value[0])) : x;
}

Value shrink(Value value) {
  const auto* work = value.as<op::Elementwise>();
  if (!work) return value;
  Builder& builder = value.builder();
  if (is_always_true(value)) return broadcast_to(builder.scalar(DType::kBool, 1), value.shape());
  const op::Elementwise same = *work;
  std::vector<Value> operands;
  bool has_shrunk = false;
  for (size_t i = 0; i < value.node().operands.size(); ++i) {
    const Value operand = shrunk(value.operand(i));
    has_shrunk |= operands.emplace_back(operand.as<op::Broadcast>() ? operand.operand(0) : operand) != value.operand(i);
  }
  return has_shrunk ? broadcast_to(builder.add(same, operands), value.shape()) : value;
}

}  // namespace

Graph shrink_uniform_operands(Graph graph, const Context& context) {
  return Rewriter(std::move(graph), context, shrink_uniform_operands).run(shrink);
}

}  // namespace pumice::passes
