// Paths and files, on Windows.
#include "base/files.hpp"

#include <algorithm>
#include <cerrno>

#include "base/activity.hpp"
#include "base/system.hpp"
#include "base/windows/win32.hpp"

namespace pumice::os {
namespace {

namespace fs = std::filesystem;

// Between writes of this size, a call can be cancelled.
constexpr size_t kMaxWrittenBytes = size_t{64} << 20;

constexpr std::wstring_view kExtended = LR"(\\?\)";
constexpr std::wstring_view kExtendedShare = LR"(\\?\UNC\)";
constexpr std::wstring_view kDevice = LR"(\\.\)";
constexpr std::wstring_view kShare = LR"(\\)";

void set_deleted_on_close(const FileHandle& file, bool is_deleted) {
  FILE_DISPOSITION_INFO disposition = {is_deleted};
  if (!SetFileInformationByHandle(file.get(), FileDispositionInfo, &disposition, sizeof disposition) && !is_deleted)
    throw_last_error();
}

bool move_file(const fs::path& file, const fs::path& target) {
  return MoveFileExW(openable(file).c_str(), openable(target).c_str(), MOVEFILE_REPLACE_EXISTING) != 0;
}

}  // namespace

// The C library's wording is the same on every system, and is UTF-8 whatever the user's language.
void throw_last_error() {
  const std::error_code error(static_cast<int>(GetLastError()), std::system_category());
  const std::error_condition common = error.default_error_condition();
  throw std::system_error(
      common.category() == std::generic_category() ? std::error_code(common.value(), common.category()) : error);
}

FileHandle open_file(const fs::path& path, DWORD access, DWORD disposition, DWORD flags, DWORD sharing) {
  const fs::path name = openable(path);
  HANDLE file = CreateFileW(name.c_str(), access, FILE_SHARE_READ | FILE_SHARE_DELETE | sharing, nullptr, disposition,
                            flags, nullptr);
  return {file == INVALID_HANDLE_VALUE ? nullptr : file, CloseHandle};
}

// Only a path with the prefix kExtended may be longer than 260 characters, and it must be absolute and normal.
fs::path openable(const fs::path& path) {
  if (path.native().starts_with(kExtended)) return fs::path(path).make_preferred();
  std::wstring full = filled_text(
      [&](wchar_t* buffer, DWORD capacity) { return GetFullPathNameW(path.c_str(), capacity, buffer, nullptr); });
  if (full.empty() || full.starts_with(kDevice)) return full;
  if (full.starts_with(kShare)) return full.replace(0, kShare.size(), kExtendedShare);
  return full.insert(0, kExtended);
}

fs::path to_path(std::string_view text) { return std::u8string(text.begin(), text.end()); }

std::string to_text(const fs::path& path) {
  std::wstring plain = path.native();
  if (plain.starts_with(kExtendedShare)) plain.replace(0, kExtendedShare.size(), kShare);
  if (plain.starts_with(kExtended)) plain.erase(0, kExtended.size());
  // Unlike the C++ library, this also takes a name that is not valid UTF-16.
  std::string text(3 * plain.size(), '\0');
  text.resize(WideCharToMultiByte(CP_UTF8, 0, plain.data(), static_cast<int>(plain.size()), text.data(),
                                  static_cast<int>(text.size()), nullptr, nullptr));
  return text;
}

// MinGW's std::filesystem follows no links, and loses the server of a path on a share.
fs::path resolve(const fs::path& path) {
  const fs::path full = openable(path);
  const FileHandle file = open_file(full, 0, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, FILE_SHARE_WRITE);
  if (!file) {
    const bool is_missing = GetLastError() == ERROR_FILE_NOT_FOUND || GetLastError() == ERROR_PATH_NOT_FOUND;
    const bool is_drive = full.native().find(L'\\', kExtended.size()) == std::wstring::npos;
    return is_missing && !is_drive ? resolve(full.parent_path()) / full.filename() : full;
  }
  const std::wstring resolved = filled_text(
      [&](wchar_t* buffer, DWORD capacity) { return GetFinalPathNameByHandleW(file.get(), buffer, capacity, 0); });
  return resolved.empty() ? full : fs::path(resolved);  // some virtual drives cannot say
}

fs::path cache_folder() { return to_path(environment_variable("LOCALAPPDATA")); }

void write_new_file(const fs::path& path, std::span<const std::span<const std::byte>> parts) {
  const FileHandle file = open_file(path, GENERIC_WRITE | DELETE, CREATE_NEW);
  if (!file) throw_last_error();
  set_deleted_on_close(file, true);  // until it is whole, as after Ctrl-C no code of ours runs
  for (std::span<const std::byte> rest : parts) {
    for (DWORD written = 0; !rest.empty(); rest = rest.subspan(written)) {
      check_cancelled();
      const auto wanted = static_cast<DWORD>(std::min(rest.size(), kMaxWrittenBytes));
      if (!WriteFile(file.get(), rest.data(), wanted, &written, nullptr)) throw_last_error();
    }
  }
  if (!FlushFileBuffers(file.get())) throw_last_error();
  set_deleted_on_close(file, false);
}

void rename_over(const fs::path& file, const fs::path& target) {
  if (move_file(file, target)) return;
  if (GetLastError() != ERROR_ACCESS_DENIED) throw_last_error();
  // A file that is open cannot be replaced, but it can be renamed. So it steps aside, and goes when it is closed.
  const FileHandle old = open_file(target, DELETE, OPEN_EXISTING);
  const fs::path aside = fs::path(file) += "-old";
  const bool is_read_only = (GetFileAttributesW(openable(target).c_str()) & FILE_ATTRIBUTE_READONLY) != 0;
  if (!old || is_read_only || !move_file(target, aside)) throw std::system_error(EACCES, std::generic_category());
  if (!move_file(file, target)) {
    move_file(aside, target);
    throw std::system_error(EACCES, std::generic_category());
  }
  open_file(aside, DELETE, OPEN_EXISTING, FILE_FLAG_DELETE_ON_CLOSE);
}

}  // namespace pumice::os
