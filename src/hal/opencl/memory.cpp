// Buffers, and the allocator that counts them.
#include "hal/opencl/memory.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "base/integers.hpp"

namespace pumice::hal::opencl {

Block::Block(Context& context, uint64_t size, bool has_shadow) : size_(size) {
  const Api& api = context.api();
  const std::string action = fmt::format("allocate {} bytes", size);
  cl_int result = CL_SUCCESS;
  const auto create = [&](cl_mem_flags flags) -> Owned<cl_mem> {
    cl_mem buffer = api.create_buffer(context.handle(), CL_MEM_READ_WRITE | flags, size, nullptr, &result);
    context.check(result, action);
    return {buffer, {api.release_buffer}};
  };
  on_device_ = create(0);
  // Drivers allocate on first use. Unless that is now, they would run out of memory in the middle of a submit.
  static constexpr cl_uint kWord = 0;
  context.check(
      api.enqueue_write(context.side_queue(), handle(), CL_TRUE, 0, sizeof kWord, &kWord, 0, nullptr, nullptr), action);
  context.check(api.finish(context.side_queue()), action);
  if (!has_shadow) return;

  pinned_ = create(CL_MEM_ALLOC_HOST_PTR);
  void* address = api.enqueue_map(context.side_queue(), pinned_.get(), CL_TRUE, CL_MAP_READ | CL_MAP_WRITE, 0, size, 0,
                                  nullptr, nullptr, &result);
  context.check(result, action);
  shadow_ = {static_cast<std::byte*>(address), Unmap{&context, pinned_.get()}};
}

void Block::Unmap::operator()(std::byte* address) const {
  if (const DriverRelease release; release) {
    context->api().enqueue_unmap(context->side_queue(), pinned, address, 0, nullptr, nullptr);
    context->api().finish(context->side_queue());
  }
}

std::unique_ptr<Block> Allocator::acquire(uint64_t size, bool has_shadow) {
  const std::scoped_lock lock(mutex_);
  const auto refuse = [&](std::string_view reason) {
    context_->fail_out_of_memory(
        fmt::format("could not allocate {} bytes beside the {} in use ({})", size, stats_.live_bytes, reason));
  };
  const Target& target = context_->target();
  if (size > target.max_buffer_bytes) refuse(fmt::format("a buffer may have at most {}", target.max_buffer_bytes));
  if (size > limit_bytes_ - stats_.live_bytes) refuse(fmt::format("the limit is {}", limit_bytes_));

  const uint64_t padded =
      std::min(round_up(std::max<uint64_t>(size, 1), target.binding_alignment), target.max_buffer_bytes);
  auto block = std::make_unique<Block>(*context_, padded, has_shadow);
  stats_.reserved_bytes += block->reserved_bytes();
  ++stats_.live_buffers;
  stats_.live_bytes += size;
  stats_.peak_bytes = std::max(stats_.peak_bytes, stats_.live_bytes);
  return block;
}

void Allocator::release(uint64_t size, std::unique_ptr<Block> block) {
  const std::scoped_lock lock(mutex_);
  --stats_.live_buffers;
  stats_.live_bytes -= size;
  stats_.reserved_bytes -= block->reserved_bytes();
  block.reset();  // now, while the caller holds the gate
}

void Allocator::reset_peak() {
  const std::scoped_lock lock(mutex_);
  stats_.peak_bytes = stats_.live_bytes;
}

MemoryStats Allocator::stats() const {
  const std::scoped_lock lock(mutex_);
  MemoryStats stats = stats_;
  stats.budget_bytes = std::min(context_->info().memory_bytes / 5 * 4, limit_bytes_);  // others need some
  return stats;
}

Buffer::Buffer(std::shared_ptr<Allocator> allocator, uint64_t size, Memory memory)
    : allocator_(std::move(allocator)), size_(size), block_(allocator_->acquire(size, memory != Memory::kDevice)) {}

Buffer::~Buffer() {
  if (const DriverRelease release; release) allocator_->release(size_, std::move(block_));
}

bool Buffer::belongs_to(const Context& context) const { return allocator_->context_.get() == &context; }

std::byte* Buffer::mapped() const {
  require_gate_open();  // the driver unmaps it at exit, and in a child it is either absent or the parent's
  return block_->shadow();
}

}  // namespace pumice::hal::opencl
