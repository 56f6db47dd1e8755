// Evaluates constant graphs at load, on the CPU back end.
#pragma once

#include "graph/module.hpp"

namespace pumice::runtime {

class CpuEvaluator final : public Evaluator {
 public:
  std::vector<Literal> evaluate(const Graph& graph) const override;
};

}  // namespace pumice::runtime
