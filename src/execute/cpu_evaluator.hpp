// Evaluates constant graphs at load, on the CPU back end.
#pragma once

#include "graph/graph.hpp"
#include "pumice/export.hpp"

namespace pumice::execute {

class PUMICE_API CpuEvaluator final : public Evaluator {
 public:
  std::vector<Literal> evaluate(const Graph& graph) const override;
};

}  // namespace pumice::execute
