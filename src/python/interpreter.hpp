// Crossing between the interpreter and the library: the GIL, log messages and errors.
#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

namespace pumice::python {

namespace nb = nanobind;

/// Lets other Python threads run while it lives. At its end it hands the library's messages to Python.
class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* thread_;
};

/// Sends the library's messages to `receiver(is_warning, text)`.
void forward_messages(nb::handle receiver, bool debug);

/// Raises the library's errors as the classes of the same names in `errors`, a module.
void translate_errors(nb::handle errors);

/// Text that may quote a model, which need not be valid UTF-8.
nb::str readable(std::string_view text);

}  // namespace pumice::python
