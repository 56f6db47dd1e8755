// What the processor and the operating system offer this process.
#include "base/machine.hpp"

#include <algorithm>
#include <fstream>

#include "base/check.hpp"
#include "base/instruction_sets.hpp"
#include "base/integers.hpp"
#include "base/system.hpp"

namespace pumice {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;

/// The positive number that is word `index` of a file. A limit that is not set is "max" or -1.
std::optional<uint64_t> read_limit(const std::filesystem::path& file, int index = 0) {
  std::ifstream stream(file);
  int64_t number = 0;
  for (int word = 0; word <= index; ++word) stream >> number;
  if (!stream || number <= 0) return std::nullopt;
  return number;
}

template <typename T>
void tighten(std::optional<T>& limit, T value) {
  limit = std::min(limit.value_or(value), value);
}

void apply_group(const std::filesystem::path& group, ContainerLimits& limits) {
  const auto apply_quota = [&](std::optional<uint64_t> quota, std::optional<uint64_t> period) {
    if (quota && period)
      tighten(limits.cores, static_cast<int>(std::min<uint64_t>(ceil_div(*quota, *period), INT32_MAX)));
  };
  apply_quota(read_limit(group / "cpu.max"), read_limit(group / "cpu.max", 1));
  apply_quota(read_limit(group / "cpu.cfs_quota_us"), read_limit(group / "cpu.cfs_period_us"));
  for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
    if (const auto bytes = read_limit(group / name)) tighten(limits.memory_bytes, *bytes);
  }
}

}  // namespace

Processor describe_processor() {
  const auto [model, vendor] = os::processor_name();
  Processor processor = {model.empty() ? "CPU" : model, vendor, find_instruction_sets()};
  if (processor.vendor == "AuthenticAMD") processor.vendor = "AMD";
  if (processor.vendor == "GenuineIntel") processor.vendor = "Intel";
  return processor;
}

ContainerLimits container_limits(const std::filesystem::path& root) {
  ContainerLimits limits;
  std::ifstream groups(root / "proc/self/cgroup");
  // A line is "number:controllers:path". Version 1 mounts a folder for each; version 2 names no controller.
  for (std::string number, controllers, path;
       std::getline(groups, number, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (!controllers.empty() && !controllers.starts_with("cpu") && controllers != "memory") continue;
    std::filesystem::path group = root / "sys/fs/cgroup" / controllers;
    apply_group(group, limits);
    for (const auto& folder : std::filesystem::path(path).relative_path()) apply_group(group /= folder, limits);
  }
  return limits;
}

void FreeMemory::operator()(std::byte* memory) const {
  if (plain_block == nullptr) os::free_aligned(memory);
  delete[] plain_block;
}

HostMemory allocate_host_memory(size_t bytes) {
#ifndef __SANITIZE_ADDRESS__  // the slack after a small block would hide an overrun
  // glibc's aligned allocation bypasses its cache of small blocks, and can take longer than a small model does.
  if (constexpr size_t kSmallBytes = 512; bytes <= kSmallBytes) {
    auto* block = new std::byte[round_up(std::max<size_t>(bytes, 1), kCacheLineBytes) + kCacheLineBytes - 1];
    return {block + -reinterpret_cast<uintptr_t>(block) % kCacheLineBytes, {block}};
  }
#endif
  const bool is_huge = bytes >= 2 * kHugePageBytes;
  const size_t alignment = is_huge ? kHugePageBytes : kCacheLineBytes;
  HostMemory memory;
  if (bytes <= SIZE_MAX / 2)
    memory.reset(os::allocate_aligned(alignment, round_up(std::max<size_t>(bytes, 1), kCacheLineBytes)));
  if (!memory)
    throw DeviceError(DeviceError::Reason::kOutOfMemory, fmt::format("the host has no room for {} bytes", bytes));
  if (is_huge) os::prefer_huge_pages({memory.get(), bytes / kHugePageBytes * kHugePageBytes});
  return memory;
}

}  // namespace pumice
