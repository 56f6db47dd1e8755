// A client: one Pumice device, as PJRT describes it.
#pragma once

#include <string>

#include "pjrt/api.hpp"
#include "pumice/device.hpp"

namespace pumice::pjrt {

inline constexpr std::string_view kMemoryKind = "device";

/// It outlives its buffers and executables.
struct Client {
  explicit Client(Device opened);
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;

  /// Serves wherever PJRT asks for a list of devices or of memories.
  api::List<Client*> as_list() const { return {&self, 1}; }

  const Device device;
  const std::string version;
  const std::string description;
  Client* const self = this;
};

}  // namespace pumice::pjrt
