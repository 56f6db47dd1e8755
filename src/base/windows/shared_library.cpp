// Shared libraries opened at run time, for Windows.
#include "base/shared_library.hpp"

#include <fmt/format.h>

#include <stdexcept>

#include "base/files.hpp"
#include "base/windows/win32.hpp"

namespace pumice {
namespace {

// The flags keep the current folder out of the search.
HMODULE open_library(const std::filesystem::path& file) {
  if (!file.has_parent_path()) return LoadLibraryExW(file.c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
  return LoadLibraryExW(std::filesystem::absolute(file).c_str(), nullptr,
                        LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR);
}

}  // namespace

SharedLibrary::SharedLibrary(const std::string& file) : handle_(open_library(os::to_path(file))) {
  if (handle_ != nullptr) return;
  const DWORD error = GetLastError();
  throw std::runtime_error(error == ERROR_MOD_NOT_FOUND ? fmt::format("{}, or a DLL that it needs, was not found", file)
                                                        : fmt::format("{}: Windows error {}", file, error));
}

void* SharedLibrary::address_of(const char* name) const {
  const FARPROC function = GetProcAddress(static_cast<HMODULE>(handle_), name);
  if (function == nullptr) throw std::runtime_error(fmt::format("it has no function {}", name));
  return reinterpret_cast<void*>(function);
}

// A DLL names the one that each of its imports comes from, so none is bound to another version by mistake.
int count_misbound_libraries(const std::vector<std::string_view>& /*file_parts*/, std::string_view /*symbol_part*/) {
  return 0;
}

}  // namespace pumice
