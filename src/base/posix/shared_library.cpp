// Shared libraries opened at run time, for POSIX systems.
#include "base/shared_library.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <stdexcept>

namespace pumice {
namespace {

void* or_throw(void* found) {
  if (found != nullptr) return found;
  const char* reason = dlerror();
  throw std::runtime_error(reason != nullptr ? reason : "the symbol is null");
}

// Some builds of TensorFlow export an old copy of Zstandard, and the system's copy then calls into that one. Mesa's
// drivers crash on the mixture when they read their shader cache, so they must do without it.
void avoid_tensorflows_zstandard() {
  void* tensorflow = dlopen("libtensorflow_framework.so.2", RTLD_LAZY | RTLD_NOLOAD);
  if (tensorflow == nullptr) return;
  if (dlsym(tensorflow, "ZSTD_decompress") != nullptr) setenv("MESA_SHADER_CACHE_DISABLE", "true", 0);
  dlclose(tensorflow);
}

void* open_library(const std::string& file) {
  avoid_tensorflows_zstandard();
  return or_throw(dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE));
}

}  // namespace

SharedLibrary::SharedLibrary(const std::string& file) : handle_(open_library(file)) {}

void* SharedLibrary::address_of(const char* name) const { return or_throw(dlsym(handle_, name)); }

}  // namespace pumice
