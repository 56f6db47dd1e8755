// Computes at load what depends on no input, all in one run of the evaluator.
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/log.hpp"
#include "passes/common_axes.hpp"
#include "passes/rewriter.hpp"
#include "pumice/errors.hpp"

namespace pumice::passes {
namespace {

// A result may be this much larger than what it is made from. Beyond that (a causal mask from two ranges, say),
// computing it inside the kernel that wants it beats keeping and loading it.
constexpr int64_t kMaxGrowth = int64_t{1} << 16;

struct Foldability {
  bool is_constant = false;
  int64_t source_elements = 0;
};

bool is_stored(const Node& node) { return node.as<op::Constant>() || node.as<op::Dequantize>(); }

// Whether it is a reshape that merges axes which lie apart in memory, as the filter of a transposed convolution does.
bool shuffles(const Graph& graph, const Node& node) {
  const auto* transpose = node.as<op::Reshape>() ? graph[node.operands[0]].as<op::Transpose>() : nullptr;
  if (!transpose) return false;
  const std::optional<CommonAxes> common = common_axes(graph.type(node.operands[0]).shape, node.types[0].shape);
  return !common || !common->lie_together(transpose->permutation);
}

// A single element becomes an immediate, which a kernel need not load.
bool picks_one_element(const Node& node) { return node.as<op::Slice>() && element_count(node.types[0].shape) == 1; }

// Other views are never folded for their own sake: they are free, and weights are packed straight through them.
bool is_work(const Graph& graph, const Node& node) {
  return !is_stored(node) && (!is_view(node.primitive) || shuffles(graph, node) || picks_one_element(node));
}

std::vector<Foldability> analyse(const Graph& graph) {
  std::vector<Foldability> nodes;
  for (const Node& node : graph.nodes) {
    Foldability& self = nodes.emplace_back();
    if (node.as<op::Parameter>() || !node.regions.empty() || is_symbolic(node)) continue;
    const int64_t elements = element_count(node.types[0].shape).constant();
    self = {true, is_stored(node) ? elements : 0};
    for (const Ref operand : node.operands) {
      self.is_constant &= nodes[operand.node].is_constant;
      self.source_elements = std::min(self.source_elements + nodes[operand.node].source_elements, kMaxElements);
    }
    self.is_constant &= !is_work(graph, node) || elements <= self.source_elements + kMaxGrowth;
  }
  return nodes;
}

// The constant work whose results something else needs, looking through views.
std::vector<Ref> find_frontier(const Graph& graph) {
  const std::vector<Foldability> nodes = analyse(graph);
  std::vector<bool> is_needed(graph.nodes.size());
  for (const Ref result : graph.results) is_needed[result.node] = true;
  std::vector<Ref> frontier;
  for (auto index = static_cast<uint32_t>(graph.nodes.size()); index-- > 0;) {
    if (!is_needed[index]) continue;
    if (nodes[index].is_constant && is_work(graph, graph.nodes[index])) {
      frontier.push_back({index, 0});
    } else {
      for (const Ref operand : graph.nodes[index].operands) is_needed[operand.node] = true;
    }
  }
  return frontier;
}

Graph fold_region(Graph graph, const Context& context);

Graph with_literals(Graph graph, const Context& context, const std::map<Ref, Literal>& folded) {
  Rewriter rewriter(std::move(graph), context, fold_region);
  return rewriter.run([&](Value value) {
    const auto literal = folded.find(rewriter.current());
    return literal == folded.end() ? value : value.builder().constant(literal->second);
  });
}

std::map<Ref, Literal> evaluate_frontier(const Graph& graph, const Context& context) {
  const std::vector<Ref> frontier = find_frontier(graph);
  std::map<Ref, Literal> folded;
  if (frontier.empty()) return folded;
  std::vector<Literal> literals = context.evaluator.evaluate(extract(graph, frontier, false));
  for (size_t i = 0; i < frontier.size(); ++i) folded.emplace(frontier[i], std::move(literals[i]));
  return folded;
}

// A region may never run, so an index that is out of range in it is left for a run to report.
Graph fold_region(Graph graph, const Context& context) {
  std::map<Ref, Literal> folded;
  try {
    folded = evaluate_frontier(graph, context);
  } catch (const ModelError& error) {
    log_message(LogLevel::kDebug, fmt::format("a region's constants are not folded: {}", error.what()));
  }
  return with_literals(std::move(graph), context, folded);
}

}  // namespace

bool has_constant_work(const Graph& graph) {
  return !find_frontier(graph).empty() || std::ranges::any_of(graph.nodes, [](const Node& node) {
    return std::ranges::any_of(node.regions, has_constant_work);
  });
}

Graph fold_constants(Graph graph, const Context& context) {
  const std::map<Ref, Literal> folded = evaluate_frontier(graph, context);
  return with_literals(std::move(graph), context, folded);
}

}  // namespace pumice::passes
