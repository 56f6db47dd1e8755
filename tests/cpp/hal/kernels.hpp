// Small kernels for testing drivers, and helpers to run them.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "hal/hal.hpp"

namespace pumice::hal::testing {

using Words = std::vector<uint32_t>;

/// `count` words that differ from those of any other seed.
Words pattern(size_t count, uint32_t seed);
Words sum_of(const Words& left, const Words& right);

BufferRange whole(const std::shared_ptr<Buffer>& buffer);
BufferRange upload(Device& device, const Words& words, Memory memory = Memory::kDevice);
Words download(Device& device, const BufferRange& range);
std::shared_ptr<Fence> submit(Device& device, const std::shared_ptr<CommandList>& list);
void run(Device& device, std::vector<Command> commands);

/// Runs spirv-as, which must be on the path.
Words assemble(const std::string& text);

/// `out[i] = left[i] + right[i]` for `count` words, in the form that the device takes.
class Adder {
 public:
  static constexpr size_t kGroupThreads = 64;  ///< `count` must be a multiple of it.

  Adder(Device& device, size_t count);
  Dispatch operator()(BufferRange left, BufferRange right, BufferRange out) const;

 private:
  std::shared_ptr<Program> program_;
  size_t count_;
};

/// For one workgroup of `threads`: `out[i] = i ^ (size - 1)` by a shuffle, and `out[threads + i] = size`, the
/// subgroup's.
SpirvKernel reverse_lanes_kernel(int threads);

/// For one subgroup: `out = left x right`, all row-major, through one cooperative matrix multiply.
SpirvKernel fragment_kernel(const Target& target);

}  // namespace pumice::hal::testing
