// A Vulkan command buffer, and the barriers in it.
//
// Each one ends with a barrier that orders all later work on the queue after it, and shows its writes to the host if
// it touches mapped memory. So none needs a barrier at its start: submitting shows the host's writes by itself.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "hal/hal.hpp"
#include "hal/vulkan/context.hpp"

namespace pumice::hal::vulkan {

/// Where a command runs. It is 0 for a barrier and for an empty copy, which do no work.
VkPipelineStageFlags stage_of(const Command& command);

/// It has a pool of its own, so threads record without a lock. It keeps nothing alive that its commands name.
class CommandBuffer {
 public:
  /// The memory of one dispatch.
  struct Bindings {
    VkDescriptorSet set = VK_NULL_HANDLE;
    bool has_mapped_memory = false;
  };

  explicit CommandBuffer(std::shared_ptr<Context> context);

  /// Starts over. What was recorded before must not be pending.
  void begin();
  void add(const Dispatch& dispatch, const Bindings& bindings);
  /// The copy must name its buffers directly.
  void add(const Copy& copy);
  /// `following` are the commands still to be added. A barrier with nothing on one side is left out.
  void add_barrier(std::span<const Command> following);
  void end();

  VkCommandBuffer handle() const { return handle_; }

 private:
  struct Progress {
    VkPipelineStageFlags used = 0;      // by any command so far
    VkPipelineStageFlags unfenced = 0;  // by those since the last barrier
    VkPipeline pipeline = VK_NULL_HANDLE;
    bool touches_mapped_memory = false;
  };

  void enter(VkPipelineStageFlags stage);
  void record_barrier(VkPipelineStageFlags before, VkPipelineStageFlags after);

  std::shared_ptr<Context> context_;
  Owned<VkCommandPool> pool_;
  VkCommandBuffer handle_ = VK_NULL_HANDLE;
  Progress progress_;
};

/// Keeps a few command buffers for reuse. Copies are recorded as they are needed, in short lists, and a
/// new command buffer takes memory from the driver.
class SpareCommandBuffers : public std::enable_shared_from_this<SpareCommandBuffers> {
 public:
  explicit SpareCommandBuffers(std::shared_ptr<Context> context);

  /// It comes back here when it is released, by when it must not be pending.
  std::shared_ptr<CommandBuffer> take();
  void trim();

 private:
  void give_back(std::unique_ptr<CommandBuffer> buffer);

  std::shared_ptr<Context> context_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<CommandBuffer>> spares_;
};

}  // namespace pumice::hal::vulkan
