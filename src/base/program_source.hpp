// The code of a kernel, as a plain value: what a back end gives to planning, and a device builds.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace pumice {

class ThreadPool;

/// A compute shader with the entry point "main", and storage buffers 0 to `bindings - 1` in set 0.
struct SpirvKernel {
  std::vector<uint32_t> words;
  int bindings = 0;
  bool uses_subgroups = false;  ///< It needs full subgroups of the target's size.
};

/// OpenCL C 1.2 with the kernel "run", which takes a global pointer and a `ulong` byte offset for each binding.
struct OpenClKernel {
  std::string text;
  std::vector<bool> writes;     ///< For each binding, whether the kernel may write it.
  int threads = 1;              ///< In a workgroup, along the first axis.
  bool uses_subgroups = false;  ///< It needs subgroups of at least the target's size.
  bool needs_opencl_2 = false;  ///< It uses an extension that compilers offer only from OpenCL C 2.0 on.
};

/// A kernel for the CPU, called with the address of each binding. Several calls may run at once.
using HostKernel = std::function<void(std::span<std::byte* const> bindings, ThreadPool& threads)>;

struct ProgramSource {
  std::string name;
  std::variant<SpirvKernel, OpenClKernel, HostKernel> code;
  /// Set by a caller that keeps binaries: that of an earlier build of this code by this driver, or else empty.
  std::optional<std::vector<std::byte>> binary = {};
};

/// How many workgroups run a kernel, along each axis.
using Grid = std::array<uint32_t, 3>;

}  // namespace pumice
