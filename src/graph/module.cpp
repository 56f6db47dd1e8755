// The intermediate representation: a module of functions and variables, each function a graph of primitives.
#include "graph/module.hpp"

namespace pumice {

std::vector<int> Graph::use_counts() const {
  std::vector<int> counts(nodes.size());
  for (const Node& node : nodes) {
    for (const Ref operand : node.operands) ++counts[operand.node];
  }
  for (const Ref result : results) ++counts[result.node];
  return counts;
}

bool Guard::holds(std::span<const int64_t> symbols) const {
  const int64_t a = left.evaluate(symbols);
  const int64_t b = right.evaluate(symbols);
  return kind == Kind::kEqual ? a == b : a <= b;
}

}  // namespace pumice
