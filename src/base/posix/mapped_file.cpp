// A file mapped into memory, read-only, for POSIX systems.
#include "base/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/integers.hpp"

namespace pumice {
namespace {

int64_t modified_ns(const struct stat& status) {
  return status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
}

}  // namespace

// O_NONBLOCK, because opening a pipe would wait for its writer.
MappedFile::MappedFile(const std::filesystem::path& path)
    : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  const auto give_up = [&](int error) {
    if (descriptor_ >= 0) close(descriptor_);
    throw std::system_error(error, std::generic_category());
  };
  struct stat status = {};
  if (descriptor_ < 0 || fstat(descriptor_, &status) != 0) give_up(errno);
  if (!S_ISREG(status.st_mode)) give_up(S_ISDIR(status.st_mode) ? EISDIR : ESPIPE);
  modified_ns_ = modified_ns(status);
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return;
  const void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor_, 0);
  if (address == MAP_FAILED) give_up(errno);
  bytes_ = {static_cast<const std::byte*>(address), size};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<std::byte*>(bytes_.data()), bytes_.size());
  close(descriptor_);
}

bool MappedFile::has_changed() const {
  struct stat status = {};
  return fstat(descriptor_, &status) != 0 || static_cast<size_t>(status.st_size) != bytes_.size() ||
         modified_ns(status) != modified_ns_;
}

void MappedFile::release_pages(std::span<const std::byte> range) {
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const auto start = reinterpret_cast<uintptr_t>(range.data());
  const uintptr_t skipped = round_up(start, page) - start;
  if (range.size() < skipped + page) return;
  madvise(const_cast<std::byte*>(range.data()) + skipped, (range.size() - skipped) / page * page, MADV_DONTNEED);
}

}  // namespace pumice
