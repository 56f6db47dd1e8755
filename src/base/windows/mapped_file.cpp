// A file mapped into memory, read-only, for Windows.
#include "base/mapped_file.hpp"

#include <fcntl.h>
#include <io.h>
#include <share.h>
#include <windows.h>

#include <cerrno>

namespace pumice {

// No one can write to the file while it is open, so it never changes and needs no guard.
MappedFile::Guard::Guard() = default;
MappedFile::Guard::~Guard() = default;

MappedFile::MappedFile(const std::filesystem::path& path)
    : descriptor_(_wsopen(path.c_str(), _O_RDONLY | _O_BINARY | _O_NOINHERIT, _SH_DENYWR)) {
  const auto give_up = [&](int error) {
    if (descriptor_ >= 0) _close(descriptor_);
    throw std::system_error(error, std::generic_category());
  };
  if (descriptor_ < 0) give_up(errno);
  const int64_t size = _filelengthi64(descriptor_);
  if (size < 0) give_up(ESPIPE);
  if (size == 0) return;
  HANDLE mapping =
      CreateFileMappingW(reinterpret_cast<HANDLE>(_get_osfhandle(descriptor_)), nullptr, PAGE_READONLY, 0, 0, nullptr);
  if (mapping == nullptr) give_up(EIO);
  const void* address = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0);
  CloseHandle(mapping);
  if (address == nullptr) give_up(ENOMEM);
  bytes_ = {static_cast<const std::byte*>(address), static_cast<size_t>(size)};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) UnmapViewOfFile(bytes_.data());
  _close(descriptor_);
}

bool MappedFile::has_changed() const { return false; }

// Unlocking pages that are not locked takes them out of the working set.
void MappedFile::release_pages(std::span<const std::byte> range) {
  VirtualUnlock(const_cast<std::byte*>(range.data()), range.size());
}

}  // namespace pumice
