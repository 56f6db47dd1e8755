// Keeping mapped buffers in step with the device.
//
// OpenCL 1.2 lets no kernel use a buffer while the host has it mapped. So what the host sees of a mapped buffer is a
// shadow, which holds the truth whenever no submit is writing it. A submit begins by uploading the ranges that it uses,
// and ends by downloading those that it may write. Until it is done, the host must leave those whole ranges alone.
#pragma once

#include <cstdint>
#include <vector>

#include "hal/opencl/memory.hpp"

namespace pumice::hal::opencl {

/// A set of bytes of mapped buffers. It does not keep them alive.
class ShadowRanges {
 public:
  /// Does nothing for a buffer that is not mapped.
  void add(const BufferRange& range, const Context& context);
  void add(const ShadowRanges& other);
  void remove(const ShadowRanges& other);

  /// Both only enqueue their transfers.
  void upload(Context& context, cl_command_queue queue) const;
  void download(Context& context, cl_command_queue queue) const;

 private:
  struct Range {
    const Block* block;
    uint64_t begin;
    uint64_t end;
  };

  void add(Range added);

  std::vector<Range> ranges_;  // none empty, and no two touching
};

}  // namespace pumice::hal::opencl
