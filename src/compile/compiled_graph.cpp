// One subgraph as the pipeline leaves it for one device.
#include "compile/compiled_graph.hpp"

namespace pumice::compile {
namespace {

constexpr size_t kMaxKernelSets = 64;

}  // namespace

CompiledGraph::CompiledGraph(Compiler& compiler, passes::Subgraph subgraph)
    : compiler(compiler), subgraph(std::move(subgraph)), kernel_sets_(kMaxKernelSets) {}

std::shared_ptr<const KernelSet> CompiledGraph::kernels_for(std::span<const int64_t> symbols, bool reserved) {
  {
    const std::scoped_lock lock(mutex_);
    if (const auto* known = kernel_sets_.find([&](const auto& set) { return set->serves(symbols); })) return *known;
  }
  const std::vector<Interval> capacity = choose_capacity(plan, outlook, symbols, compiler.target());
  const auto kernels = std::make_shared<KernelSet>(compiler, Workload{plan, capacity, symbols, weights});
  kernels->is_reserved = reserved;
  const std::scoped_lock lock(mutex_);
  return kernel_sets_.insert(kernels, [](const auto& set) { return set->is_reserved; });
}

}  // namespace pumice::compile
