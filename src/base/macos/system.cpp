// The calls to the operating system that are macOS's own.
#include "base/system.hpp"

#include <malloc/malloc.h>
#include <pthread.h>
#include <sys/sysctl.h>

#include <array>
#include <atomic>
#include <cstdlib>

#include "base/shared_library.hpp"

namespace pumice::os {

ProcessorName processor_name() {
  std::array<char, 256> model = {};
  size_t bytes = model.size() - 1;
  sysctlbyname("machdep.cpu.brand_string", model.data(), &bytes, nullptr, 0);
  return {.model = model.data(), .vendor = "Apple"};
}

std::optional<int> allowed_cores() { return std::nullopt; }  // every process may use them all

void prefer_huge_pages(std::span<std::byte> /*memory*/) {}  // Apple silicon has none
void prefer_small_pages(std::span<std::byte> /*memory*/) {}
void trim_heap() { malloc_zone_pressure_relief(nullptr, 0); }

void name_this_thread(const char* name) { pthread_setname_np(name); }
bool is_main_thread() { return pthread_main_np() != 0; }

void at_exit(void (*handler)(std::optional<int> status)) {
  static std::atomic<decltype(handler)> latest;  // the library has one handler, which it registers many times
  latest = handler;
  static_cast<void>(std::atexit([] { latest.load()(std::nullopt); }));
}

}  // namespace pumice::os

// A library names the one that each of its imports comes from, so none is bound to another version by mistake.
int pumice::count_misbound_libraries(const std::vector<std::string_view>& /*file_parts*/,
                                     std::string_view /*symbol_part*/) {
  return 0;
}
