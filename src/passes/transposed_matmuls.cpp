// Turns (a b)^T, as frameworks spell the gradient of a weight, into b^T a^T. A GEMM reads its operands either
// way round, but an epilogue that works on a transposed result touches a line of memory for each element.
// A matrix times a column is turned likewise, since the mat-vec kernels take their vector as a row.
#include <algorithm>
#include <numeric>

#include "graph/composites/shapes.hpp"
#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

// With fewer rows or columns than this, a matmul has kernels of its own, which know only one side.
constexpr int64_t kFewLines = 16;

bool swaps_last_axes(const Node& node) {
  const auto* transpose = node.as<op::Transpose>();
  if (!transpose || transpose->permutation.size() < 2) return false;
  Axes swapped(transpose->permutation.size());
  std::iota(swapped.begin(), swapped.end(), 0);
  std::swap(swapped.end()[-1], swapped.end()[-2]);
  return transpose->permutation == swapped;
}

// A weight must stay on the right, where it is packed.
bool has_free_operands(Value matmul) {
  const auto is_free = [&](Value operand) {
    while (is_view(operand.node().primitive)) operand = operand.operand(0);
    return operand.dtype() == matmul.dtype() && !operand.as<op::Constant>() && !operand.as<op::Dequantize>() &&
           !operand.as<op::Gather>();
  };
  return is_free(matmul.operand(0)) && is_free(matmul.operand(1));
}

bool has_many_lines(Value matmul, int axis) { return !is_at_most(matmul.size(axis), kFewLines); }

Value matmul_of_transposes(Value matmul) {
  return matmul.builder().add(op::MatMul{},
                              {swap_axes(matmul.operand(1), -1, -2), swap_axes(matmul.operand(0), -1, -2)});
}

}  // namespace

Graph swap_transposed_matmuls(Graph graph, const Context& context) {
  // Any user but an epilogue or a result reads the transpose as a view, at no cost.
  std::vector<bool> is_viewed(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    for (const Ref operand : node.operands) {
      if (!node.as<op::Elementwise>()) is_viewed[operand.node] = true;
    }
  }
  Rewriter rewriter(std::move(graph), context, swap_transposed_matmuls);
  return rewriter.run([&](Value value) {
    if (value.as<op::MatMul>() && value.size(-1) == 1 && has_many_lines(value, -2) && has_free_operands(value))
      return reshape(matmul_of_transposes(value), value.shape());
    if (is_viewed[rewriter.current().node] || !swaps_last_axes(value.node())) return value;
    const Value matmul = value.operand(0);
    const bool gains = matmul.as<op::MatMul>() && rewriter.is_used_once(matmul) && has_free_operands(matmul) &&
                       has_many_lines(matmul, -1) && has_many_lines(matmul, -2);
    return gains ? matmul_of_transposes(matmul) : value;
  });
}

}  // namespace pumice::passes
