// A kernel set's commands, recorded against a binding table, so that a call is only a table and a submit.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "compile/kernel_set.hpp"
#include "execute/call.hpp"
#include "execute/table_layout.hpp"
#include "pumice/model.hpp"

namespace pumice::execute {

/// It holds no memory but the weights, and never changes, so any number of calls may use it at once.
class Recording {
 public:
  /// `weights` are by tensor.
  Recording(Device device, std::shared_ptr<const compile::KernelSet> kernels, std::vector<hal::BufferRange> weights);

  const compile::KernelSet& kernels() const { return *kernels_; }
  const TableLayout& layout() const { return layout_; }

  /// Submits the plan's work, and waits only where the host has a part in it. Gives the last submit's fence, if any.
  std::shared_ptr<hal::Fence> submit(hal::BindingTable table, const Call& call) const;

  /// Adds its launches and fallbacks.
  void describe(ModelStats& stats) const;
  /// A line for each launch.
  std::string list_launches() const;

 private:
  /// A segment is several of these where a step falls back to the CPU, and where one submit would run too long.
  struct Fallback {
    size_t step = 0;
  };
  using Submit = std::variant<std::shared_ptr<hal::CommandList>, Fallback>;
  struct Progress {
    hal::BindingTable table;
    const Call& call;
    std::shared_ptr<hal::Fence> fence = {};
  };

  hal::Device& device() const { return *hal_of(device_); }
  hal::Dispatch bind(size_t segment, size_t step, const compile::BuiltLaunch& launch) const;
  /// Whether that many operations are all that one submit should have.
  bool fills_a_submit(double operations) const;
  std::vector<hal::Command> copy_staged_inputs() const;
  std::vector<Submit> record_segment(size_t segment, std::vector<hal::Command> commands);

  void run_stages(const std::vector<plan::Stage>& stages, Progress& progress) const;
  void run_segment(size_t segment, Progress& progress) const;
  void run_fallback(size_t segment, size_t step, hal::BindingTable table) const;
  // In recording_timing.cpp.
  void time_segment(size_t segment, const Progress& progress) const;

  Device device_;
  std::shared_ptr<const compile::KernelSet> kernels_;
  const plan::Plan& plan_;
  TableLayout layout_;
  std::vector<std::vector<Submit>> segments_;
  uint64_t dispatches_ = 0;
  uint64_t barriers_ = 0;
};

/// About how much work a step is at the top of its capacity, as a count of arithmetic operations.
double count_operations(const plan::Step& step, plan::Capacity capacity);

}  // namespace pumice::execute
