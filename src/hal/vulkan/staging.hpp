// Moving bytes between the host and memory that it cannot map, through a bounded amount that it can.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <span>

#include "hal/vulkan/memory.hpp"
#include "hal/vulkan/queue.hpp"

namespace pumice::hal::vulkan {

/// Each transfer has a lane to itself, so that threads copy side by side. A lane holds two chunks: the host works on
/// one while the device works on the other.
class Staging {
 public:
  Staging(std::shared_ptr<Context> context, std::shared_ptr<Allocator> allocator, std::shared_ptr<Queue> queue)
      : context_(std::move(context)), allocator_(std::move(allocator)), queue_(std::move(queue)) {}

  void write(const BufferRange& destination, std::span<const std::byte> bytes);
  void read(const BufferRange& source, std::span<std::byte> bytes);
  /// Frees the lanes that are not in use.
  void trim();

 private:
  struct Chunk;
  struct Lane {
    std::mutex mutex;
    std::array<std::shared_ptr<Chunk>, 2> chunks;  // made on demand
  };

  /// Gives it locked.
  Lane& take_lane();
  /// The chunk for the bytes at `offset` of a transfer, once its last copy is done.
  const std::shared_ptr<Chunk>& idle_chunk(Lane& lane, uint64_t offset);
  void start_copy(const std::shared_ptr<Chunk>& chunk, const Copy& copy);

  std::shared_ptr<Context> context_;
  std::shared_ptr<Allocator> allocator_;
  std::shared_ptr<Queue> queue_;
  std::array<Lane, 8> lanes_;  // as many copying threads as it takes to fill the bus
  std::atomic<size_t> turn_ = 0;
};

}  // namespace pumice::hal::vulkan
