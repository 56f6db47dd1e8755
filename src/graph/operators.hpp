// The primitives as functions on values, with NumPy's conventions: broadcasting, and axes that count from the end.
// Each throws ModelError for arguments that do not fit, and leaves out a node that would change nothing.
#pragma once

#include <optional>
#include <vector>

#include "graph/builder.hpp"

namespace pumice {

// Views

Value reshape(Value x, Shape shape);
Value transpose(Value x, Axes permutation);
Value swap_axes(Value x, int first, int second);
/// Adds leading axes of size 1 up to `rank`.
Value with_rank(Value x, int rank);
Value broadcast_to(Value x, const Shape& shape);
/// The shape that `a` and `b` both broadcast to.
Shape broadcast_shapes(Builder& builder, const Shape& a, const Shape& b);
/// Every element that the ranges name must exist.
Value slice(Value x, std::vector<op::Slice::Range> ranges);
Value slice(Value x, int axis, const op::Slice::Range& range);

// Movement

Value pad(Value x, std::vector<Size> before, std::vector<Size> after, Value scalar);
Value concat(const std::vector<Value>& parts, int axis);
Value gather(Value data, Value indices, int axis, op::Gather::Bounds bounds = op::Gather::Bounds::kChecked);
/// See op::Scatter, but the indices may also be i64. Where they may repeat, use composites/scatter.hpp.
Value scatter(Value data, Value indices, Value updates, int axis);

// Elementwise

Value elementwise(ScalarOp op, std::vector<Value> operands);
Value cast(Value x, DType dtype);
Value bitcast(Value x, DType dtype);

/// A value, or a number that takes the element type of the value beside it.
class Operand {
 public:
  Operand(Value value) : value_(value) {}      // NOLINT(google-explicit-constructor)
  Operand(double number) : number_(number) {}  // NOLINT(google-explicit-constructor)
  Value beside(const Operand& other) const;

 private:
  std::optional<Value> value_;
  double number_ = 0;
};

inline Value binary(ScalarOp op, Operand a, Operand b) { return elementwise(op, {a.beside(b), b.beside(a)}); }

inline Value operator+(Operand a, Operand b) { return binary(ScalarOp::kAdd, a, b); }
inline Value operator-(Operand a, Operand b) { return binary(ScalarOp::kSub, a, b); }
inline Value operator*(Operand a, Operand b) { return binary(ScalarOp::kMul, a, b); }
inline Value operator/(Operand a, Operand b) { return binary(ScalarOp::kDiv, a, b); }
inline Value operator%(Operand a, Operand b) { return binary(ScalarOp::kRem, a, b); }
inline Value operator&(Operand a, Operand b) { return binary(ScalarOp::kAnd, a, b); }
inline Value operator|(Operand a, Operand b) { return binary(ScalarOp::kOr, a, b); }
inline Value operator^(Operand a, Operand b) { return binary(ScalarOp::kXor, a, b); }
inline Value operator<(Operand a, Operand b) { return binary(ScalarOp::kLess, a, b); }
inline Value operator<=(Operand a, Operand b) { return binary(ScalarOp::kLessEqual, a, b); }
inline Value operator>(Operand a, Operand b) { return b < a; }
inline Value operator>=(Operand a, Operand b) { return b <= a; }
inline Value equal(Operand a, Operand b) { return binary(ScalarOp::kEqual, a, b); }
inline Value minimum(Operand a, Operand b) { return binary(ScalarOp::kMin, a, b); }
inline Value maximum(Operand a, Operand b) { return binary(ScalarOp::kMax, a, b); }
inline Value atan2(Operand y, Operand x) { return binary(ScalarOp::kAtan2, y, x); }
/// Small constant exponents become multiplications or a square root.
Value power(Operand base, Operand exponent);
inline Value select(Value condition, Operand a, Operand b) {
  return elementwise(ScalarOp::kSelect, {condition, a.beside(b), b.beside(a)});
}

inline Value operator-(Value x) { return elementwise(ScalarOp::kNeg, {x}); }
inline Value operator~(Value x) { return elementwise(ScalarOp::kNot, {x}); }
inline Value abs(Value x) { return elementwise(ScalarOp::kAbs, {x}); }
inline Value floor(Value x) { return elementwise(ScalarOp::kFloor, {x}); }
inline Value ceil(Value x) { return elementwise(ScalarOp::kCeil, {x}); }
inline Value round(Value x) { return elementwise(ScalarOp::kRound, {x}); }
inline Value sqrt(Value x) { return elementwise(ScalarOp::kSqrt, {x}); }
inline Value exp(Value x) { return elementwise(ScalarOp::kExp, {x}); }
inline Value log(Value x) { return elementwise(ScalarOp::kLog, {x}); }
inline Value sin(Value x) { return elementwise(ScalarOp::kSin, {x}); }
inline Value cos(Value x) { return elementwise(ScalarOp::kCos, {x}); }
inline Value tanh(Value x) { return elementwise(ScalarOp::kTanh, {x}); }
inline Value erf(Value x) { return elementwise(ScalarOp::kErf, {x}); }

/// The number that every element of `x` is, where `x` is a constant of one element or a view of one.
std::optional<Scalar> uniform_value(Value x);

// Arithmetic across elements

/// The result keeps `axes`, with size 1.
Value reduce(ScalarOp op, Value x, Axes axes);
/// See op::Scan and op::Sort, and composites/ordering.hpp for other types.
Value scan(ScalarOp op, Value x, int axis, std::optional<Value> groups = {});
inline Value sort(Value keys) { return keys.builder().add(op::Sort{}, {keys}); }
/// As NumPy's, for every numeric type.
Value matmul(Value a, Value b);
/// Channels come last: see op::Convolution and op::Pool.
Value convolution(Value x, Value filter, Window window, int64_t groups);
Value pool(ScalarOp op, Value x, Window window);

}  // namespace pumice
