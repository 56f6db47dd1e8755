// A file mapped into memory, read-only, for Windows.
#include "base/mapped_file.hpp"

#include <cerrno>

#include "base/windows/win32.hpp"

namespace pumice {

// No one can write to the file while it is open, so it never changes and needs no guard.
MappedFile::Guard::Guard() = default;
MappedFile::Guard::~Guard() = default;

MappedFile::MappedFile(const std::filesystem::path& path) {
  os::FileHandle file = os::open_file(path, GENERIC_READ, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS);
  if (!file) os::throw_last_error();
  BY_HANDLE_FILE_INFORMATION facts = {};
  if (GetFileType(file.get()) != FILE_TYPE_DISK || !GetFileInformationByHandle(file.get(), &facts))
    throw std::system_error(ESPIPE, std::generic_category());
  if ((facts.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0)
    throw std::system_error(EISDIR, std::generic_category());
  if (const size_t size = size_t{facts.nFileSizeHigh} << 32 | facts.nFileSizeLow; size > 0) {
    const os::FileHandle mapping(CreateFileMappingW(file.get(), nullptr, PAGE_READONLY, 0, 0, nullptr), CloseHandle);
    const void* address = mapping ? MapViewOfFile(mapping.get(), FILE_MAP_READ, 0, 0, 0) : nullptr;
    if (address == nullptr) os::throw_last_error();
    bytes_ = {static_cast<const std::byte*>(address), size};
  }
  handle_ = file.release();
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) UnmapViewOfFile(bytes_.data());
  CloseHandle(handle_);
}

bool MappedFile::has_changed() const { return false; }

// Unlocking pages that are not locked takes them out of the working set.
void MappedFile::release_pages(std::span<const std::byte> range) {
  VirtualUnlock(const_cast<std::byte*>(range.data()), range.size());
}

}  // namespace pumice
