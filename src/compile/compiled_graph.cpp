// One subgraph as the pipeline leaves it for one device.
#include "compile/compiled_graph.hpp"

namespace pumice::compile {

CompiledGraph::CompiledGraph(Compiler& compiler, passes::Subgraph subgraph)
    : compiler(compiler), subgraph(std::move(subgraph)) {}

std::shared_ptr<const KernelSet> CompiledGraph::kernels_for(std::span<const int64_t> symbols,
                                                            std::vector<size_t> donated,
                                                            const KernelSet* sibling) const {
  if (static_kernels && static_kernels->serves(symbols, donated)) return static_kernels;
  const std::vector<Interval> capacity = choose_capacity(plan, outlook, symbols, compiler.target());
  return std::make_shared<KernelSet>(compiler, Workload{plan, capacity, symbols, weights}, std::move(donated), sibling);
}

}  // namespace pumice::compile
