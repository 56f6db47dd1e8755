// Removes the nodes that no result depends on. It follows every pass, so it works in place.
#include "passes/passes.hpp"

namespace pumice::passes {

Graph eliminate_dead_code(Graph graph) {
  std::vector<bool> is_live(graph.parameter_count, true);
  is_live.resize(graph.nodes.size());
  for (const Ref result : graph.results) is_live[result.node] = true;
  for (size_t index = graph.nodes.size(); index-- > 0;) {
    if (!is_live[index]) continue;
    for (const Ref operand : graph.nodes[index].operands) is_live[operand.node] = true;
  }

  std::vector<uint32_t> new_index(graph.nodes.size());
  uint32_t count = 0;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    if (!is_live[index]) continue;
    Node& node = graph.nodes[index];
    for (Ref& operand : node.operands) operand.node = new_index[operand.node];
    for (Graph& region : node.regions) region = eliminate_dead_code(std::move(region));
    if (count != index) graph.nodes[count] = std::move(node);
    new_index[index] = count++;
  }
  graph.nodes.erase(graph.nodes.begin() + count, graph.nodes.end());
  for (Ref& result : graph.results) result.node = new_index[result.node];
  return graph;
}

}  // namespace pumice::passes
