// A list's commands as Vulkan runs them under one binding table: descriptor sets and command buffers.
//
// Updating a descriptor set invalidates each command buffer that binds it, and Vulkan 1.1 has no way around that. So
// when a slot changes, the command buffers that name it are recorded again. They are cut up as they are, so that long
// runs of commands that did not change get command buffers of their own, which the next change can leave alone. An
// encoding whose table never changes stays one command buffer.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "hal/binding_table.hpp"
#include "hal/vulkan/command_buffer.hpp"

namespace pumice::hal::vulkan {

/// For one thread at a time. It keeps nothing alive that its commands name.
class Encoding {
 public:
  /// The commands must outlive any call of `bind`. With `timestamps`, they run one at a time, with a timestamp before
  /// the first and after each.
  Encoding(std::shared_ptr<Context> context, std::span<const Command> commands, VkQueryPool timestamps);

  const BoundTable& table() const { return table_; }
  /// It must not be pending, and is of no use once this has thrown.
  void bind(BindingTable table, SpareCommandBuffers& spares);
  void append_handles(std::vector<VkCommandBuffer>& handles) const;

  /// The queue's number for the last submit of it.
  uint64_t last_submit() const { return last_submit_; }
  void note_submit(uint64_t serial) { last_submit_ = serial; }

 private:
  /// The commands from `begin` up to `end`, in one command buffer.
  struct Run {
    size_t begin = 0;
    size_t end = 0;
    std::shared_ptr<CommandBuffer> buffer;
  };

  void allocate_sets();
  void write_sets(const std::vector<bool>& is_dirty, BindingTable table);
  void record(const Run& run, BindingTable table);

  std::shared_ptr<Context> context_;
  std::span<const Command> commands_;
  VkQueryPool timestamps_;
  BoundTable table_;
  Owned<VkDescriptorPool> descriptors_;
  std::vector<CommandBuffer::Bindings> bindings_;  // by command
  std::vector<Run> runs_;
  uint64_t last_submit_ = 0;
};

}  // namespace pumice::hal::vulkan
