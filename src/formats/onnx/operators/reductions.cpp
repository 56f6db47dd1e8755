// Operators that combine elements along axes: reductions and matrix products.
#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/einsum.hpp"
#include "graph/composites/indexing.hpp"
#include "graph/composites/linalg/elimination.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/normalization.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

Value sum(Value x, const Axes& axes) { return reduce(ScalarOp::kAdd, x, axes); }
Value product(Value x, const Axes& axes) { return reduce(ScalarOp::kMul, x, axes); }
Value sum_of_magnitudes(Value x, const Axes& axes) { return sum(abs(x), axes); }
Value sum_of_squares(Value x, const Axes& axes) { return sum(widen(x) * widen(x), axes); }

Value as_real(Value x) { return is_float(x.dtype()) ? widen(x) : cast(x, DType::kF64); }
Value length(Value x, const Axes& axes) { return sqrt(sum_of_squares(as_real(x), axes)); }
Value log_sum(Value x, const Axes& axes) { return log(sum(as_real(x), axes)); }
Value log_sum_of_exp(Value x, const Axes& axes) { return log_sum_exp(as_real(x), axes); }

template <ScalarOp kOp>
Value extreme(Value x, const Axes& axes) {
  if (x.dtype() != DType::kBool) return reduce(kOp, x, axes);
  return reduce(kOp, cast(x, DType::kI32), axes) > 0;
}

template <Value (*kReduce)(Value, const Axes&), int kAxesAreInputSince = 18>
Value reduction(const Call& call) {
  const Value x = call[0];
  Axes axes = checked_axes(call.moved_list("axes", kAxesAreInputSince, 1).value_or(Shape()), x.rank());
  if (axes.empty() && !call.flag("noop_with_empty_axes")) axes = axis_range(0, x.rank());
  const Value result = cast(kReduce(x, axes), x.dtype());
  return call.flag("keepdims", true) ? result : squeeze(result, axes);
}

template <ScalarOp kOp>
Value arg_extreme(const Call& call) {
  const int axis = call.axis(call[0], 0);
  const Value position = cast(position_of_extreme(kOp, call[0], axis, call.flag("select_last_index")), DType::kI64);
  return call.flag("keepdims", true) ? position : squeeze(position, {axis});
}

Value scaled(Value x, double factor) {
  if (factor == 1) return x;
  return cast(as_real(x) * factor, x.dtype());
}

Value gemm(const Call& call) {
  const auto matrix = [&](Value x, std::string_view transposed) {
    return call.flag(transposed) && x.rank() > 1 ? swap_axes(x, -1, -2) : x;
  };
  const Value a = matrix(call.opset() < 29 ? call.ranked(0, 2) : call[0], "transA");
  const Value y = scaled(matmul(a, matrix(call.ranked(1, 2), "transB")), call.real("alpha", 1));
  const double beta = call.real("beta", 1);
  return call.has(2) && beta != 0 ? y + broadcast_to(scaled(call[2], beta), y.shape()) : y;
}

Value fused_matmul(const Call& call) {
  const auto matrix = [&](size_t index, std::string_view batch_transposed, std::string_view transposed) {
    const Value x = call.flag(batch_transposed) ? move_axis(call[index], 0, -2) : call[index];
    return call.flag(transposed) && x.rank() > 1 ? swap_axes(x, -1, -2) : x;
  };
  return scaled(matmul(matrix(0, "transBatchA", "transA"), matrix(1, "transBatchB", "transB")), call.real("alpha", 1));
}

Value determinant(const Call& call) {
  const Value product = linalg::determinant(linalg::lu(linalg::as_square(widen(call[0]))));
  return cast(squeeze(product, {product.rank() - 2, product.rank() - 1}), call[0].dtype());
}

Value invert(const Call& call) {
  const linalg::Matrix x = linalg::as_square(widen(call[0]));
  return cast(solve_with_lu(lu(x), x.identity(x.rows(), x.rows())).real(), call[0].dtype());
}

// Of each row of one matrix to each of another. The differences are summed, since a matmul's terms would cancel.
Value distances(const Call& call) {
  const Value a = call.ranked(0, 2);
  const Value b = call.ranked(1, 2);
  require<ModelError>(call.builder().assume_equal(a.size(1), b.size(1)), "the rows of {} and {} differ in length",
                      a.type(), b.type());
  const Value squares = squeeze(sum_of_squares(unsqueeze(a, {1}) - b, {2}), {2});
  return cast(call.choice("metric", {"sqeuclidean", "euclidean"}) == "euclidean" ? sqrt(squares) : squares, a.dtype());
}

constexpr Operator kOperators[] = {
    {"ArgMax", 1, arg_extreme<ScalarOp::kMax>},
    {"ArgMin", 1, arg_extreme<ScalarOp::kMin>},
    {"Det", 1, determinant},
    {"Einsum", kAnyCount, [](const Call& call) { return einsum(call.text("equation"), call.tensors()); }},
    {"Gemm", 3, gemm},
    {"MatMul", 2, [](const Call& call) { return matmul(call[0], call[1]); }},
    {"ReduceL1", 2, reduction<sum_of_magnitudes>},
    {"ReduceL2", 2, reduction<length>},
    {"ReduceLogSum", 2, reduction<log_sum>},
    {"ReduceLogSumExp", 2, reduction<log_sum_of_exp>},
    {"ReduceMax", 2, reduction<extreme<ScalarOp::kMax>>},
    {"ReduceMean", 2, reduction<mean>},
    {"ReduceMin", 2, reduction<extreme<ScalarOp::kMin>>},
    {"ReduceProd", 2, reduction<product>},
    {"ReduceSum", 2, reduction<sum, 13>},
    {"ReduceSumSquare", 2, reduction<sum_of_squares>},
    {"com.microsoft.CDist", 2, distances, "Euclidean distances and their squares"},
    {"com.microsoft.FusedMatMul", 2, fused_matmul},
    {"com.microsoft.Inverse", 1, invert},
    {"com.microsoft.TransposeMatMul", 2, fused_matmul},
};

}  // namespace

OperatorSection reduction_operators() { return {"Reductions and products", kOperators}; }

}  // namespace pumice::onnx
