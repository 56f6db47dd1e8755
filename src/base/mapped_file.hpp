// A file mapped into memory, read-only.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <system_error>

namespace pumice {

/// Its bytes follow the file if that is written to. So read them under a Guard, and trust what was read only if
/// `has_changed()` is false afterwards.
class MappedFile {
 public:
  /// Reading a page that was cut off its file raises SIGBUS. While a Guard exists, every thread reads zeros there
  /// instead. At other times the process's signal handlers are as the program set them.
  class Guard {
   public:
    Guard();
    ~Guard();  // NOLINT(performance-trivially-destructible): it is trivial on Windows alone
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
  };

  /// Throws std::system_error, for the caller to turn into the error that suits the file.
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::span<const std::byte> bytes() const { return bytes_; }

  /// Whether the file was written to since it was mapped. To rename, replace or delete it is no change.
  bool has_changed() const;

  /// Drops the pages inside `range` from this process's memory. They come back from the file if read again.
  static void release_pages(std::span<const std::byte> range);

 private:
#ifdef _WIN32
  void* handle_;
#else
  /// What the file system says of the file.
  struct Stamp {
    std::array<int64_t, 2> contents;    ///< Its size, and the time of the last write.
    std::array<uint64_t, 5> placement;  ///< Its links, mode, owner and group, and which file its path leads to.
    int64_t status_changed_ns;
  };
  Stamp stamp() const;

  std::filesystem::path path_;
  int descriptor_;
  Stamp opened_ = {};
  mutable std::atomic<bool> has_changed_ = false;
#endif
  std::span<const std::byte> bytes_;
};

}  // namespace pumice
