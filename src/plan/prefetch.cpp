// Which weights to draw into the cache ahead of their steps.
#include "plan/prefetch.hpp"

#include <algorithm>

namespace pumice::plan {
namespace {

// Less is not worth a dispatch.
constexpr uint64_t kMinBytes = uint64_t{128} << 10;

void add_weights(const Plan& plan, const Step& step, std::vector<TensorId>& weights) {
  for (const Step& inlined : step.inlined) add_weights(plan, inlined, weights);
  if (!step.anchor) return;
  for (const Access& operand : step.anchor->operands) {
    const Tensor& tensor = plan.tensors[operand.tensor];
    if (tensor.role == Tensor::Role::kWeight && reserved_bytes(tensor, {}) >= kMinBytes)
      weights.push_back(operand.tensor);
  }
}

}  // namespace

std::vector<std::vector<TensorId>> choose_prefetches(const Plan& plan, const Segment& segment,
                                                     const std::vector<Wave>& waves, const Target& target) {
  std::vector<std::vector<TensorId>> prefetches(waves.size());
  std::vector<TensorId>* earlier = nullptr;
  uint64_t total = 0;
  for (size_t wave = 0; wave < waves.size(); ++wave) {
    std::vector<TensorId> weights;
    for (const size_t step : waves[wave]) add_weights(plan, segment[step], weights);
    uint64_t bytes = 0;
    for (const TensorId weight : weights) bytes += reserved_bytes(plan.tensors[weight], {});
    total += bytes;
    if (weights.empty()) continue;
    if (earlier && bytes <= std::min(target.cache_bytes / 4, target.max_binding_bytes)) *earlier = std::move(weights);
    earlier = &prefetches[wave];
  }
  if (total < target.cache_bytes * 3 / 4) prefetches.assign(waves.size(), {});
  return prefetches;
}

}  // namespace pumice::plan
