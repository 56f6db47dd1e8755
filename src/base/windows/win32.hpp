// What the Windows versions of the system calls share.
#pragma once

#define NOMINMAX 1
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <filesystem>
#include <memory>
#include <string>
#include <system_error>

namespace pumice::os {

[[noreturn]] void throw_last_error();

/// Null if the file did not open.
using FileHandle = std::unique_ptr<void, decltype(&CloseHandle)>;

/// Others may read, rename and delete the file meanwhile, and write to it if `sharing` adds that.
FileHandle open_file(const std::filesystem::path& path, DWORD access, DWORD disposition, DWORD flags = 0,
                     DWORD sharing = 0);

/// Calls `fill(buffer, capacity)` until its text fits. As the system's functions do, it returns the text's length, or
/// else at least the capacity.
template <typename Fill>
std::wstring filled_text(const Fill& fill) {
  std::wstring text(MAX_PATH, L'\0');
  while (true) {
    const DWORD length = fill(text.data(), static_cast<DWORD>(text.size()));
    const bool fits = length < text.size();
    text.resize(fits ? length : 2 * size_t{length});
    if (fits) return text;
  }
}

}  // namespace pumice::os
