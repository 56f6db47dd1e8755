// The devices of all OpenCL platforms that Pumice can use, and what each can do.
#pragma once

#include <vector>

#include "base/target.hpp"
#include "hal/opencl/api.hpp"
#include "pumice/device.hpp"

namespace pumice::hal::opencl {

struct PhysicalDevice {
  Api api;
  cl_platform_id platform = nullptr;
  cl_device_id handle = nullptr;
  DeviceInfo info;
  Target target;
  int version = 1;                              ///< The major one, of OpenCL.
  GetSubgroupInfo get_subgroup_info = nullptr;  ///< If it has cl_khr_subgroups.
};

/// Discrete GPUs come first and CPUs last, whatever the order of their platforms. Throws DeviceError if there is none.
std::vector<PhysicalDevice> find_devices(const Api& api);

}  // namespace pumice::hal::opencl
