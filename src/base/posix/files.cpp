// Paths and files, on Linux and macOS.
#include "base/files.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <system_error>

#include "base/activity.hpp"
#include "base/system.hpp"

namespace pumice::os {
namespace {

namespace fs = std::filesystem;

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

fs::path to_path(std::string_view text) { return text; }
std::string to_text(const fs::path& path) { return path; }

fs::path openable(const fs::path& path) { return path; }
fs::path resolve(const fs::path& path) { return fs::weakly_canonical(fs::absolute(path)); }

fs::path cache_folder() {
  if (fs::path chosen = environment_variable("XDG_CACHE_HOME"); chosen.is_absolute()) return chosen;
  const fs::path home = environment_variable("HOME");
  return home.is_absolute() ? home / (kSystem == System::kMacos ? "Library/Caches" : ".cache") : fs::path();
}

void write_new_file(const fs::path& path, std::span<const std::span<const std::byte>> parts) {
#ifdef O_TMPFILE
  const fs::path folder = fs::absolute(path).parent_path();
  if (const int nameless = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kFileMode); nameless >= 0) {
    const OpenFile file(nameless);
    file.fill(parts);
    const std::string link = "/proc/self/fd/" + std::to_string(nameless);
    if (linkat(AT_FDCWD, link.c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) == 0) return;
  }
#endif
  const int named = open(path.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kFileMode);
  if (named < 0) throw_errno();
  OpenFile(named).fill(parts);
}

void rename_over(const fs::path& file, const fs::path& target) { fs::rename(file, target); }

}  // namespace pumice::os
