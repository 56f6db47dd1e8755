// One subgraph as the pipeline leaves it for one device: its plan and its weights.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "compile/buckets.hpp"
#include "compile/kernel_set.hpp"
#include "passes/cut_at_reads.hpp"

namespace pumice::compile {

/// Safe to use from several threads once the pipeline has filled it in. The compiler must outlive it.
class CompiledGraph {
 public:
  CompiledGraph(Compiler& compiler, passes::Subgraph subgraph);

  /// Makes the KernelSet for the bucket of these sizes, unless it is `static_kernels`.
  std::shared_ptr<const KernelSet> kernels_for(std::span<const int64_t> symbols, std::vector<size_t> donated = {},
                                               const KernelSet* sibling = nullptr) const;

  Compiler& compiler;
  /// Its body is dropped when the weights are uploaded, since it holds the host's copy of those that were folded.
  passes::Subgraph subgraph;
  std::string text;  ///< The optimised function.
  /// With Options::returns_constants, an entry for each result. Those that are set are not among the plan's outputs.
  std::vector<std::optional<Literal>> constant_results;
  SizeOutlook outlook;
  plan::Plan plan;
  std::vector<hal::BufferRange> weights;            ///< By tensor.
  std::shared_ptr<const KernelSet> static_kernels;  ///< If they were built while the weights were uploaded.
};

}  // namespace pumice::compile
