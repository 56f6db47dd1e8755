// What the processor and the operating system offer this process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/target.hpp"

namespace pumice {

struct Processor {
  std::string name;
  std::string vendor;
  std::vector<InstructionSet> instruction_sets;  ///< Those that it runs, from the baseline to the best.
};

Processor describe_processor();

struct ContainerLimits {
  std::optional<int> cores;  ///< The quota of processor time, rounded up.
  std::optional<uint64_t> memory_bytes;
};

/// The tightest limits on the process's control groups and their ancestors, in the file system under `root`.
ContainerLimits container_limits(const std::filesystem::path& root = "/");

struct FreeMemory {
  std::byte* plain_block = nullptr;  ///< What to free instead, if the memory was aligned within a block from `new`.
  void operator()(std::byte* memory) const;
};
using HostMemory = std::unique_ptr<std::byte, FreeMemory>;

inline constexpr size_t kCacheLineBytes = 64;

/// Whole, aligned cache lines with undefined contents, in huge pages if there are many. Throws DeviceError.
HostMemory allocate_host_memory(size_t bytes);

}  // namespace pumice
