// A compiled graph, and the recordings that calls of it have needed.
#include "execute/executable.hpp"

#include <algorithm>

#include "base/parallel.hpp"
#include "base/timed_phase.hpp"

namespace pumice::execute {
namespace {

// On the CPU, more threads would only contend with the device's own.
int count_copiers(const Target& target) {
  return target.kind == Target::Kind::kCpu ? 1 : std::min(available_cores(), 8);
}

}  // namespace

Executable::Executable(std::shared_ptr<compile::CompiledGraph> graph)
    : graph_(std::move(graph)), copiers_(count_copiers(graph_->compiler.target())) {}

void Executable::prepare(std::span<const int64_t> symbols) {
  const std::shared_ptr<const compile::KernelSet> kernels = graph_->kernels_for(symbols, !symbols.empty());
  pool_.prepare(*kernels, [&] { return record(kernels, Destination::kHost); });
}

std::vector<Array> Executable::run(const Call& call) {
  const std::shared_ptr<const compile::KernelSet> kernels = graph_->kernels_for(call.symbols);
  return pool_.run(*kernels, call, [&] { return record(kernels, call.destination); });
}

std::unique_ptr<Recording> Executable::record(std::shared_ptr<const compile::KernelSet> kernels,
                                              Destination destination,
                                              std::span<const std::shared_ptr<hal::Buffer>> state) {
  const TimedPhase phase("recording");
  std::vector<hal::BufferRange> tensors = graph_->weights;
  for (size_t i = 0; i < state.size(); ++i) {
    const plan::TensorId tensor = graph_->plan.states[i].tensor;
    tensors[tensor] = {state[i], 0, plan::reserved_bytes(graph_->plan.tensors[tensor], kernels->capacity)};
  }
  ++recordings_made_;
  const plan::Plan& plan = kernels->plan;
  return std::make_unique<Recording>(graph_->compiler.device(), plan, std::move(tensors), std::move(kernels),
                                     destination, copiers_);
}

}  // namespace pumice::execute
