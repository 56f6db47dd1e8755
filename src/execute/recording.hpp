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
#include "hal/pacing.hpp"
#include "pumice/model.hpp"

namespace pumice::execute {

/// It holds no memory but the weights. Any number of calls may use it at once.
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
  struct Fallback {
    size_t step = 0;
  };
  /// A segment has several parts where a step falls back to the CPU.
  template <typename Commands>
  using Parts = std::vector<std::variant<Commands, Fallback>>;
  using Tasks = std::vector<hal::Task>;
  using Paced = std::unique_ptr<const hal::PacedCommands>;
  /// Several iterations of a loop in one list. There is none unless the body is short and needs nothing of the host.
  struct Iterations {
    std::shared_ptr<hal::CommandList> list = {};
    int64_t count = 0;
  };
  struct Progress {
    hal::BindingTable table;
    const Call& call;
    std::shared_ptr<hal::Fence> fence = {};
  };

  hal::Device& device() const { return *hal_of(device_); }
  /// These two count the operations at the top of `sizes`.
  hal::Task bind(size_t segment, size_t step, const compile::BuiltLaunch& launch, plan::Capacity sizes) const;
  Parts<Tasks> list_tasks(size_t segment, plan::Capacity sizes) const;
  std::vector<hal::Command> copy_staged_inputs() const;
  Parts<Paced> record_segment(size_t segment);
  void record_loops(const std::vector<plan::Stage>& stages);
  Iterations record_iterations(size_t segment) const;
  static std::vector<Interval> exact_sizes(const Call& call);

  void run_stages(const std::vector<plan::Stage>& stages, Progress& progress) const;
  void run_loop(const plan::Stage::Loop& loop, Progress& progress) const;
  void run_counted_loop(const plan::Stage::Loop& loop, int64_t count, Progress& progress) const;
  const Iterations* iterations_of(const plan::Stage::Loop& loop, const Progress& progress) const;
  bool wait_for(plan::TensorId condition, const Progress& progress) const;
  void run_segment(size_t segment, Progress& progress) const;
  void run_fallback(size_t segment, size_t step, hal::BindingTable table) const;
  // In recording_timing.cpp.
  void time_segment(size_t segment, const Progress& progress) const;

  Device device_;
  std::shared_ptr<const compile::KernelSet> kernels_;
  const plan::Plan& plan_;
  TableLayout layout_;
  std::vector<Parts<Paced>> segments_;
  std::vector<Iterations> iterations_;  // by segment
  uint64_t dispatches_ = 0;
  uint64_t barriers_ = 0;
};

}  // namespace pumice::execute
