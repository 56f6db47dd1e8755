// A buffer that can be pointed elsewhere between submits, so that the CPU's kernels use a call's own arrays in place.
#pragma once

#include <utility>

#include "hal/hal.hpp"

namespace pumice::execute {

class Window final : public hal::Buffer {
 public:
  explicit Window(hal::BufferRange home) : home_(std::move(home)), address_(home_.mapped()) {}

  uint64_t size() const override { return home_.size; }
  std::byte* mapped() const override { return address_; }

  /// The memory must outlive the next submit.
  void look_at(std::byte* address) { address_ = address; }
  void look_home() { address_ = home_.mapped(); }

 private:
  hal::BufferRange home_;
  std::byte* address_;
};

}  // namespace pumice::execute
