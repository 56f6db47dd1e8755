// Crossing between the interpreter and the library: the GIL, log messages and errors.
#pragma once

#include <nanobind/nanobind.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/activity.hpp"

namespace pumice::python {

namespace nb = nanobind;

using ByteStrings = std::vector<std::vector<std::byte>>;

/// Calls a function that gives a list of `bytes`, or None, from inside the library and on any thread. It may use Pumice
/// in turn. If it raises, a call from Python on this thread ends with that exception, and any other with an Error that
/// has the traceback.
ByteStrings call_python(nb::handle function, const std::function<nb::tuple()>& make_arguments);

/// Lets other Python threads run while it lives. At its end it hands the library's messages to Python.
///
/// On the main thread a long call also runs Python's signal handlers now and then. If one raises, as that of Ctrl-C
/// does, the call is cancelled and ends with that exception.
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil() noexcept(false);
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

  /// Logs how far the call on this thread has come with tuning, at once. Only the main thread may take the GIL early.
  static void log_progress(size_t done, size_t total);

 private:
  friend ByteStrings call_python(nb::handle function, const std::function<nb::tuple()>& make_arguments);

  static bool is_interrupted();

  std::string caller_;
  Activity activity_;
  PyThreadState* thread_ = nullptr;  // null while a signal handler runs
  std::chrono::nanoseconds next_look_{0};
  bool has_raised_ = false;
};

/// For a call that another extension has made without the GIL: runs Python's signal handlers, and says whether one has
/// raised. Its exception is raised again once Python code next runs.
bool has_signal_raised();

/// Says which thread runs Python's signal handlers, by its `threading.get_ident()`.
void note_main_thread(uint64_t identifier);

/// Keeps the process from aborting when Python, as it shuts down, unwinds a daemon thread through another library's
/// frames that cannot be unwound. Any other call of std::terminate goes to the handler that was there before.
void spare_unwound_threads();

/// Sends the library's messages to `receiver(is_warning, text)`.
void forward_messages(nb::handle receiver, bool debug);

/// Raises the library's errors as the classes of the same names in `errors`, a module.
void translate_errors(nb::handle errors);

/// Text that may quote a model, which need not be valid UTF-8.
nb::str readable(std::string_view text);

}  // namespace pumice::python
