// The frame of a pass: moves nodes one by one to a new graph, letting a rule replace any of them.
#include "passes/rewriter.hpp"

#include <algorithm>

#include "base/activity.hpp"
#include "base/check.hpp"

namespace pumice::passes {

Rewriter::Rewriter(Graph graph, const Context& context, Pass pass)
    : graph_(std::move(graph)), context_(context), pass_(pass), builder_(context.evaluator, context.guards) {}

Graph Rewriter::run(const Rule& rule, const RegionRule& region_rule) {
  const std::vector<int> old_uses = graph_.use_counts();
  // A node with several results is never replaced, so the others follow the first.
  std::vector<Ref> first_results;
  const auto translate = [&](Ref old) {
    return Ref{first_results[old.node].node, first_results[old.node].result + old.result};
  };

  for (; !graph_.nodes.empty(); graph_.nodes.pop_front(), ++current_.node) {
    check_cancelled();
    Node& node = graph_.nodes.front();
    std::ranges::transform(node.operands, node.operands.begin(), translate);
    for (Graph& region : node.regions) region = pass_(std::move(region), context_);
    const bool is_offered = node.regions.empty() && node.types.size() == 1 && !node.as<op::Parameter>();
    if (region_rule && !node.regions.empty()) region_rule(builder_, node);
    builder_.set_node_name(node.name);
    const Value moved = builder_.adopt(std::move(node));
    const Value result = is_offered ? rule(moved) : moved;
    ensure(result == moved || result.type() == moved.type(), "a pass changed the type of a value");
    first_results.push_back(result.ref());
    uses_.resize(builder_.graph().nodes.size());
    uses_[result.ref().node] += old_uses[current_.node];
  }
  std::vector<Value> results;
  results.reserve(graph_.results.size());
  for (const Ref result : graph_.results) results.emplace_back(builder_, translate(result));
  return std::move(builder_).finish(results);
}

}  // namespace pumice::passes
