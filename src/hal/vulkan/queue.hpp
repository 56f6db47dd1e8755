// Submitting work, and keeping what it uses alive until it is done.
#pragma once

#include <atomic>
#include <chrono>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "hal/vulkan/context.hpp"

namespace pumice::hal::vulkan {

/// Submits are numbered from 1, and finish in that order.
///
/// What work owns holds the context but never the queue, so there is no cycle: when the queue's last owner lets go, it
/// waits for the work and releases the rest.
class Queue {
 public:
  using Owners = std::vector<std::shared_ptr<const void>>;

  explicit Queue(std::shared_ptr<Context> context);
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  uint64_t submit(std::span<const VkCommandBuffer> commands, Owners owners);

  /// Whether an earlier look found the submit finished. It calls no driver.
  bool is_known_done(uint64_t serial) const { return serial <= finished_; }
  bool is_done(uint64_t serial);
  /// Whether the submit finished within `patience`.
  bool wait_for(uint64_t serial, std::chrono::nanoseconds patience);
  void wait(uint64_t serial);
  void wait_for_all() { wait(submitted_); }

  /// Releases what finished work owns. It never throws, and on a lost device all work counts as finished.
  void retire();

 private:
  /// Fences are used again and again, so that a warm submit creates nothing.
  struct Submit {
    Owned<VkFence> fence;
    uint64_t serial = 0;
    int waiters = 0;  // they use the fence without the lock, so it is not reset until they have left
    Owners owners;
  };
  using Submits = std::list<Submit>;

  Submits::iterator reuse_or_create_fence();
  VkResult block_on(VkFence fence, std::chrono::nanoseconds patience) const;
  void collect(Owners& released);

  std::shared_ptr<Context> context_;
  VkQueue handle_;
  ExitDrain exit_drain_;
  bool polls_;

  std::mutex mutex_;  // also serves as the lock that Vulkan wants on a queue
  Submits pending_;
  Submits idle_;
  std::atomic<uint64_t> submitted_ = 0;
  std::atomic<uint64_t> finished_ = 0;
};

}  // namespace pumice::hal::vulkan
