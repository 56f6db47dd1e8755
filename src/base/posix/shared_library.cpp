// Shared libraries opened at run time, for POSIX systems.
#include "base/shared_library.hpp"

#include <dlfcn.h>

#include <stdexcept>

namespace pumice {
namespace {

void* or_throw(void* found) {
  if (found != nullptr) return found;
  const char* reason = dlerror();
  throw std::runtime_error(reason != nullptr ? reason : "the symbol is null");
}

}  // namespace

SharedLibrary::SharedLibrary(const std::string& file)
    : handle_(or_throw(dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE))) {}

void* SharedLibrary::address_of(const char* name) const { return or_throw(dlsym(handle_, name)); }

}  // namespace pumice
