// Arithmetic on the sizes of tensors: taking them, dividing them, and asserting what they are.
#include "formats/stablehlo/operators/sizes.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "formats/stablehlo/operators/elementwise.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::stablehlo {
namespace {

using enum ScalarOp;

// Conjunctions may share their operands, so a walk through them can take time that is exponential in their depth.
constexpr int kMaxAssertionDepth = 8;

// The value of a scalar that the builder has folded.
std::optional<Size> folded_size(Value x) {
  if (x.rank() != 0 || !is_signed_integer(x.dtype()) || !is_folded(x)) return std::nullopt;
  return x.builder().require_sizes(x)[0];
}

// Division rounds towards zero in StableHLO. These two are how JAX builds Python's // and % from it.

Value spell_floor_division(Value a, Value b) {
  const Value quotient = divide(kDiv, a, b);
  return select(~equal(sign(a), sign(b)) & ~equal(divide(kRem, a, b), 0), quotient - 1, quotient);
}

Value spell_floor_remainder(Value a, Value b) {
  const Value divisor = select(equal(b, 0), 1, b);
  const Value remainder = divide(kRem, a, divisor);
  const auto is_negative = [](Value x) { return cast(x < 0, DType::kI32); };
  return select(~equal(is_negative(remainder), is_negative(divisor)) & ~equal(remainder, 0), remainder + divisor,
                remainder);
}

bool is_same_expression(Value a, Value b) {
  const size_t count = a.node().operands.size();
  if (a.node().primitive != b.node().primitive || count != b.node().operands.size()) return false;
  for (size_t i = 0; i < count; ++i) {
    if (!is_same_expression(a.operand(i), b.operand(i))) return false;
  }
  return true;
}

// Notes that `a == b`, by solving it for a symbol that stands alone in `a`. JAX puts the size of an input there.
void note_equality(Progress& progress, const Size& a, const Size& b) {
  for (const Size::Term& term : a.terms()) {
    const std::optional<int> symbol = bare_symbol(term);
    if (!symbol) continue;
    progress.symbol_offsets.try_emplace(*symbol, a - b);
    return;
  }
}

// Whether the condition can hold. A comparison of symbolic sizes is assumed to, under a guard.
bool assume(Progress& progress, Value condition, int depth = 0) {
  Builder& builder = condition.builder();
  if (condition.is(kAnd) && depth < kMaxAssertionDepth)
    return assume(progress, condition.operand(0), depth + 1) && assume(progress, condition.operand(1), depth + 1);
  if (condition.is(kEqual) || condition.is(kLess) || condition.is(kLessEqual)) {
    const std::optional<Size> a = folded_size(condition.operand(0));
    const std::optional<Size> b = folded_size(condition.operand(1));
    if (a && b && !condition.is(kEqual)) return builder.assume_at_most(*a + (condition.is(kLess) ? 1 : 0), *b);
    if (a && b) {
      if (!builder.is_region()) note_equality(progress, *a, *b);
      return builder.assume_equal(*a, *b);
    }
  }
  return builder.require_constant(condition)[0].bits() != 0;
}

// In the message, "{0}" stands for the first operand after the condition, and so on.
Results assert_sizes(const OperationCall& call) {
  if (assume(call.scope().progress(), sole_scalar({call[0]}, DType::kBool))) return Values();
  std::string message(call.word("error_message", "the sizes do not fit"));
  for (size_t index = 1; index < call.operand_count(); ++index) {
    const std::string mark = fmt::format("{{{}}}", index - 1);
    const std::string sizes = fmt::format("{}", fmt::join(call.known_sizes(index), ", "));
    for (size_t at = 0; (at = message.find(mark, at)) != std::string::npos; at += sizes.size())
      message.replace(at, mark.size(), sizes);
  }
  fail<ModelError>("{}", message);
}

Results dimension_size(const OperationCall& call) {
  const Value x = call.on_part(0)[0];
  return index_scalar(call.builder(), x.size(call.axis("dimension", x.rank())));
}

constexpr auto kOperators = std::to_array<Operator>({
    {"get_dimension_size", dimension_size},
    {"@shape_assertion", assert_sizes},
});

}  // namespace

// The builder cannot fold these operation by operation, since they test signs and remainders that only a call knows.
// The name says which function the callee may be. Lowering it for unknown arguments proves that it is.
std::optional<Value> fold_size_division(const OperationCall& call, const FunctionDef& callee) {
  const bool wants_quotient = callee.name.starts_with("floor_divide");
  const Values arguments = call.parts();
  if ((!wants_quotient && !callee.name.starts_with("remainder")) || arguments.size() < 2) return std::nullopt;
  const Values pair(arguments.end() - 2,
                    arguments.end());  // JAX passes its dimension variables before them
  const std::optional<Size> a = folded_size(pair[0]);
  const std::optional<Size> b = folded_size(pair[1]);
  if (!a || !b || (a->is_constant() && b->is_constant()) || pair[0].type() != pair[1].type()) return std::nullopt;

  const Enclosure inside(call.scope(), {}, arguments);
  const Value dividend = inside.own()[arguments.size() - 2];
  const Value divisor = inside.own().back();
  const Values results = Scope::call(call.scope().progress(), dividend.builder(), callee, inside.own());
  const Value expected = (wants_quotient ? spell_floor_division : spell_floor_remainder)(dividend, divisor);
  if (results.size() != 1 || !is_same_expression(results[0], expected)) return std::nullopt;
  if (!is_at_most(*b, -1) && !call.builder().assume_at_most(1, *b)) return std::nullopt;
  const Size quotient = floor_div(*a, *b);
  return call.builder().size_scalar(pair[0].dtype(), wants_quotient ? quotient : *a - quotient * *b);
}

std::span<const Operator> size_operators() { return kOperators; }

}  // namespace pumice::stablehlo
