// From a function to something runnable.
#pragma once

#include <memory>
#include <vector>

#include "compile/compiled_graph.hpp"
#include "plan/state.hpp"

namespace pumice::compile {

struct Options {
  /// How far the pipeline goes. Only dumps stop early.
  enum class Goal : uint8_t { kOptimized, kPlanned, kRunnable };

  Precision precision = Precision::kModel;
  std::vector<int64_t> limits = {};  ///< As in SizeOutlook.
  /// The results that stay where their parameters lie. A function that is cut into several subgraphs gives them as it
  /// does any other.
  std::vector<plan::Feedback> feedback = {};
  bool keeps_parameters = false;   ///< Even those that nothing uses. Feedback implies it.
  bool returns_constants = false;  ///< Results that fold to constants stay on the host.
  bool optimizes = true;           ///< Unset for the constants that the passes themselves fold.
  Goal goal = Goal::kRunnable;
};

/// Gives the function's subgraphs in the order that they run. There is one, unless data decides a size.
std::vector<std::shared_ptr<CompiledGraph>> run_pipeline(Function function, Compiler& compiler,
                                                         const Evaluator& evaluator, const Options& options);

}  // namespace pumice::compile
