// One subgraph as the pipeline leaves it for one device: its plan, its weights, and the kernels that calls have needed.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/lru_list.hpp"
#include "compile/buckets.hpp"
#include "compile/kernel_set.hpp"
#include "passes/cut_at_reads.hpp"

namespace pumice::compile {

/// Safe to use from several threads once the pipeline has filled it in. The compiler must outlive it.
class CompiledGraph {
 public:
  CompiledGraph(Compiler& compiler, passes::Subgraph subgraph);

  /// The kernels for these sizes, built if they are new. Those that are built to be `reserved` are never dropped.
  std::shared_ptr<const KernelSet> kernels_for(std::span<const int64_t> symbols, bool reserved = false);

  Compiler& compiler;
  /// Its body is dropped when the weights are uploaded, since it holds the host's copy of those that were folded.
  passes::Subgraph subgraph;
  std::string text;  ///< The optimised function.
  /// With Options::returns_constants, an entry for each result. Those that are set are not among the plan's outputs.
  std::vector<std::optional<Literal>> constant_results;
  SizeOutlook outlook;
  plan::Plan plan;
  std::vector<hal::BufferRange> weights;  ///< By tensor.

 private:
  std::mutex mutex_;
  LruList<std::shared_ptr<const KernelSet>> kernel_sets_;
};

}  // namespace pumice::compile
