// One graph made ready for one device: its plan, its weights, and the kernels and recordings that calls have needed.
#include "runtime/executable.hpp"

#include <algorithm>

#include "base/parallel.hpp"
#include "base/timed_phase.hpp"
#include "plan/checks.hpp"
#include "plan/fusion.hpp"
#include "plan/storage.hpp"

namespace pumice::runtime {
namespace {

constexpr size_t kMaxKernelSets = 64;

// On the CPU, more threads would only contend with the device's own.
int count_copiers(const Target& target) {
  return target.kind == Target::Kind::kCpu ? 1 : std::min(available_cores(), 8);
}

}  // namespace

Executable::Executable(Compiler& compiler, const Graph& graph, Precision precision, SizeOutlook outlook,
                       std::span<const plan::Feedback> feedback)
    : compiler_(compiler),
      outlook_(std::move(outlook)),
      plan_((TimedPhase("fusion"), plan::fuse(graph, compiler.target(), feedback))),
      copiers_(count_copiers(compiler.target())) {
  plan::choose_storage(plan_, precision, compiler.target());
  compiler.backend().pack_weights(plan_);
  if (compiler.target().is_checked) plan::add_checks(plan_);
  const std::map<plan::TensorId, plan::Tensor> weights = take_weights(plan_);
  weights_.resize(plan_.tensors.size());
  const auto upload = [&] { compiler.weights().upload(weights, weights_); };
  // With no sizes to wait for, a GPU's kernels are built meanwhile. Only tuning would need the weights for that.
  const bool is_static = plan_.tensors[plan::Plan::kSymbols].elements == 0;
  if (is_static && compiler.target().kind != Target::Kind::kCpu && !compiler.tuner().measures()) {
    run_side_by_side([&] { kernels_for({}); }, upload);
  } else {
    upload();
  }
}

void Executable::prepare(std::span<const int64_t> symbols) {
  const std::shared_ptr<const KernelSet> kernels = kernels_for(symbols, !symbols.empty());
  pool_.prepare(*kernels, [&] { return record(kernels, Destination::kHost); });
}

std::vector<Array> Executable::run(const Call& call) {
  const std::shared_ptr<const KernelSet> kernels = kernels_for(call.symbols);
  return pool_.run(*kernels, call, [&] { return record(kernels, call.destination); });
}

std::shared_ptr<const KernelSet> Executable::kernels_for(std::span<const int64_t> symbols, bool reserved) {
  {
    const std::scoped_lock lock(mutex_);
    const auto known = std::ranges::find_if(kernel_sets_, [&](const auto& set) { return set->serves(symbols); });
    if (known != kernel_sets_.end()) {
      kernel_sets_.splice(kernel_sets_.begin(), kernel_sets_, known);
      return *known;
    }
  }
  const std::vector<Interval> capacity = choose_capacity(plan_, outlook_, symbols, compiler_.target());
  auto kernels = std::make_shared<KernelSet>(compiler_, Workload{plan_, capacity, symbols, weights_});
  kernels->is_reserved = reserved;

  const std::scoped_lock lock(mutex_);
  kernel_sets_.push_front(kernels);
  size_t count = 0;
  kernel_sets_.remove_if([&](const auto& set) { return !set->is_reserved && ++count > kMaxKernelSets; });
  return kernels;
}

std::unique_ptr<Recording> Executable::record(std::shared_ptr<const KernelSet> kernels, Destination destination,
                                              std::span<const std::shared_ptr<hal::Buffer>> state) {
  const TimedPhase phase("recording");
  std::vector<hal::BufferRange> tensors = weights_;
  for (size_t i = 0; i < state.size(); ++i) {
    const plan::TensorId tensor = plan_.states[i].tensor;
    tensors[tensor] = {state[i], 0, plan::reserved_bytes(plan_.tensors[tensor], kernels->capacity)};
  }
  ++recordings_made_;
  const plan::Plan& plan = kernels->plan;
  return std::make_unique<Recording>(compiler_.device(), plan, std::move(tensors), std::move(kernels), destination,
                                     copiers_);
}

}  // namespace pumice::runtime
