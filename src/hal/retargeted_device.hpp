// A device that is described otherwise than its driver describes it, so that it gets other kernels.
#pragma once

#include <utility>

#include "hal/forwarding_device.hpp"

namespace pumice::hal {

class RetargetedDevice : public ForwardingDevice {
 public:
  /// `target` must promise nothing that the device lacks.
  RetargetedDevice(std::shared_ptr<Device> inner, const Target& target)
      : ForwardingDevice(std::move(inner)), target_(target) {}

  const Target& target() const override { return target_; }

 private:
  Target target_;
};

}  // namespace pumice::hal
