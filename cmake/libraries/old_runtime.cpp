// What a program from a new g++ needs, beside the archive of its C++ library, to run on an old system's libstdc++.so.
// The archive's own definitions of these would bring second copies of the standard streams and the terminate handler.
#include <cxxabi.h>

#include <cstdlib>
#include <exception>
#include <ios>

// NOLINTBEGIN: the names are the C++ library's.
namespace std {

// An old library sets up its streams only when a program asks, which the new headers no longer do.
static const ios_base::Init streams;
void ios_base_library_init() {}

}  // namespace std

namespace __cxxabiv1 {

void __terminate(std::terminate_handler handler) noexcept {
  handler();
  std::abort();
}

extern "C" void __cxa_call_terminate(void* exception) noexcept {
  if (exception != nullptr) __cxa_begin_catch(exception);
  std::terminate();
}

}  // namespace __cxxabiv1
// NOLINTEND
