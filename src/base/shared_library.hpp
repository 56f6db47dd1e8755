// Shared libraries opened at run time.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace pumice {

/// It is never unloaded: a driver's threads and exit handlers outlive any use of it.
class SharedLibrary {
 public:
  /// `file` is a path, or a name for the system to look up. Throws std::runtime_error with the system's reason.
  explicit SharedLibrary(const std::string& file);

  /// Throws std::runtime_error if the library has no such function.
  template <typename FunctionPointer>
  FunctionPointer function(const char* name) const {
    return reinterpret_cast<FunctionPointer>(address_of(name));
  }

 private:
  void* address_of(const char* name) const;

  void* handle_;
};

/// Among the loaded libraries with one of `file_parts` in their paths, the pairs in which the later uses the earlier's
/// definition of a symbol that it has itself, with `symbol_part` in its name. On Windows that cannot happen.
int count_misbound_libraries(const std::vector<std::string_view>& file_parts, std::string_view symbol_part);

}  // namespace pumice
