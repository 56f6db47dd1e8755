// Submitting work, and keeping what it uses alive until it is done.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "hal/opencl/command_list.hpp"

namespace pumice::hal::opencl {

/// Submits are numbered from 1, and finish in that order.
class Queue {
 public:
  explicit Queue(std::shared_ptr<Context> context) : context_(std::move(context)) {}
  ~Queue();
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  uint64_t submit(std::span<const std::shared_ptr<hal::CommandList>> lists, BindingTable table);
  /// Runs the list after all submitted work, and gives the seconds that each dispatch took.
  std::vector<double> time(const CommandList& list);

  /// Does not call the driver.
  bool is_known_done(uint64_t serial) const { return serial <= finished_; }
  bool is_done(uint64_t serial);
  /// Whether the submit finished within `patience`.
  bool wait_for(uint64_t serial, std::chrono::nanoseconds patience);
  void wait(uint64_t serial);
  void wait_for_all() { wait(submitted_); }
  /// Releases what finished work held.
  void retire();

 private:
  struct Submit {
    uint64_t serial = 0;
    std::vector<std::shared_ptr<hal::CommandList>> lists;
    std::vector<BufferRange> table;
    ShadowRanges written;
    std::shared_ptr<std::remove_pointer_t<cl_event>> end;  // shared with the threads that wait for it
  };
  using Submits = std::list<Submit>;

  bool has_ended(cl_event event);
  Submits collect();

  std::shared_ptr<Context> context_;
  std::mutex mutex_;
  Submits pending_;
  std::atomic<uint64_t> submitted_ = 0;
  std::atomic<uint64_t> finished_ = 0;
};

}  // namespace pumice::hal::opencl
