// Splits a projection whose two halves gate each other, as in GEGLU and SwiGLU, into a matmul for each half. The gating
// then runs in their epilogues, and not in a kernel of its own that reads both from memory.
#include <algorithm>
#include <map>
#include <set>

#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

bool is_weight(const Graph& graph, Ref value) {
  while (is_view(graph[value].primitive)) value = graph[value].operands[0];
  return graph[value].as<op::Constant>() != nullptr;
}

// Whether it is a matmul by a weight, perhaps with a bias and reshaped, and nothing else needs a step on the way.
bool is_projection(const Graph& graph, Ref value, const std::vector<int>& uses) {
  for (;; value = graph[value].operands[0]) {
    const Node& node = graph[value];
    if (node.as<op::MatMul>()) return is_weight(graph, node.operands[1]);
    const auto* elementwise = node.as<op::Elementwise>();
    const bool adds_bias = elementwise && elementwise->op == ScalarOp::kAdd && is_weight(graph, node.operands[1]);
    if (!adds_bias && !node.as<op::Reshape>()) return false;
    const Shape& before = graph.type(node.operands[0]).shape;
    if (uses[node.operands[0].node] != 1 || before.empty() || before.back() != node.types[0].shape.back()) return false;
  }
}

bool takes_half_of_columns(const Graph& graph, const Node& node) {
  const auto* slice = node.as<op::Slice>();
  if (!slice || slice->ranges.back().step != 1) return false;
  const Shape& whole = graph.type(node.operands[0]).shape;
  const auto is_whole = [](const op::Slice::Range& range, const Size& size) {
    return range == op::Slice::Range{0, size, 1};
  };
  return slice->ranges.back().start.is_constant() && slice->ranges.back().count * 2 == whole.back() &&
         std::equal(slice->ranges.begin(), slice->ranges.end() - 1, whole.begin(), is_whole);
}

// The slices that are a half of such a projection each, and that only elementwise work reads.
std::set<uint32_t> find_halves(const Graph& graph) {
  const std::vector<int> uses = graph.use_counts();
  std::vector<int> elementwise_uses(uses.size());
  for (const Node& node : graph.nodes) {
    for (const Ref operand : node.operands) elementwise_uses[operand.node] += node.as<op::Elementwise>() ? 1 : 0;
  }
  std::multimap<Ref, uint32_t> slices;  // by what they are of
  for (uint32_t index = 0; index < graph.nodes.size(); ++index) {
    if (elementwise_uses[index] == uses[index] && takes_half_of_columns(graph, graph.nodes[index]))
      slices.emplace(graph.nodes[index].operands[0], index);
  }
  std::set<uint32_t> halves;
  for (const auto& [whole, half] : slices) {
    if (uses[whole.node] == 2 && slices.count(whole) == 2 && is_projection(graph, whole, uses)) halves.insert(half);
  }
  return halves;
}

Value project_columns(Value projection, const op::Slice::Range& columns) {
  const auto part_of_weight = [&] {
    const Value weight = projection.operand(1);
    return weight.rank() == 0 || weight.size(-1) == 1 ? weight : slice(weight, -1, columns);
  };
  if (projection.as<op::MatMul>())
    return projection.builder().add(op::MatMul{}, {projection.operand(0), part_of_weight()});
  const Value part = project_columns(projection.operand(0), columns);
  if (!projection.as<op::Reshape>()) return part + part_of_weight();
  Shape shape = projection.shape();
  shape.back() = columns.count;
  return reshape(part, shape);
}

}  // namespace

Graph split_gated_projections(Graph graph, const Context& context) {
  const std::set<uint32_t> halves = find_halves(graph);
  Rewriter rewriter(std::move(graph), context, split_gated_projections);
  return rewriter.run([&](Value value) {
    if (!halves.contains(rewriter.current().node)) return value;
    return project_columns(value.operand(0), value.as<op::Slice>()->ranges.back());
  });
}

}  // namespace pumice::passes
