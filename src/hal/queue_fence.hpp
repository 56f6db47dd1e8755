// The fence of a GPU queue whose submits are numbered and finish in order.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <utility>

#include "base/activity.hpp"
#include "hal/hal.hpp"
#include "hal/process_gate.hpp"

namespace pumice::hal {

/// Work that is known to be done can still be waited for once the process gate has closed.
template <typename Queue>
class QueueFence final : public Fence {
 public:
  QueueFence(std::shared_ptr<Queue> queue, uint64_t serial) : queue_(std::move(queue)), serial_(serial) {}

  bool is_done() override {
    if (queue_->is_known_done(serial_)) return true;
    const DriverCall call;
    return queue_->is_done(serial_);
  }

  void wait() override {
    if (queue_->is_known_done(serial_)) return;
    const DriverCall call;
    while (can_be_cancelled() && !queue_->wait_for(serial_, kPatience)) check_cancelled();
    queue_->wait(serial_);
  }

 private:
  static constexpr std::chrono::milliseconds kPatience{50};

  std::shared_ptr<Queue> queue_;
  uint64_t serial_;
};

}  // namespace pumice::hal
