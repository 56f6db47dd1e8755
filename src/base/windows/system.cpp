// The calls to the operating system that standard C++ lacks, for Windows.
#include "base/system.hpp"

#include <malloc.h>
#include <windows.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdlib>
#include <memory>
#include <system_error>

#include "base/activity.hpp"

namespace pumice::os {
namespace {

// Between writes of this size, a call can be cancelled.
constexpr size_t kMaxWrittenBytes = size_t{64} << 20;

[[noreturn]] void throw_last_error() {
  throw std::system_error(static_cast<int>(GetLastError()), std::system_category());
}

}  // namespace

std::optional<int> allowed_cores() {
  DWORD_PTR allowed = 0;
  DWORD_PTR present = 0;
  if (!GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present) || allowed == 0) return std::nullopt;
  return std::popcount(allowed);
}

uint64_t physical_memory_bytes() {
  MEMORYSTATUSEX status = {.dwLength = sizeof status};
  GlobalMemoryStatusEx(&status);
  return status.ullTotalPhys;
}

std::byte* allocate_aligned(size_t alignment, size_t bytes) {
  return static_cast<std::byte*>(_aligned_malloc(bytes, alignment));
}

void free_aligned(std::byte* memory) { _aligned_free(memory); }
void prefer_huge_pages(std::span<std::byte> /*memory*/) {}  // they need a privilege there

void name_this_thread(const char* /*name*/) {}
bool is_main_thread() { return false; }  // Windows has none: a process outlives any of its threads

void at_fork(void (* /*before*/)(), void (* /*in_parent*/)(), void (* /*in_child*/)()) {}

void at_exit(void (*handler)(int status)) {
  static std::atomic<void (*)(int)> latest;  // the library has one handler, which it registers many times
  latest = handler;
  static_cast<void>(std::atexit([] { latest.load()(0); }));
}

void write_new_file(const std::filesystem::path& path, std::span<const std::span<const std::byte>> parts) {
  HANDLE opened = CreateFileW(path.c_str(), GENERIC_WRITE, 0, nullptr, CREATE_NEW, FILE_ATTRIBUTE_NORMAL, nullptr);
  if (opened == INVALID_HANDLE_VALUE) throw_last_error();
  const std::shared_ptr<void> file(opened, CloseHandle);
  for (std::span<const std::byte> rest : parts) {
    for (DWORD written = 0; !rest.empty(); rest = rest.subspan(written)) {
      check_cancelled();
      const auto wanted = static_cast<DWORD>(std::min(rest.size(), kMaxWrittenBytes));
      if (!WriteFile(opened, rest.data(), wanted, &written, nullptr)) throw_last_error();
    }
  }
  if (!FlushFileBuffers(opened)) throw_last_error();
}

}  // namespace pumice::os
