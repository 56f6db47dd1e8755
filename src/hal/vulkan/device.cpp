// A Vulkan device, as the rest of Pumice sees it.
#include "hal/vulkan/device.hpp"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <optional>

#include "base/check.hpp"
#include "hal/queue_fence.hpp"
#include "hal/reclaim.hpp"
#include "hal/vulkan/command_list.hpp"
#include "hal/vulkan/memory.hpp"
#include "hal/vulkan/program.hpp"
#include "hal/vulkan/queue.hpp"
#include "hal/vulkan/staging.hpp"

namespace pumice::hal::vulkan {
namespace {

/// A call that puts the device to work, which a lost one refuses.
class Work {
 public:
  explicit Work(const Context& context, DriverCall::Kind kind = DriverCall::Kind::kPlain) : call_(kind) {
    context.require_not_lost();
  }

 private:
  DriverCall call_;
};

class VulkanDevice final : public Device {
 public:
  VulkanDevice(std::shared_ptr<Context> context, uint64_t limit_bytes)
      : context_(std::move(context)),
        allocator_(std::make_shared<Allocator>(context_, limit_bytes)),
        queue_(std::make_shared<Queue>(context_)),
        spares_(std::make_shared<SpareCommandBuffers>(context_)),
        staging_(context_, allocator_, queue_) {}

  const DeviceInfo& info() const override { return context_->physical().info; }
  const Target& target() const override { return context_->target(); }
  bool is_lost() const override { return context_->is_lost() || is_gate_closed(); }

  std::shared_ptr<hal::Buffer> allocate(uint64_t size, Memory memory) override {
    const Work work(*context_);
    return allocate_or_reclaim(*this, *queue_, [&] { return std::make_shared<Buffer>(allocator_, size, memory); });
  }

  MemoryStats memory_stats() const override {
    const DriverCall call;
    queue_->retire();
    return allocator_->stats();
  }

  void reset_peak() override {
    const DriverCall call;
    allocator_->reset_peak();
  }

  void trim() override {
    const DriverCall call;
    queue_->retire();
    drop_encodings();
    spares_->trim();
    staging_.trim();
    allocator_->trim();
  }

  void write(const BufferRange& destination, std::span<const std::byte> bytes) override {
    const Work work(*context_);
    ensure(bytes.size() <= destination.size, "a write is longer than its range");
    if (Buffer::of(destination, *context_).memory() == Memory::kDevice) {
      staging_.write(destination, bytes);
      return;
    }
    queue_->wait_for_all();
    std::copy_n(bytes.data(), bytes.size(), destination.mapped());
  }

  void read(const BufferRange& source, std::span<std::byte> bytes) override {
    const Work work(*context_);
    ensure(bytes.size() <= source.size, "a read is longer than its range");
    if (Buffer::of(source, *context_).memory() != Memory::kReadback) {
      staging_.read(source, bytes);
      return;
    }
    queue_->wait_for_all();
    std::copy_n(source.mapped(), bytes.size(), bytes.begin());
  }

  std::shared_ptr<hal::Program> build(ProgramSource source) override {
    const Work work(*context_, DriverCall::Kind::kSetUp);
    const auto* kernel = std::get_if<SpirvKernel>(&source.code);
    if (kernel == nullptr) fail<UnsupportedError>("{} cannot run {:?}, which is not SPIR-V", info().uri, source.name);
    return std::make_shared<Program>(context_, std::move(source.name), *kernel, source.binary);
  }

  std::shared_ptr<hal::CommandList> record(std::vector<Command> commands) override {
    const Work work(*context_);
    auto list = std::make_shared<CommandList>(context_, spares_, std::move(commands));
    if (list->names_slots()) {
      const std::scoped_lock lock(mutex_);
      std::erase_if(lists_with_slots_, [](const auto& known) { return known.expired(); });
      lists_with_slots_.push_back(list);
    }
    return list;
  }

  std::shared_ptr<Fence> submit(std::span<const std::shared_ptr<hal::CommandList>> lists, BindingTable table) override {
    const Work work(*context_);
    std::vector<std::shared_ptr<Encoding>> encodings;
    std::vector<VkCommandBuffer> handles;
    std::optional<DriverCall> first_launch;
    for (const auto& list : lists) {
      encodings.emplace_back(own(list).take_encoding(table, *queue_))->append_handles(handles);
      if (!first_launch && !own(list).is_warm()) first_launch.emplace(DriverCall::Kind::kSetUp);
    }
    Queue::Owners owners;
    owners.reserve(2 * lists.size() + table.size());
    owners.insert(owners.end(), encodings.begin(), encodings.end());
    owners.insert(owners.end(), lists.begin(), lists.end());
    for (const BufferRange& entry : table) {
      if (entry.buffer) owners.push_back(entry.buffer);
    }
    const uint64_t serial = queue_->submit(handles, std::move(owners));
    for (size_t index = 0; index < lists.size(); ++index) {
      encodings[index]->note_submit(serial);
      own(lists[index]).put_back(std::move(encodings[index]));
    }
    if (first_launch) {
      // The driver may compile now, on a thread of its own, and register exit handlers that ours must precede.
      queue_->wait(serial);
      for (const auto& list : lists) own(list).note_run();
    }
    return std::make_shared<QueueFence<Queue>>(queue_, serial);
  }

  std::vector<double> time_dispatches(const std::vector<Command>& commands) override {
    const Work work(*context_);
    if (context_->physical().timestamp_bits == 0) return time_on_the_host(commands);
    const auto list = std::make_shared<CommandList>(context_, spares_, commands, CommandList::Timing::kOn);
    submit(std::array<std::shared_ptr<hal::CommandList>, 1>{list}, {})->wait();
    return list->dispatch_seconds();
  }

 private:
  CommandList& own(const std::shared_ptr<hal::CommandList>& list) const {
    return CommandList::of(list.get(), *context_);
  }

  std::vector<double> time_on_the_host(const std::vector<Command>& commands) {
    queue_->wait_for_all();
    std::vector<double> seconds;
    for (const Command& command : commands) {
      const std::array lists = {record({command})};
      const auto start = std::chrono::steady_clock::now();
      submit(lists, {})->wait();
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      if (std::holds_alternative<Dispatch>(command)) seconds.push_back(taken.count());
    }
    return seconds;
  }

  // Their descriptor sets and command buffers take memory too, and most name buffers that a trim has just freed.
  void drop_encodings() {
    const std::scoped_lock lock(mutex_);
    for (const std::weak_ptr<CommandList>& known : lists_with_slots_) {
      if (const std::shared_ptr<CommandList> list = known.lock()) list->drop_encodings();
    }
  }

  std::shared_ptr<Context> context_;
  std::shared_ptr<Allocator> allocator_;
  std::shared_ptr<Queue> queue_;
  std::shared_ptr<SpareCommandBuffers> spares_;
  Staging staging_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<CommandList>> lists_with_slots_;
};

}  // namespace

std::shared_ptr<Device> open_device(const PhysicalDevice& physical, const Capabilities& capabilities,
                                    uint64_t limit_bytes) {
  return std::make_shared<VulkanDevice>(std::make_shared<Context>(physical, capabilities), limit_bytes);
}

}  // namespace pumice::hal::vulkan
