// Device URIs: `driver[://[index or UUID][?key=value&...]]`.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "hal/hal.hpp"

namespace pumice::hal {

struct DeviceUri {
  std::string driver;  ///< In lower case.
  std::string device;  ///< An index or a UUID, in lower case. Empty for the driver's first device.
  DeviceOptions options;

  bool selects(const DeviceInfo& info) const;
};

/// Throws InputError if `text` does not have the form. Whether such a device exists is not its concern.
DeviceUri parse_uri(std::string_view text);

/// The entries of a comma-separated list.
std::vector<std::string> split_uris(std::string_view list);

/// The one spelling of a URI: "vulkan://0?cores=4&subgroups=0".
std::string format_uri(std::string_view driver, int device_id, const DeviceOptions& options = {});

std::string format_uuid(std::span<const uint8_t, 16> bytes);

}  // namespace pumice::hal
