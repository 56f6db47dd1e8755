// A file mapped into memory, read-only.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <system_error>

namespace pumice {

class MappedFile {
 public:
  /// Throws std::system_error, for the caller to turn into the error that suits the file.
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::span<const std::byte> bytes() const { return bytes_; }

  /// Whether the file was written to since it was mapped. Its bytes must not be read then: they may be gone.
  bool has_changed() const;

  /// Drops the pages inside `range` from this process's memory. They come back from the file if read again.
  static void release_pages(std::span<const std::byte> range);

 private:
  int descriptor_;
  int64_t modified_ns_ = 0;
  std::span<const std::byte> bytes_;
};

}  // namespace pumice
