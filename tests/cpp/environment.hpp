// Setting an environment variable, which standard C++ cannot do.
#pragma once

#include <cstdlib>
#include <string>

namespace pumice {

/// An empty value removes it.
inline void set_environment_variable(const char* name, const std::string& value) {
#ifdef _WIN32
  _putenv_s(name, value.c_str());
#else
  value.empty() ? unsetenv(name) : setenv(name, value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
#endif
}

}  // namespace pumice
