// Checking a dispatch against a GPU's limits. A driver may do anything with one that breaks them, so none reaches it.
#pragma once

#include <string_view>

#include "base/check.hpp"
#include "hal/hal.hpp"

namespace pumice::hal {

inline void check_limits(const Dispatch& dispatch, std::string_view kernel, size_t bindings, const Target& target) {
  const auto expect = [&](bool condition, std::string_view problem) {
    if (!condition) internal_error(fmt::format("a dispatch of kernel {:?} {}", kernel, problem));
  };
  expect(dispatch.bindings.size() == bindings, "has the wrong number of bindings");
  for (const BufferRange& binding : dispatch.bindings) {
    expect(binding.size > 0, "binds an empty range");
    expect(binding.size <= target.max_binding_bytes, "binds a longer range than the device allows");
    expect(binding.offset % target.binding_alignment == 0, "binds a range that is not aligned");
  }
  for (size_t axis = 0; axis < dispatch.groups.size(); ++axis) {
    expect(dispatch.groups[axis] <= target.max_groups[axis], "has more groups than the device allows");
  }
}

}  // namespace pumice::hal
