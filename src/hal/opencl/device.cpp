// An OpenCL device, as the rest of Pumice sees it.
#include "hal/opencl/device.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "hal/opencl/program.hpp"
#include "hal/opencl/queue.hpp"
#include "hal/queue_fence.hpp"
#include "hal/reclaim.hpp"

namespace pumice::hal::opencl {
namespace {

class OpenClDevice final : public Device {
 public:
  OpenClDevice(std::shared_ptr<Context> context, uint64_t limit_bytes)
      : context_(std::move(context)),
        allocator_(std::make_shared<Allocator>(context_, limit_bytes)),
        queue_(std::make_shared<Queue>(context_)) {}

  const DeviceInfo& info() const override { return context_->info(); }
  const Target& target() const override { return context_->target(); }
  bool is_lost() const override { return context_->is_lost() || is_gate_closed(); }

  std::shared_ptr<hal::Buffer> allocate(uint64_t size, Memory memory) override {
    const DriverCall call = start_work();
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
  }

  void write(const BufferRange& destination, std::span<const std::byte> bytes) override {
    const DriverCall call = start_work();
    const Block& block = settle(destination, bytes.size());
    if (block.shadow() != nullptr) {
      std::ranges::copy(bytes, block.shadow() + destination.offset);
    } else if (!bytes.empty()) {
      context_->check(context_->api().enqueue_write(context_->main_queue(), block.handle(), CL_TRUE, destination.offset,
                                                    bytes.size(), bytes.data(), 0, nullptr, nullptr),
                      "write a buffer");
      // A blocking write promises only that the bytes were taken.
      context_->check(context_->api().finish(context_->main_queue()), "write a buffer");
    }
  }

  void read(const BufferRange& source, std::span<std::byte> bytes) override {
    const DriverCall call = start_work();
    const Block& block = settle(source, bytes.size());
    if (block.shadow() != nullptr) {
      std::copy_n(block.shadow() + source.offset, bytes.size(), bytes.begin());
    } else if (!bytes.empty()) {
      context_->check(context_->api().enqueue_read(context_->main_queue(), block.handle(), CL_TRUE, source.offset,
                                                   bytes.size(), bytes.data(), 0, nullptr, nullptr),
                      "read a buffer");
    }
  }

  std::shared_ptr<hal::Program> build(ProgramSource source) override {
    const DriverCall call = start_work(DriverCall::Kind::kSetUp);
    const auto* kernel = std::get_if<OpenClKernel>(&source.code);
    if (kernel == nullptr) fail<UnsupportedError>("{} cannot run {:?}, which is not OpenCL C", info().uri, source.name);
    return std::make_shared<Program>(context_, std::move(source.name), *kernel, source.binary);
  }

  std::shared_ptr<hal::CommandList> record(std::vector<Command> commands) override {
    const DriverCall call = start_work();
    return std::make_shared<CommandList>(context_, std::move(commands));
  }

  std::shared_ptr<Fence> submit(std::span<const std::shared_ptr<hal::CommandList>> lists, BindingTable table) override {
    const DriverCall call = start_work();
    const auto own = [&](const auto& list) -> CommandList& { return CommandList::of(list.get(), *context_); };
    if (std::ranges::all_of(lists, &CommandList::is_warm, own)) return fence_of(queue_->submit(lists, table));

    // The driver may compile now, on a thread of its own, and register exit handlers that ours must precede.
    const DriverCall first_launch(DriverCall::Kind::kSetUp);
    const uint64_t serial = queue_->submit(lists, table);
    queue_->wait(serial);
    for (const auto& list : lists) own(list).note_run();
    return fence_of(serial);
  }

  std::vector<double> time_dispatches(const std::vector<Command>& commands) override {
    const DriverCall call = start_work(DriverCall::Kind::kSetUp);
    return queue_->time(CommandList(context_, commands));
  }

 private:
  /// Passes the gate for a call that puts the device to work, which a lost one refuses.
  DriverCall start_work(DriverCall::Kind kind = DriverCall::Kind::kPlain) const {
    context_->require_not_lost();
    return DriverCall(kind);
  }

  /// The memory for a transfer of `bytes`, once all submitted work is done.
  const Block& settle(const BufferRange& range, size_t bytes) {
    ensure(bytes <= range.size, "a transfer is longer than its range");
    queue_->wait_for_all();
    return Buffer::of(range, *context_).block();
  }

  std::shared_ptr<Fence> fence_of(uint64_t serial) const { return std::make_shared<QueueFence<Queue>>(queue_, serial); }

  std::shared_ptr<Context> context_;
  std::shared_ptr<Allocator> allocator_;
  std::shared_ptr<Queue> queue_;
};

}  // namespace

std::shared_ptr<Device> open_device(PhysicalDevice physical, uint64_t limit_bytes) {
  return std::make_shared<OpenClDevice>(std::make_shared<Context>(std::move(physical)), limit_bytes);
}

}  // namespace pumice::hal::opencl
