// One step on memory of its own, where any of its kernels can be checked and timed.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "compile/kernel_set.hpp"

namespace pumice::compile {

/// The step reads the model's own weights, and random activations.
class Trial {
 public:
  /// `alike` are steps with the same default kernel. The first is the one that is tried.
  Trial(hal::Device& device, const Workload& workload, std::span<const DraftStep> alike, uint64_t scratch_bytes);

  /// Runs the kernel, and says how its result differs from that of the first kernel that was checked.
  std::optional<std::string> check(const BuiltKernel& kernel);

  /// Runs the kernel once, in several submits if it is long, and gives its seconds by the device's clock.
  double run(const BuiltKernel& kernel);

  /// The kernel run `count` times over, with its barriers. It takes the weights of each of the alike steps in turn, so
  /// that they are no more in the device's cache than in a real run.
  std::shared_ptr<hal::CommandList> repeat(const BuiltKernel& kernel, size_t count);

 private:
  hal::BufferRange find(plan::TensorId tensor, size_t turn);
  hal::BufferRange allocate(uint64_t bytes);
  hal::BufferRange make_input(plan::TensorId tensor);

  hal::Device& device_;
  const Workload& workload_;
  const plan::Step& step_;
  std::vector<plan::TensorId> written_;
  double tolerance_;
  std::map<plan::TensorId, std::vector<hal::BufferRange>> tensors_;  // a weight has a place for each alike step
  std::map<plan::TensorId, std::vector<std::byte>> expected_;
  std::vector<std::byte> staging_;
};

}  // namespace pumice::compile
