// A kernel set bound to memory of its own and recorded, so that a call is only copies and a submit.
#pragma once

#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "compile/kernel_set.hpp"
#include "execute/array_storage.hpp"
#include "execute/completion.hpp"
#include "execute/profiler.hpp"
#include "execute/window.hpp"
#include "pumice/model.hpp"

namespace pumice::execute {

/// Where a call leaves its results.
enum class Destination : uint8_t {
  kHost,  ///< The call waits for them.
  kDevice,
  /// In the recording's own mapped memory, which saves a copy on the device. For a caller that will soon read and drop
  /// them, as the recording serves no other call until then.
  kOnLoan,
};

struct Call {
  std::span<const std::variant<HostView, Array>* const> inputs;  ///< Checked, and any array is on the model's device.
  std::span<const int64_t> symbols;
  Destination destination = Destination::kHost;
  /// For calls that build on each other: the last one that was not waited for, which this one replaces.
  std::shared_ptr<Completion>* chain = nullptr;
  uint64_t serial = 0;  ///< Counts the model's runs, for random numbers.
  /// If set, launches run one at a time, and it gets their times.
  Profiler* profiler = nullptr;
};

/// Serves one call at a time. The plan and the thread pool must outlive it.
class Recording {
 public:
  /// `tensors` has the places of the weights and the state.
  Recording(Device device, const plan::Plan& plan, std::vector<hal::BufferRange> tensors,
            std::shared_ptr<const compile::KernelSet> kernels, Destination destination, ThreadPool& copiers);

  const std::shared_ptr<const compile::KernelSet>& kernels() const { return kernels_; }
  bool suits(Destination destination) const { return maps_outputs_ == (destination != Destination::kDevice); }
  /// Adds the figures that are about one recording.
  void describe(ModelStats& stats) const;
  uint64_t memory_bytes() const { return memory_bytes_; }

  /// Whether the device has finished the last call, so that the next would not have to wait.
  bool is_idle() const { return !last_call_ || last_call_->is_done(); }
  bool is_on_loan() const { return !loan_.expired(); }

  std::vector<Array> run(const Call& call);

  /// A line for each launch.
  std::string list_launches() const;

 private:
  /// A segment is cut into pieces where a step falls back to the CPU, and where one submit would run too long.
  using Piece = std::variant<std::shared_ptr<hal::CommandList>, const compile::BuiltKernel*>;

  std::vector<hal::BufferRange> allocate_together(std::span<const plan::TensorId> tensors, hal::Memory memory);
  std::vector<hal::Command> allocate_memory();
  std::vector<std::shared_ptr<Window>> put_behind_windows(std::span<const plan::Plan::Port> ports);
  hal::Dispatch bind(const compile::BuiltLaunch& launch, const plan::Slot& scratch) const;
  std::vector<Piece> record_segment(size_t segment, std::vector<hal::Command> commands);

  bool lend(size_t input, const std::variant<HostView, Array>& value);
  void fetch_staged_outputs(const Call& call);
  std::vector<ArrayStorage> allocate_results(const Call& call) const;
  std::vector<ArrayStorage> lend_results(const Call& call);
  std::vector<hal::Command> copies_into(std::span<const ArrayStorage> results) const;
  void write_inputs(const Call& call, std::vector<std::shared_ptr<Completion>>& upstream);
  void run_stages(const std::vector<plan::Stage>& stages, const Call& call);
  void time_segment(size_t segment, const Call& call);
  void run_on_cpu(const compile::BuiltKernel& kernel);
  void submit(const std::shared_ptr<hal::CommandList>& list);
  void wait() const;

  Device device_;
  const plan::Plan& plan_;
  std::shared_ptr<const compile::KernelSet> kernels_;
  bool maps_outputs_;
  Device host_;
  ThreadPool& copiers_;

  std::vector<std::shared_ptr<hal::Buffer>> arenas_;
  std::vector<hal::BufferRange> tensors_;  // by tensor: where kernels find it
  std::vector<hal::BufferRange> uploads_;  // the symbols, then the inputs: where the host writes them
  std::vector<hal::BufferRange> results_;  // by output: where a call ends with it, which may take a copy
  // By input: the array that was last copied there. It never changes, so weights that are passed are copied once.
  std::vector<std::weak_ptr<const ArrayStorage>> held_;
  std::vector<std::shared_ptr<Window>> input_windows_;  // on the CPU only
  std::vector<std::shared_ptr<Window>> output_windows_;
  std::shared_ptr<const std::vector<FaultSignal>> faults_;
  std::vector<hal::Command> prologue_;
  std::vector<std::vector<Piece>> segments_;
  uint64_t dispatches_ = 0;
  uint64_t barriers_ = 0;
  uint64_t memory_bytes_ = 0;

  std::shared_ptr<hal::Fence> fence_;
  std::shared_ptr<Completion> last_call_;
  std::weak_ptr<const void> loan_;
};

}  // namespace pumice::execute
