// Buffers, and the allocator that carves them out of a device's memory.
#pragma once

#include <array>
#include <memory>
#include <mutex>

#include "hal/command_checks.hpp"
#include "hal/hal.hpp"
#include "hal/vulkan/context.hpp"

struct VmaAllocator_T;
struct VmaAllocation_T;

namespace pumice::hal::vulkan {

class Allocator;

/// Staging buffers are the driver's own: they count as reserved memory, but not as live.
enum class Purpose : uint8_t { kUser, kStaging };

class Buffer final : public hal::Buffer {
 public:
  Buffer(std::shared_ptr<Allocator> allocator, uint64_t size, Memory memory, Purpose purpose = Purpose::kUser);
  ~Buffer() override;
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  static const Buffer& of(const BufferRange& range, const Context& context) {
    return checked_buffer<Buffer>(range, context);
  }
  bool belongs_to(const Context& context) const;

  uint64_t size() const override { return size_; }
  std::byte* mapped() const override;
  Memory memory() const { return memory_; }
  VkBuffer handle() const { return handle_; }

 private:
  friend class Allocator;

  std::shared_ptr<Allocator> allocator_;
  uint64_t size_;
  Memory memory_;
  Purpose purpose_;
  VkBuffer handle_ = VK_NULL_HANDLE;
  VmaAllocation_T* allocation_ = nullptr;
  std::byte* mapped_ = nullptr;
};

class Allocator {
 public:
  /// Live buffers may take up to `limit_bytes` together.
  Allocator(std::shared_ptr<Context> context, uint64_t limit_bytes)
      : context_(std::move(context)), limit_bytes_(limit_bytes) {}
  ~Allocator();
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;

  MemoryStats stats() const;
  void reset_peak();
  void trim();

 private:
  friend class Buffer;

  /// VMA keeps one empty block in hand until it is destroyed. So each kind of memory has a VMA of its own, made on
  /// demand, which `trim` can destroy while the other kinds are in use.
  struct Pool {
    VmaAllocator_T* vma = nullptr;
    uint64_t buffers = 0;
  };

  void acquire(Buffer& buffer);
  void release(const Buffer& buffer);
  VmaAllocator_T* create_vma(Memory memory);
  uint64_t budget_bytes() const;

  std::shared_ptr<Context> context_;
  uint64_t limit_bytes_;
  mutable std::mutex mutex_;
  std::array<Pool, 3> pools_;  // by Memory
  MemoryStats stats_;
};

}  // namespace pumice::hal::vulkan
