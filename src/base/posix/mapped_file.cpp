// A file mapped into memory, read-only, for POSIX systems.
#include "base/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <map>
#include <mutex>

#include "base/integers.hpp"
#include "base/system.hpp"

namespace pumice {
namespace {

#ifdef __APPLE__
#define st_mtim st_mtimespec
#define st_ctim st_ctimespec
#endif

int64_t nanoseconds(const timespec& time) { return time.tv_sec * 1'000'000'000 + time.tv_nsec; }

// What the handler of SIGBUS knows. It may lock the mutex, since no thread reads a mapping while it holds that.
struct Mappings {
  struct Mapping {
    size_t size;
    std::atomic<bool>* has_changed;
  };

  std::mutex mutex;
  std::map<std::byte*, Mapping, std::greater<>> by_start;
  int guards = 0;
  struct sigaction displaced = {};
};

// Never destroyed, as threads may outlive static objects.
Mappings& mappings() {
  static Mappings* const all = [] {
    const auto unlock = [] { mappings().mutex.unlock(); };
    os::at_fork([] { mappings().mutex.lock(); }, unlock, unlock);
    return new Mappings;
  }();
  return *all;
}

// Puts zeros in place of the whole mapping that holds `address`, if it is one of ours.
bool blank_out(std::byte* address) {
  const std::scoped_lock lock(mappings().mutex);
  const auto found = mappings().by_start.lower_bound(address);
  if (found == mappings().by_start.end()) return false;
  const auto& [start, mapping] = *found;
  if (address >= start + mapping.size) return false;
  *mapping.has_changed = true;
  return mmap(start, mapping.size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
}

void on_bus_error(int signal, siginfo_t* info, void* context) {
  // macOS reports every bus error as one of alignment.
  const bool is_fault = info->si_code == (os::kSystem == os::System::kMacos ? BUS_ADRALN : BUS_ADRERR);
  if (is_fault && blank_out(static_cast<std::byte*>(info->si_addr))) return;
  const struct sigaction& displaced = mappings().displaced;
  const bool is_function = displaced.sa_handler != SIG_DFL && displaced.sa_handler != SIG_IGN;
  if (is_function && (displaced.sa_flags & SA_SIGINFO) != 0) return displaced.sa_sigaction(signal, info, context);
  sigaction(signal, &displaced, nullptr);
  if (!is_fault) static_cast<void>(raise(signal));  // a fault comes again by itself
}

bool handles_bus_errors() {
  struct sigaction current = {};
  sigaction(SIGBUS, nullptr, &current);
  return current.sa_sigaction == on_bus_error;
}

}  // namespace

MappedFile::Guard::Guard() {
  const std::scoped_lock lock(mappings().mutex);
  if (mappings().guards++ > 0 || handles_bus_errors()) return;
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &action, &mappings().displaced);
}

// A handler that the program has set meanwhile stays.
MappedFile::Guard::~Guard() {
  const std::scoped_lock lock(mappings().mutex);
  if (--mappings().guards == 0 && handles_bus_errors()) sigaction(SIGBUS, &mappings().displaced, nullptr);
}

// O_NONBLOCK, because opening a pipe would wait for its writer.
MappedFile::MappedFile(const std::filesystem::path& path)
    : path_(path.empty() ? path : std::filesystem::absolute(path)),
      descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  const auto give_up = [&](int error) {
    if (descriptor_ >= 0) close(descriptor_);
    throw std::system_error(error, std::generic_category());
  };
  struct stat status = {};
  if (descriptor_ < 0 || fstat(descriptor_, &status) != 0) give_up(errno);
  if (!S_ISREG(status.st_mode)) give_up(S_ISDIR(status.st_mode) ? EISDIR : ESPIPE);
  opened_ = stamp();
  // A write sets the file's time as it starts, so one that is under way would go unseen. This seek waits for it.
  lseek(descriptor_, 0, SEEK_DATA);
  const auto size = static_cast<size_t>(opened_.contents[0]);
  if (size == 0) return;
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor_, 0);
  if (address == MAP_FAILED) give_up(errno);
  bytes_ = {static_cast<const std::byte*>(address), size};
  const std::scoped_lock lock(mappings().mutex);
  mappings().by_start[static_cast<std::byte*>(address)] = {size, &has_changed_};
}

MappedFile::~MappedFile() {
  close(descriptor_);
  if (bytes_.empty()) return;
  auto* start = const_cast<std::byte*>(bytes_.data());
  {
    const std::scoped_lock lock(mappings().mutex);
    mappings().by_start.erase(start);
  }
  munmap(start, bytes_.size());
}

// A file that can no longer be asked has a stamp of zeros, and so counts as changed.
MappedFile::Stamp MappedFile::stamp() const {
  struct stat own = {};
  struct stat named = {};
  fstat(descriptor_, &own);
  stat(path_.c_str(), &named);
  return {.contents = {own.st_size, nanoseconds(own.st_mtim)},
          .placement = {own.st_nlink, own.st_mode, own.st_uid, own.st_gid, named.st_ino},
          .status_changed_ns = nanoseconds(own.st_ctim)};
}

// A writer may set the time of its write back, as `cp -p` does, but not that of the last change of status. Such a
// change is therefore taken for a write, unless a move or new permissions explain it.
bool MappedFile::has_changed() const {
  const Stamp now = stamp();
  const bool is_unexplained = now.status_changed_ns != opened_.status_changed_ns && now.placement == opened_.placement;
  if (now.contents != opened_.contents || is_unexplained) has_changed_ = true;
  return has_changed_;
}

void MappedFile::release_pages(std::span<const std::byte> range) {
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const auto start = reinterpret_cast<uintptr_t>(range.data());
  const uintptr_t skipped = round_up(start, page) - start;
  if (range.size() < skipped + page) return;
  madvise(const_cast<std::byte*>(range.data()) + skipped, (range.size() - skipped) / page * page, MADV_DONTNEED);
}

}  // namespace pumice
