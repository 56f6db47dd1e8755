// Commands with their arguments set. OpenCL 1.2 records nothing, so each submit enqueues them anew.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "hal/binding_table.hpp"
#include "hal/opencl/context.hpp"
#include "hal/opencl/shadows.hpp"

namespace pumice::hal::opencl {

/// Once it is shared, it is bound and enqueued only under the lock of the queue.
class CommandList final : public hal::CommandList {
 public:
  CommandList(std::shared_ptr<Context> context, std::vector<Command> commands);

  static CommandList& of(hal::CommandList* list, const Context& context);

  /// Sets the arguments that differ from the last table's.
  void bind(BindingTable table);

  /// The mapped memory whose contents matter to the commands, and that which they may change.
  const ShadowRanges& used() const { return used_; }
  const ShadowRanges& written() const { return written_; }

  /// It must be bound to `table`. `launches`, if given, receives an event for each dispatch, or null for one without
  /// workgroups.
  void enqueue(cl_command_queue queue, BindingTable table, std::vector<Owned<cl_event>>* launches = nullptr) const;

  /// Whether the driver has nothing left to compile. It may specialise a kernel for each grid, on its first launch.
  bool is_warm() const { return kernels_.empty() || has_run_; }
  void note_run() { has_run_ = true; }

 private:
  void find_shadows(BindingTable table);
  Owned<cl_event> enqueue(cl_command_queue queue, const Dispatch& dispatch, cl_kernel kernel, bool is_timed) const;
  void enqueue(cl_command_queue queue, const Copy& copy) const;

  std::shared_ptr<Context> context_;
  std::vector<Command> commands_;
  std::vector<Owned<cl_kernel>> kernels_;  // by dispatch
  BoundTable table_;
  bool is_bound_ = false;
  ShadowRanges used_;
  ShadowRanges written_;
  std::atomic<bool> has_run_ = false;
};

}  // namespace pumice::hal::opencl
