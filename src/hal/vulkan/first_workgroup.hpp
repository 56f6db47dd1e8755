// Makes a shader able to start at any workgroup of its grid.
//
// vkCmdDispatchBase is meant for that, but a pipeline that was made for it gave wrong ids on NVIDIA's driver 580.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace pumice::hal::vulkan {

/// The same shader, but it adds three words of push constants to its WorkgroupId, which it must load whole.
std::vector<uint32_t> add_first_workgroup(std::span<const uint32_t> shader);

}  // namespace pumice::hal::vulkan
