// Checks on what a GPU is asked to do. A driver may do anything with a command that fails them, so none reaches it.
#pragma once

#include <string_view>

#include "base/check.hpp"
#include "hal/hal.hpp"

namespace pumice::hal {

/// The buffer of `range`, which must lie within it and belong to the device of `context`.
template <typename OwnBuffer, typename Context>
const OwnBuffer& checked_buffer(const BufferRange& range, const Context& context) {
  const auto* buffer = dynamic_cast<const OwnBuffer*>(range.buffer.get());
  if (buffer == nullptr || !buffer->belongs_to(context))
    internal_error("a buffer is used on a device other than its own");
  const uint64_t size = padded_size(buffer->size());
  ensure(range.offset <= size && range.size <= size - range.offset, "a range overruns its buffer");
  return *buffer;
}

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
  for (size_t axis = 0; axis < dispatch.workgroups.size(); ++axis) {
    expect(dispatch.workgroups[axis] <= target.max_workgroups[axis], "has more workgroups than the device allows");
  }
}

}  // namespace pumice::hal
