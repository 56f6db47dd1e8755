// The calls to the operating system that standard C++ lacks, for Linux.
#include "base/system.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>
#include <system_error>

#include "base/activity.hpp"

namespace pumice::os {
namespace {

// Between writes of this size, a call can be cancelled.
constexpr size_t kMaxWrittenBytes = size_t{64} << 20;
constexpr mode_t kFileMode = 0666;

[[noreturn]] void throw_errno() { throw std::system_error(errno, std::generic_category()); }

class OpenFile {
 public:
  explicit OpenFile(int descriptor) : descriptor_(descriptor) {}
  ~OpenFile() { close(descriptor_); }
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;

  void fill(std::span<const std::span<const std::byte>> parts) const {
    for (std::span<const std::byte> rest : parts) {
      while (!rest.empty()) {
        check_cancelled();
        const ssize_t written = write(descriptor_, rest.data(), std::min(rest.size(), kMaxWrittenBytes));
        if (written < 0 && errno != EINTR) throw_errno();
        rest = rest.subspan(std::max<ssize_t>(written, 0));
      }
    }
    if (fsync(descriptor_) != 0) throw_errno();
  }

 private:
  int descriptor_;
};

}  // namespace

std::optional<int> allowed_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? std::optional(CPU_COUNT(&allowed)) : std::nullopt;
}

uint64_t physical_memory_bytes() {
  return static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
}

std::byte* allocate_aligned(size_t alignment, size_t bytes) {
  void* memory = nullptr;
  return posix_memalign(&memory, alignment, bytes) == 0 ? static_cast<std::byte*>(memory) : nullptr;
}

void free_aligned(std::byte* memory) { std::free(memory); }
void prefer_huge_pages(std::span<std::byte> memory) { madvise(memory.data(), memory.size(), MADV_HUGEPAGE); }

void name_this_thread(const char* name) { pthread_setname_np(pthread_self(), name); }
bool is_main_thread() { return gettid() == getpid(); }

void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) { pthread_atfork(before, in_parent, in_child); }

void at_exit(void (*handler)(int status)) {
  on_exit([](int status, void* function) { reinterpret_cast<void (*)(int)>(function)(status); },
          reinterpret_cast<void*>(handler));
}

void write_new_file(const std::filesystem::path& path, std::span<const std::span<const std::byte>> parts) {
  const std::filesystem::path folder = std::filesystem::absolute(path).parent_path();
  if (const int nameless = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kFileMode); nameless >= 0) {
    const OpenFile file(nameless);
    file.fill(parts);
    const std::string link = "/proc/self/fd/" + std::to_string(nameless);
    if (linkat(AT_FDCWD, link.c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) == 0) return;
  }
  const int named = open(path.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kFileMode);
  if (named < 0) throw_errno();
  OpenFile(named).fill(parts);
}

}  // namespace pumice::os
