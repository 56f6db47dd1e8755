// Which results kernels should not write straight into the host's memory, where that lies across a bus.
#include "plan/scattered_outputs.hpp"

#include <set>

namespace pumice::plan {
namespace {

// A transaction takes about 4 ns, and a copy with its barrier as long as a thousand.
constexpr int64_t kFewElements = 1024;
constexpr int64_t kLongRun = 64;

// An anchor's threads store the parts of a tile that they happen to hold, whatever the layout.
bool writes_long_runs(const Step& step, const Store& store, Capacity capacity) {
  const AxisLayout& columns = store.to.layout.axes[1];
  if (step.anchor || store.index || store.once_per_row || columns.empty()) return false;
  return columns.back().stride == 1 && columns.back().extent.bounds(capacity).high >= kLongRun;
}

}  // namespace

std::vector<TensorId> scattered_outputs(const Plan& plan, Capacity capacity) {
  std::set<TensorId> scattered;
  for (const Segment& segment : plan.segments) {
    for (const Step& step : segment) {
      for (const TensorId tensor : step.reads()) scattered.insert(tensor);
      if (step.standalone) scattered.insert(step.standalone->result.tensor);
      for (const Store& store : step.stores) {
        if (!writes_long_runs(step, store, capacity)) scattered.insert(store.to.tensor);
      }
    }
  }
  std::erase_if(scattered, [&](TensorId id) {
    const Tensor& tensor = plan.tensors[id];
    return tensor.role != Tensor::Role::kOutput || tensor.elements.bounds(capacity).high <= kFewElements;
  });
  return {scattered.begin(), scattered.end()};
}

}  // namespace pumice::plan
