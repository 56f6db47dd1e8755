// Spells recurrent layers out as loops, for a back end that has no kernel for a whole layer.
#include <algorithm>

#include "graph/composites/recurrent.hpp"
#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

bool has_recurrence(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return node.as<op::Recurrence>() != nullptr || std::ranges::any_of(node.regions, has_recurrence);
  });
}

Value spell_out_layer(Value value) {
  const auto* layer = value.as<op::Recurrence>();
  if (!layer) return value;
  Values operands;
  for (size_t i = 0; i < value.node().operands.size(); ++i) operands.push_back(value.operand(i));
  return recurrence_as_loop(*layer, operands);
}

}  // namespace

Graph lower_recurrences(Graph graph, const Context& context) {
  if (!has_recurrence(graph)) return graph;
  return eliminate_dead_code(Rewriter(std::move(graph), context, lower_recurrences).run(spell_out_layer));
}

}  // namespace pumice::passes
