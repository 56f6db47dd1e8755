// Evaluates constant graphs at load, on the CPU back end.
#pragma once

#include "graph/graph.hpp"

namespace pumice::execute {

class CpuEvaluator final : public Evaluator {
 public:
  std::vector<Literal> evaluate(const Graph& graph) const override;
};

}  // namespace pumice::execute
