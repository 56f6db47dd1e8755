// Shared libraries opened at run time, for Windows.
#include "base/shared_library.hpp"

#include <windows.h>

#include <system_error>

namespace pumice {
namespace {

void* or_throw(void* found, const char* name) {
  if (found != nullptr) return found;
  throw std::system_error(static_cast<int>(GetLastError()), std::system_category(), name);
}

}  // namespace

// The flag keeps the current folder out of the search.
SharedLibrary::SharedLibrary(const std::string& file)
    : handle_(or_throw(LoadLibraryExA(file.c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS), file.c_str())) {}

void* SharedLibrary::address_of(const char* name) const {
  return or_throw(reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(handle_), name)), name);
}

}  // namespace pumice
