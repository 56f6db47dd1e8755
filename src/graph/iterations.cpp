// How often a loop runs, where its form tells.
#include "graph/iterations.hpp"

#include <utility>

namespace pumice {
namespace {

std::optional<Size> scalar_as_size(const Node& node) {
  const TensorType& type = node.types[0];
  if (type.rank() != 0 || (type.dtype != DType::kI32 && type.dtype != DType::kI64)) return std::nullopt;
  if (const auto* sizes = node.as<op::Sizes>()) return sizes->values[0];
  const auto* constant = node.as<op::Constant>();
  // A huge number stands for "no limit", and arithmetic on sizes could overflow with it.
  if (!constant || !std::in_range<int32_t>(constant->value[0].integer())) return std::nullopt;
  return Size(constant->value[0].integer());
}

bool is_scalar_op(const Node& node, ScalarOp op) {
  return node.as<op::Elementwise>() != nullptr && node.as<op::Elementwise>()->op == op;
}

}  // namespace

std::optional<Size> count_iterations(const Graph& graph, const Node& loop) {
  const Graph& body = loop.regions[0];
  const Node& test = body[body.results[0]];
  if (!is_scalar_op(test, ScalarOp::kLess)) return std::nullopt;
  const Node& next = body[test.operands[0]];
  if (!is_scalar_op(next, ScalarOp::kAdd) || scalar_as_size(body[next.operands[1]]) != Size(1)) return std::nullopt;
  const uint32_t counter = next.operands[0].node;
  if (counter >= body.results.size() || body.results[counter] != test.operands[0]) return std::nullopt;

  const uint32_t limit = test.operands[1].node;
  const bool is_passed_in = limit >= body.results.size() && limit < body.parameter_count;
  const std::optional<Size> start = scalar_as_size(graph[loop.operands[counter]]);
  const std::optional<Size> end = scalar_as_size(is_passed_in ? graph[loop.operands[limit]] : body.nodes[limit]);
  if (!start || !end) return std::nullopt;

  const Node& enters = graph[loop.operands[0]];
  if (const auto* known = enters.as<op::Constant>()) return known->value[0].integer() != 0 ? max(*end - *start, 1) : 0;
  const bool is_same_test = is_scalar_op(enters, ScalarOp::kLess) &&
                            scalar_as_size(graph[enters.operands[0]]) == start &&
                            scalar_as_size(graph[enters.operands[1]]) == end;
  return is_same_test ? std::optional(max(*end - *start, 0)) : std::nullopt;
}

}  // namespace pumice
