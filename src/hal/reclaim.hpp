// What a GPU device does before it says that it is out of memory.
#pragma once

#include "hal/hal.hpp"
#include "pumice/errors.hpp"

namespace pumice::hal {

template <typename Queue, typename Allocate>
std::shared_ptr<Buffer> allocate_or_reclaim(Device& device, Queue& queue, const Allocate& allocate) {
  queue.retire();
  try {
    return allocate();
  } catch (const DeviceError& error) {
    if (error.reason() != DeviceError::Reason::kOutOfMemory) throw;
  }
  queue.wait_for_all();  // work in flight may be all that still holds some buffers
  device.trim();
  return allocate();
}

}  // namespace pumice::hal
