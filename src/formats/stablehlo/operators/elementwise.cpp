// Operators on each element by itself.
#include "formats/stablehlo/operators/elementwise.hpp"

#include <cmath>

#include "base/check.hpp"
#include "base/small_types.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "graph/composites/bessel.hpp"
#include "graph/composites/bits.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/composites/small_types.hpp"
#include "graph/composites/special.hpp"

namespace pumice::stablehlo {
namespace {

using enum ScalarOp;

Value sole(const OperationCall& call) {
  require<ModelError>(call.operand_count() == 1, "there are {} operands, but must be 1", call.operand_count());
  return call[0];
}

template <ScalarOp kOp>
Results unary(const OperationCall& call) {
  return elementwise(kOp, {sole(call)});
}

template <ScalarOp kOp>
Results arithmetic(const OperationCall& call) {
  const auto [a, b] = pair_of(call);
  return combine(kOp, a, b);
}

// For functions of several steps, which must not round to 16 bits between them.
Value in_full_precision(Value (*function)(Value), Value x) {
  require_float(x);
  return cast(function(widen(x)), x.dtype());
}

template <Value (*kFunction)(Value)>
Results composite(const OperationCall& call) {
  return in_full_precision(kFunction, sole(call));
}

template <Value (*kFunction)(Value, Value)>
Results of_pair(const OperationCall& call) {
  const auto [a, b] = pair_of(call);
  return kFunction(a, b);
}

Value reciprocal_root(Value x) { return 1 / sqrt(x); }
Value arc_tangent(Value x) { return atan2(x, 1); }
Value scaled_bessel_i1(Value x) { return bessel_i(x, 1, true); }

Value cube_root(Value x) {
  const Value guess = power(abs(x), 1.0 / 3);
  const Value root = select((guess > 0) & (guess < INFINITY), guess + (abs(x) / (guess * guess) - guess) / 3, guess);
  return select(x < 0, -root, select(x > 0, root, x));
}

Value round_away_from_zero(Value x) {
  const Value whole = select(x < 0, ceil(x), floor(x));
  return select(abs(x - whole) >= 0.5, whole + sign(x), whole);
}

template <ScalarOp kOp>
Results division(const OperationCall& call) {
  const auto [a, b] = pair_of(call);
  return divide(kOp, a, b);
}

Results raise(const OperationCall& call) {
  const auto [base, exponent] = pair_of(call);
  require<ModelError>(base.dtype() == exponent.dtype(), "{} and {} must have one type", base.type(), exponent.type());
  return is_float(base.dtype()) ? power(base, exponent) : integer_power(base, exponent);
}

Results shift_right(const OperationCall& call, bool keeps_sign) {
  const auto [x, count] = pair_of(call);
  require<ModelError>(is_integer(x.dtype()), "{} has no bits to shift", x.type());
  const DType dtype = integer_of_width(x.dtype(), keeps_sign);
  return cast(binary(kShiftRight, cast(x, dtype), cast(count, dtype)), x.dtype());
}

// Maps `x` to numbers whose plain order is the one that the comparison asks for.
Value comparable(const OperationCall& comparison, Value x) {
  if (x.dtype() == DType::kBool) return cast(x, DType::kI32);
  return is_float(x.dtype()) && comparison.word("compare_type", "") == "TOTALORDER" ? in_total_order(x) : x;
}

Results compare(const OperationCall& call) {
  const auto [left, right] = pair_of(call);
  const Value a = comparable(call, left);
  const Value b = comparable(call, right);
  const std::string_view direction = call.word("comparison_direction");
  if (direction == "EQ") return equal(a, b);
  if (direction == "NE") return ~equal(a, b);
  if (direction == "LT") return a < b;
  if (direction == "LE") return a <= b;
  if (direction == "GT") return a > b;
  if (direction == "GE") return a >= b;
  fail<ModelError>("{:?} is no direction of comparison", direction);
}

// As in XLA, a float saturates to a small integer, and overflows to a small float.
Results convert_elements(const OperationCall& call) {
  Value x = held(sole(call));
  const DType to = call.result_type().dtype;
  if (is_small(to) && is_integer(held_type(to)) && is_float(x.dtype()))
    x = cast(clamp(x, small_type(to).lowest, small_type(to).largest), held_type(to));
  return convert(x, to, {.saturates = false, .direction = Narrowing::Direction::kNearest});
}

Results reduce_precision(const OperationCall& call) {
  const int64_t exponent = call.integer("exponent_bits");
  const int64_t fraction = call.integer("mantissa_bits");
  require<ModelError>(exponent >= 1 && fraction >= 0, "e{}m{} is no format", exponent, fraction);
  const Value x = sole(call);
  require_float(x);
  return cast(round_to_format(widen(x), exponent, fraction), x.dtype());
}

Results polygamma_of(const OperationCall& call) {
  const auto [order, x] = pair_of(call);
  return cast(polygamma(widen(order), widen(x)), x.dtype());
}

Results zeta_of(const OperationCall& call) {
  const auto [x, offset] = pair_of(call);
  return cast(hurwitz_zeta(widen(x), widen(offset)), x.dtype());
}

Results constant_like(const OperationCall& call) {
  const Attribute& value = call.attribute("value");
  const double number = value.kind == Attribute::Kind::kInteger && !is_float(call[0].dtype())
                            ? static_cast<double>(value.integer)
                            : call.real("value");
  return broadcast_to(scalar_like(call[0], number), call[0].shape());
}

constexpr int kPlain = Operator::kElementwise;
constexpr int kLinear = Operator::kElementwise | Operator::kEachPart;

constexpr auto kOperators = std::to_array<Operator>({
    {"add", arithmetic<kAdd>, kLinear},
    {"subtract", arithmetic<kSub>, kLinear},
    {"negate", unary<kNeg>, kLinear},
    {"multiply", arithmetic<kMul>, kPlain},
    {"divide", division<kDiv>, kPlain},
    {"remainder", division<kRem>, kPlain},
    {"maximum", arithmetic<kMax>, kPlain},
    {"minimum", arithmetic<kMin>, kPlain},
    {"compare", compare, kPlain},
    {"select", [](const OperationCall& call) -> Results { return select(call[0], call[1], call[2]); },
     kLinear | Operator::kAnyShapes},
    {"clamp",
     [](const OperationCall& call) -> Results { return combine(kMin, combine(kMax, call[1], call[0]), call[2]); },
     kPlain | Operator::kAnyShapes},
    {"convert", convert_elements, kPlain},
    {"bitcast_convert", [](const OperationCall& call) -> Results { return reinterpret(call, sole(call)); }, kPlain},
    {"reduce_precision", reduce_precision, kPlain},
    {"abs", unary<kAbs>, kPlain},
    {"sign", [](const OperationCall& call) -> Results { return sign(sole(call)); }, kPlain},
    {"floor", unary<kFloor>, kPlain},
    {"ceil", unary<kCeil>, kPlain},
    {"round_nearest_even", unary<kRound>, kPlain},
    {"round_nearest_afz", composite<round_away_from_zero>, kPlain},
    {"is_finite", [](const OperationCall& call) -> Results { return abs(sole(call)) < INFINITY; }, kPlain},

    {"and", arithmetic<kAnd>, kPlain},
    {"or", arithmetic<kOr>, kPlain},
    {"xor", arithmetic<kXor>, kPlain},
    {"not", unary<kNot>, kPlain},
    {"shift_left", arithmetic<kShiftLeft>, kPlain},
    {"shift_right_arithmetic", [](const OperationCall& call) { return shift_right(call, true); }, kPlain},
    {"shift_right_logical", [](const OperationCall& call) { return shift_right(call, false); }, kPlain},
    {"popcnt", [](const OperationCall& call) -> Results { return count_ones(sole(call)); }, kPlain},
    {"count_leading_zeros", [](const OperationCall& call) -> Results { return count_leading_zeros(sole(call)); },
     kPlain},

    {"power", raise, kPlain},
    {"sqrt", unary<kSqrt>, kPlain},
    {"rsqrt", composite<reciprocal_root>, kPlain},
    {"cbrt", composite<cube_root>, kPlain},
    {"exponential", unary<kExp>, kPlain},
    {"exponential_minus_one", composite<expm1>, kPlain},
    {"log", unary<kLog>, kPlain},
    {"log_plus_one", composite<log1p>, kPlain},
    {"logistic", composite<sigmoid>, kPlain},
    {"sine", unary<kSin>, kPlain},
    {"cosine", unary<kCos>, kPlain},
    {"tan", composite<tan>, kPlain},
    {"tanh", unary<kTanh>, kPlain},
    {"atan2", arithmetic<kAtan2>, kPlain},
    {"erf", unary<kErf>, kPlain},
    {"@mhlo.erf", unary<kErf>, kPlain},
    {"@mhlo.tan", composite<tan>, kPlain},

    {"chlo.acos", composite<acos>, kPlain},
    {"chlo.acosh", composite<acosh>, kPlain},
    {"chlo.asin", composite<asin>, kPlain},
    {"chlo.asinh", composite<asinh>, kPlain},
    {"chlo.atan", composite<arc_tangent>, kPlain},
    {"chlo.atanh", composite<atanh>, kPlain},
    {"chlo.bessel_i1e", composite<scaled_bessel_i1>, kPlain},
    {"chlo.constant_like", constant_like, kPlain},
    {"chlo.cosh", composite<cosh>, kPlain},
    {"chlo.digamma", composite<digamma>, kPlain},
    {"chlo.erf", unary<kErf>, kPlain},
    {"chlo.erf_inv", composite<inverse_erf>, kPlain},
    {"chlo.erfc", composite<erfc>, kPlain},
    {"chlo.is_inf", [](const OperationCall& call) -> Results { return equal(abs(sole(call)), INFINITY); }, kPlain},
    {"chlo.is_neg_inf", [](const OperationCall& call) -> Results { return equal(sole(call), -INFINITY); }, kPlain},
    {"chlo.is_pos_inf", [](const OperationCall& call) -> Results { return equal(sole(call), INFINITY); }, kPlain},
    {"chlo.lgamma", composite<log_gamma>, kPlain},
    {"chlo.mulhi", of_pair<multiply_high>, kPlain},
    {"chlo.next_after", of_pair<next_after>, kPlain},
    {"chlo.polygamma", polygamma_of, kPlain},
    {"chlo.sinh", composite<sinh>, kPlain},
    {"chlo.square", [](const OperationCall& call) -> Results { return sole(call) * sole(call); }, kPlain},
    {"chlo.tan", composite<tan>, kPlain},
    {"chlo.zeta", zeta_of, kPlain},
});

}  // namespace

// CHLO's broadcasting forms may list the axes of the result that the operand of lower rank runs along.
std::pair<Value, Value> pair_of(const OperationCall& call) {
  require<ModelError>(call.operand_count() == 2, "there are {} operands, but must be 2", call.operand_count());
  const int rank = std::max(call[0].rank(), call[1].rank());
  const auto placed = [&](Value x) {
    const Axes axes = x.rank() < rank ? call.axes("broadcast_dimensions", rank) : Axes();
    return axes.empty() ? x : unsqueeze(x, other_axes(rank, axes));
  };
  return {placed(call[0]), placed(call[1])};
}

// A cast to a wider type consumes the last axis, and one to a narrower type adds an axis. The lowest bits come first.
Value reinterpret(const OperationCall& call, Value x) {
  const DType to = call.result_type().dtype;
  require<UnsupportedError>(x.dtype() != DType::kBool && to != DType::kBool, "booleans have no defined bits");
  if (size_of(to) == size_of(x.dtype())) return bitcast(x, to);
  require<UnsupportedError>(!call.scope().is_mapped(), "a region that combines elements may only do so elementwise");
  const auto [narrow, wide] = std::minmax({size_of(to), size_of(x.dtype())});
  const Value bits = bitcast(x, integer_of_width(x.dtype(), false));
  const DType word = integer_of_width(to, false);
  const Value shifts = call.builder().iota(static_cast<int64_t>(wide / narrow)) * static_cast<double>(8 * narrow);
  if (size_of(to) == narrow)
    return bitcast(cast(binary(kShiftRight, unsqueeze(bits, {x.rank()}), cast(shifts, bits.dtype())), word), to);
  require<ModelError>(call.builder().assume_equal(x.size(-1), shifts.size(0)),
                      "the last axis of {} does not make one {}", x.type(), to);
  Value joined = scalar_like(cast(shifts, word), 0);
  for (int64_t i = 0; i < shifts.size(0).constant(); ++i)
    joined = joined | binary(kShiftLeft, cast(take(bits, -1, i), word), static_cast<double>(8 * narrow * i));
  return bitcast(joined, to);
}

Value combine(ScalarOp op, Value a, Value b) {
  if (a.dtype() == DType::kBool && (op == kAdd || op == kMax)) op = kOr;
  if (a.dtype() == DType::kBool && (op == kMul || op == kMin)) op = kAnd;
  // JAX's softmax takes its maximum beside minus infinity, which would hide attention from the pass that raises it.
  if ((op == kMin || op == kMax) && a.type() == b.type()) {
    if (uniform_value(a) == identity_of(op, a.dtype())) return b;
    if (uniform_value(b) == identity_of(op, a.dtype())) return a;
  }
  return binary(op, a, b);
}

Value divide(ScalarOp op, Value a, Value b) {
  const Value result = binary(op, a, b);
  const std::optional<Scalar> known = uniform_value(b);
  if (is_float(a.dtype()) || (known && known->bits() != 0)) return result;
  return select(equal(b, 0), op == kDiv ? ~scalar_like(a, 0) : a, result);
}

std::span<const Operator> elementwise_operators() { return kOperators; }

}  // namespace pumice::stablehlo
