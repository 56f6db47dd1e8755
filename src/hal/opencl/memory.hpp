// Buffers, and the allocator that counts them.
#pragma once

#include <memory>
#include <mutex>

#include "hal/command_checks.hpp"
#include "hal/hal.hpp"
#include "hal/opencl/context.hpp"

namespace pumice::hal::opencl {

/// Memory of the device, and for a mapped buffer its shadow on the host (see shadows.hpp).
class Block {
 public:
  Block(Context& context, uint64_t size, bool has_shadow);

  uint64_t size() const { return size_; }
  uint64_t reserved_bytes() const { return shadow_ ? 2 * size_ : size_; }
  cl_mem handle() const { return on_device_.get(); }
  std::byte* shadow() const { return shadow_.get(); }

 private:
  struct Unmap {
    Context* context;
    cl_mem pinned;
    void operator()(std::byte* address) const;
  };

  uint64_t size_;
  Owned<cl_mem> on_device_;
  Owned<cl_mem> pinned_;  // only lends its page-locked memory to the shadow: no command names it while it is mapped
  std::unique_ptr<std::byte, Unmap> shadow_;
};

class Allocator {
 public:
  Allocator(std::shared_ptr<Context> context, uint64_t limit_bytes)
      : context_(std::move(context)), limit_bytes_(limit_bytes) {}

  MemoryStats stats() const;
  void reset_peak();

 private:
  friend class Buffer;

  std::unique_ptr<Block> acquire(uint64_t size, bool has_shadow);
  void release(uint64_t size, std::unique_ptr<Block> block);

  std::shared_ptr<Context> context_;
  uint64_t limit_bytes_;
  mutable std::mutex mutex_;
  MemoryStats stats_;
};

class Buffer final : public hal::Buffer {
 public:
  Buffer(std::shared_ptr<Allocator> allocator, uint64_t size, Memory memory);
  ~Buffer() override;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  static const Buffer& of(const BufferRange& range, const Context& context) {
    return checked_buffer<Buffer>(range, context);
  }
  bool belongs_to(const Context& context) const;

  uint64_t size() const override { return size_; }
  std::byte* mapped() const override;
  const Block& block() const { return *block_; }

 private:
  std::shared_ptr<Allocator> allocator_;
  uint64_t size_;
  std::unique_ptr<Block> block_;
};

}  // namespace pumice::hal::opencl
