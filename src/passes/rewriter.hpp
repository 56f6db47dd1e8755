// The frame of a pass: moves nodes one by one to a new graph, letting a rule replace any of them.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "graph/operators.hpp"
#include "passes/passes.hpp"

namespace pumice::passes {

class Rewriter {
 public:
  using Pass = Graph (*)(Graph, const Context&);

  /// Takes the node in the new graph, whose operands are already rewritten, and gives the value to use for it.
  using Rule = std::function<Value(Value moved)>;

  /// May change the operands and regions of a node that has regions, just before it joins the new graph.
  using RegionRule = std::function<void(Builder& builder, Node& node)>;

  /// `pass` is the caller itself, and is run on regions.
  Rewriter(Graph graph, const Context& context, Pass pass);

  /// Runs once. The rule sees every node but parameters and those with regions. What it replaces is left dead.
  Graph run(const Rule& rule, const RegionRule& region_rule = {});

  /// In the old graph, the node that the rule is looking at.
  Ref current() const { return current_; }

  /// Whether an already rewritten value had a single use, so that a rule can absorb it without repeating its work.
  bool is_used_once(Value value) const { return value.ref().node < uses_.size() && uses_[value.ref().node] == 1; }

 private:
  Graph graph_;  // the nodes that have yet to move
  const Context& context_;
  Pass pass_;
  Builder builder_;
  Ref current_;
  std::vector<int> uses_;  // by new node
};

}  // namespace pumice::passes
