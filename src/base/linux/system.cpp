// The calls to the operating system that are Linux's own.
#include "base/system.hpp"

#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

namespace pumice::os {

ProcessorName processor_name() {
  ProcessorName name;
  std::ifstream facts("/proc/cpuinfo");
  for (std::string line; std::getline(facts, line) && !line.empty();) {
    const size_t colon = line.find(": ");
    if (colon == std::string::npos) continue;
    if (line.starts_with("model name")) name.model = line.substr(colon + 2);
    if (line.starts_with("vendor_id")) name.vendor = line.substr(colon + 2);
  }
  return name;
}

std::optional<int> allowed_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? std::optional(CPU_COUNT(&allowed)) : std::nullopt;
}

void prefer_huge_pages(std::span<std::byte> memory) { madvise(memory.data(), memory.size(), MADV_HUGEPAGE); }
void prefer_small_pages(std::span<std::byte> memory) { madvise(memory.data(), memory.size(), MADV_NOHUGEPAGE); }
void trim_heap() { malloc_trim(0); }

void name_this_thread(const char* name) { pthread_setname_np(pthread_self(), name); }
bool is_main_thread() { return syscall(SYS_gettid) == getpid(); }  // glibc 2.28 has no gettid()

void at_exit(void (*handler)(std::optional<int> status)) {
  on_exit([](int status, void* function) { reinterpret_cast<decltype(handler)>(function)(status); },
          reinterpret_cast<void*>(handler));
}

}  // namespace pumice::os
