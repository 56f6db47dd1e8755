// Elementwise operators: arithmetic, logic, casts and activations.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/check.hpp"
#include "formats/onnx/definitions.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/composites/small_types.hpp"
#include "graph/composites/special.hpp"

namespace pumice::onnx {
namespace {

// Before opset 7, the second operand could be lined up with any axis of the first.
Value second(const Call& call) {
  if (call.opset() >= 7 || !call.attribute("axis")) return call[1];
  return along_axis(call[1], call.axis(call[0], {}), call[0].rank());
}

template <ScalarOp kOp>
Value unary(const Call& call) {
  return elementwise(kOp, {call[0]});
}

template <ScalarOp kOp>
Value binary(const Call& call) {
  return elementwise(kOp, {call[0], second(call)});
}

template <Value (*kFunction)(Value)>
Value of_float(const Call& call) {
  require_float(call[0]);
  return kFunction(call[0]);
}

template <ScalarOp kOp>
Value fold(const Call& call) {
  Value result = call[0];
  for (size_t i = 1; i < call.items().size(); ++i) result = elementwise(kOp, {result, call[i]});
  return result;
}

// For an operator whose float attributes must not be rounded to the input's type.
template <Value (*kFunction)(const Call&, Value)>
Value with_attributes(const Call& call) {
  const Value x = call[0];
  return cast(kFunction(call, x.dtype() == DType::kF64 ? x : cast(x, DType::kF32)), x.dtype());
}

Value celu(const Call& call, Value x) { return elu(x / call.real("alpha", 1), 1) * call.real("alpha", 1); }
Value selu(const Call& call, Value x) {
  if (call.opset() < 6) return elu(x, call.real("alpha", 1.6732F)) * call.real("gamma", 1.0507F);
  return elu(x, call.real("alpha", 1.67326319217681884765625)) * call.real("gamma", 1.05070102214813232421875);
}
Value thresholded_relu(const Call& call, Value x) { return select(x > call.real("alpha", 1), x, 0); }

Value shrink(const Call& call, Value x) {
  const double limit = call.real("lambd", 0.5);
  const double bias = call.real("bias", 0);
  return select(x < -limit, x + bias, select(x > limit, x - bias, 0));
}

Value prelu(const Call& call) {
  const Value x = call[0];
  const Value slope = call[1];
  const bool is_per_channel = call.opset() < 7 && slope.rank() == 1 && x.rank() > 1;
  return leaky_relu(x, broadcast_to(is_per_channel ? along_axis(slope, 1, x.rank()) : slope, x.shape()));
}

Value clip(const Call& call) {
  Value x = call[0];
  if (call.opset() < 11) {
    const double largest = std::numeric_limits<float>::max();
    return clamp(x, call.real("min", -largest), call.real("max", largest));
  }
  require<ModelError>(!call.attribute("min") && !call.attribute("max"),
                      "from opset 11 on, the limits are inputs, not attributes");
  if (call.has(1)) x = maximum(x, call.scalar(1));
  return call.has(2) ? minimum(x, call.scalar(2)) : x;
}

Value pow(const Call& call) {
  const Value base = call[0];
  const Value exponent = second(call);
  if (is_integer(base.dtype()) && is_integer(exponent.dtype())) return integer_power(base, exponent);
  // A known exponent stays in sight of `power`, which makes multiplications of the small ones.
  const std::optional<Scalar> known = uniform_value(exponent);
  DType common = is_integer(base.dtype()) ? DType::kF64 : base.dtype();
  if (common != exponent.dtype() && !(known && Scalar::of_real(common, known->real()).real() == known->real()))
    common = arithmetic_type(common);
  if (is_integer(base.dtype()) && known && known->real() == 2) common = base.dtype();
  const Value y =
      known ? broadcast_to(call.builder().scalar(common, known->real()), exponent.shape()) : cast(exponent, common);
  return cast(power(cast(base, common), y), base.dtype());
}

// The builder folds arithmetic on sizes only where it can prove their signs, which it cannot once a model has padded
// a size to a multiple. A guard can. `rule` gives nothing where it does not apply.
std::optional<Value> on_sizes(const Call& call, DType result,
                              std::optional<Size> (*rule)(Builder&, const Size&, const Size&)) {
  Builder& builder = call.builder();
  const auto is_known = [](Value x) { return x.as<op::Sizes>() || x.as<op::Constant>(); };
  if (!call[0].as<op::Sizes>() || !is_known(call[1]) || call[0].dtype() != call[1].dtype()) return std::nullopt;
  const Shape shape = broadcast_shapes(builder, call[0].shape(), second(call).shape());
  const Value left = broadcast_to(call[0], shape);
  const Value right = broadcast_to(second(call), shape);
  if (!is_known(left) || !is_known(right)) return std::nullopt;
  std::vector<Size> values = builder.require_sizes(left);
  const std::vector<Size> others = builder.require_sizes(right);
  for (size_t i = 0; i < values.size(); ++i) {
    const std::optional<Size> value = rule(builder, values[i], others[i]);
    if (!value) return std::nullopt;
    values[i] = *value;
  }
  return builder.sizes({result, shape}, values);
}

std::optional<Size> quotient(Builder& builder, const Size& a, const Size& b) {
  if (!builder.guess_at_most(1, b)) return std::nullopt;
  if (std::optional<Size> exact = exact_div(a, b)) return exact;
  return builder.guess_at_most(0, a) ? std::optional(floor_div(a, b)) : std::nullopt;
}

std::optional<Size> modulus(Builder& builder, const Size& a, const Size& b) {
  return builder.guess_at_most(1, b) ? std::optional(a - floor_div(a, b) * b) : std::nullopt;
}

// Exporters compare a shape with -1 before they expand to it.
std::optional<Size> equality(Builder& builder, const Size& a, const Size& b) {
  if (a == b) return 1;
  return b == -1 && builder.guess_at_most(0, a) ? std::optional<Size>(0) : std::nullopt;
}

Value divide(const Call& call) {
  if (const auto folded = on_sizes(call, call[0].dtype(), quotient)) return *folded;
  return call[0] / second(call);
}

Value mod(const Call& call) {
  if (call.flag("fmod")) return call[0] % call[1];
  if (const auto folded = on_sizes(call, call[0].dtype(), modulus)) return *folded;
  const Value remainder = floor_mod(call[0], call[1]);
  if (!is_float(remainder.dtype())) return remainder;
  return select(equal(remainder, 0), select(call[1] < 0, scalar_like(remainder, -0.0), 0), remainder);
}

Value equals(const Call& call) {
  if (const auto folded = on_sizes(call, DType::kBool, equality)) return *folded;
  return equal(call[0], second(call));
}

Value shift(const Call& call) {
  const std::string direction = call.text("direction");
  require<ModelError>(direction == "LEFT" || direction == "RIGHT", "the direction is {:?}, but must be LEFT or RIGHT",
                      direction);
  return elementwise(direction == "LEFT" ? ScalarOp::kShiftLeft : ScalarOp::kShiftRight, {call[0], call[1]});
}

Value is_inf(const Call& call) {
  const Value x = call[0];
  require_float(x);
  Value found = broadcast_to(call.builder().scalar(DType::kBool, 0), x.shape());
  if (call.flag("detect_negative", true)) found = found | equal(x, -INFINITY);
  return call.flag("detect_positive", true) ? found | equal(x, INFINITY) : found;
}

Value converted(const Call& call, DType dtype) {
  using enum Narrowing::Direction;
  const std::string_view mode = call.choice("round_mode", {"up", "down", "nearest"});
  return convert(call[0], dtype,
                 {call.flag("saturate", true), mode == "up" ? kUp : (mode == "down" ? kDown : kNearest)});
}

// Before opset 6, the type is given by its name.
Value cast_to(const Call& call) {
  if (call.opset() >= 6 || !call.attribute("to") || !std::holds_alternative<std::string>(call.attribute("to")->value))
    return converted(call, call.dtype("to"));
  constexpr int64_t kLastEarlyType = 13;
  for (int64_t code = 1; code <= kLastEarlyType; ++code) {
    const std::optional<DType> dtype = dtype_from_code(code);
    if (dtype && type_name_from_code(code) == call.text("to")) return converted(call, *dtype);
  }
  fail<UnsupportedError>("the element type {:?} is not supported", call.text("to"));
}

Value bit_cast(const Call& call) { return bitcast(call[0], call.dtype("to")); }

Value gelu(const Call& call) {
  return call.choice("approximate", {"none", "tanh"}) == "tanh" ? gelu_tanh(call[0]) : pumice::gelu(call[0]);
}

// A gate can be multiplied by any number, so its negative tail keeps its digits, which 1 + erf(x) would cancel.
Value gelu_gate(const Call& call, Value x) {
  if (call.choice("approximate", {"none", "tanh"}) == "none") return x * 0.5 * erfc(x * (-1 / std::numbers::sqrt2));
  return x * sigmoid(x * (1 + 0.044715 * x * x) * (2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi));
}

Value swish(const Call& call, Value x) { return x * sigmoid(x * call.real("alpha", 1)); }

template <Value (*kGate)(const Call&, Value)>
Value gated_linear_unit(const Call& call) {
  const auto is_equal = [&](const Size& a, const Size& b) { return call.builder().assume_equal(a, b); };
  require<ModelError>(std::ranges::equal(call[0].shape(), call[1].shape(), is_equal),
                      "the inputs {} and {} must have one shape", call[0].type(), call[1].type());
  return cast(kGate(call, widen(call[0])) * widen(call[1]), call[0].dtype());
}

Value biased(const Call& call) { return call.has(1) ? call[0] + call[1] : call[0]; }

constexpr Operator kOperators[] = {
    {"Abs", 1, unary<ScalarOp::kAbs>},
    {"Acos", 1, of_float<acos>},
    {"Acosh", 1, of_float<acosh>},
    {"Add", 2, binary<ScalarOp::kAdd>},
    {"And", 2, binary<ScalarOp::kAnd>},
    {"Asin", 1, of_float<asin>},
    {"Asinh", 1, of_float<asinh>},
    {"Atan", 1, [](const Call& call) { return atan2(call[0], 1); }},
    {"Atanh", 1, of_float<atanh>},
    {"BitCast", 1, bit_cast},
    {"BitShift", 2, shift},
    {"BitwiseAnd", 2, binary<ScalarOp::kAnd>},
    {"BitwiseNot", 1, unary<ScalarOp::kNot>},
    {"BitwiseOr", 2, binary<ScalarOp::kOr>},
    {"BitwiseXor", 2, binary<ScalarOp::kXor>},
    {"Cast", 1, cast_to},
    {"CastLike", 2, [](const Call& call) { return converted(call, call[1].dtype()); }},
    {"Ceil", 1, unary<ScalarOp::kCeil>},
    {"Celu", 1, with_attributes<celu>},
    {"Clip", 3, clip},
    {"Cos", 1, unary<ScalarOp::kCos>},
    {"Cosh", 1, of_float<cosh>},
    {"Div", 2, divide},
    {"Elu", 1, [](const Call& call) { return elu(call[0], call.real("alpha", 1)); }},
    {"Equal", 2, equals},
    {"Erf", 1,
     [](const Call& call) {
       return is_float(call[0].dtype()) ? erf(call[0]) : cast(erf(cast(call[0], DType::kF32)), call[0].dtype());
     }},
    {"Exp", 1, unary<ScalarOp::kExp>},
    {"Expm1", 1, of_float<expm1>},
    {"Floor", 1, unary<ScalarOp::kFloor>},
    {"GeGLU", 2, gated_linear_unit<gelu_gate>},
    {"Gelu", 1, gelu},
    {"Greater", 2, [](const Call& call) { return call[0] > second(call); }},
    {"GreaterOrEqual", 2, [](const Call& call) { return call[0] >= call[1]; }},
    {"HardSigmoid", 1,
     [](const Call& call) { return hard_sigmoid(call[0], call.real("alpha", 0.2), call.real("beta", 0.5)); }},
    {"HardSwish", 1, of_float<hard_swish>},
    {"IsInf", 1, is_inf},
    {"IsNaN", 1, of_float<is_nan>},
    {"LeakyRelu", 1, [](const Call& call) { return leaky_relu(call[0], call.real("alpha", 0.01)); }},
    {"Less", 2, binary<ScalarOp::kLess>},
    {"LessOrEqual", 2, binary<ScalarOp::kLessEqual>},
    {"Log", 1, unary<ScalarOp::kLog>},
    {"Log1p", 1, of_float<log1p>},
    {"Max", kAnyCount, fold<ScalarOp::kMax>},
    {"Mean", kAnyCount,
     [](const Call& call) { return fold<ScalarOp::kAdd>(call) / static_cast<double>(call.items().size()); }},
    {"Min", kAnyCount, fold<ScalarOp::kMin>},
    {"Mish", 1, of_float<mish>},
    {"Mod", 2, mod},
    {"Mul", 2, binary<ScalarOp::kMul>},
    {"Neg", 1, unary<ScalarOp::kNeg>},
    {"Not", 1, unary<ScalarOp::kNot>},
    {"Or", 2, binary<ScalarOp::kOr>},
    {"Pow", 2, pow},
    {"PRelu", 2, prelu},
    {"Reciprocal", 1, [](const Call& call) { return 1 / call[0]; }},
    {"Relu", 1, [](const Call& call) { return relu(call[0]); }},
    {"Round", 1, unary<ScalarOp::kRound>},
    {"Selu", 1, with_attributes<selu>},
    {"Shrink", 1, with_attributes<shrink>},
    {"Sigmoid", 1, of_float<sigmoid>},
    {"Sign", 1, [](const Call& call) { return sign(call[0]); }},
    {"Sin", 1, unary<ScalarOp::kSin>},
    {"Sinh", 1, of_float<sinh>},
    {"Softplus", 1, of_float<softplus>},
    {"Softsign", 1, [](const Call& call) { return call[0] / (1 + abs(call[0])); }},
    {"Sqrt", 1, unary<ScalarOp::kSqrt>},
    {"Sub", 2, binary<ScalarOp::kSub>},
    {"Sum", kAnyCount, fold<ScalarOp::kAdd>},
    {"SwiGLU", 2, gated_linear_unit<swish>},
    {"Swish", 1, [](const Call& call) { return swish(call, call[0]); }},
    {"Tan", 1, of_float<tan>},
    {"Tanh", 1, unary<ScalarOp::kTanh>},
    {"ThresholdedRelu", 1, with_attributes<thresholded_relu>},
    {"Where", 3, [](const Call& call) { return select(call[0], call[1], call[2]); }},
    {"Xor", 2, binary<ScalarOp::kXor>},
    {"com.microsoft.BiasGelu", 2, [](const Call& call) { return pumice::gelu(biased(call)); }},
    {"com.microsoft.FastGelu", 2, [](const Call& call) { return gelu_tanh(biased(call)); }},
    {"com.microsoft.Gelu", 1, gelu},
    {"com.microsoft.QuickGelu", 1,
     [](const Call& call) { return call[0] * sigmoid(call[0] * call.real("alpha", 1.702)); }},
};

}  // namespace

OperatorSection elementwise_operators() { return {"Elementwise", kOperators}; }

}  // namespace pumice::onnx
