// Commands recorded once, with their descriptor sets.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "hal/hal.hpp"
#include "hal/vulkan/command_buffer.hpp"

namespace pumice::hal::vulkan {

class CommandList final : public hal::CommandList {
 public:
  /// A timed list runs one command at a time, with a timestamp before the first and after each.
  enum class Timing : uint8_t { kOff, kOn };

  CommandList(std::shared_ptr<Context> context, std::shared_ptr<CommandBuffer> buffer, std::vector<Command> commands,
              Timing timing = Timing::kOff);

  /// `list`, which must belong to `context`.
  static CommandList& of(hal::CommandList* list, const Context& context);

  VkCommandBuffer handle() const { return buffer_->handle(); }

  /// Whether all of its programs have run before, in this list or another.
  bool is_warm();
  void note_run();

  /// The queue's number for the last submit of this list.
  uint64_t last_submit() const { return last_submit_; }
  void note_submit(uint64_t serial) { last_submit_ = serial; }

  /// For a timed list that has finished, the seconds that each dispatch took, with the barrier before it.
  std::vector<double> dispatch_seconds() const;

 private:
  std::vector<VkDescriptorSet> write_descriptor_sets();
  void record(const std::vector<VkDescriptorSet>& sets, Timing timing);
  void start_timing();
  void stamp(size_t query);

  std::shared_ptr<Context> context_;
  std::vector<Command> commands_;  // owns all that the command buffer names
  Owned<VkDescriptorPool> descriptors_;
  Owned<VkQueryPool> timestamps_;
  std::shared_ptr<CommandBuffer> buffer_;
  std::atomic<bool> is_warm_ = false;
  std::atomic<uint64_t> last_submit_ = 0;
};

}  // namespace pumice::hal::vulkan
