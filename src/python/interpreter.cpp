// Crossing between the interpreter and the library: the GIL, log messages and errors.
#include "python/interpreter.hpp"

#include <atomic>
#include <chrono>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "pumice/errors.hpp"
#include "pumice/log.hpp"

namespace pumice::python {
namespace {

using Messages = std::vector<std::pair<LogLevel, std::string>>;

// Messages wait here for the end of a call. The library's own threads log while they hold locks, and go on after
// the interpreter has ended, so they must never take the GIL.
struct Mailbox {
  std::mutex mutex;
  Messages messages;
  std::atomic<bool> has_messages = false;
  nb::object receiver;  // guarded by the GIL
};

Mailbox& mailbox() {
  static auto* const kMailbox = new Mailbox;  // never destroyed, for the same reason
  return *kMailbox;
}

void post(LogLevel level, std::string_view text) {
  const std::scoped_lock lock(mailbox().mutex);
  mailbox().messages.emplace_back(level, text);
  mailbox().has_messages = true;
}

Messages collect() {
  if (!mailbox().has_messages) return {};
  const std::scoped_lock lock(mailbox().mutex);
  mailbox().has_messages = false;
  return std::exchange(mailbox().messages, {});
}

// Raw references, because no destructor may touch Python if the thread is unwound from inside the receiver.
void deliver(LogLevel level, const std::string& text) {
  PyObject* receiver = mailbox().receiver.ptr();
  PyObject* is_warning = level == LogLevel::kWarning ? Py_True : Py_False;
  PyObject* message = readable(text).release().ptr();
  PyObject* result = PyObject_CallFunction(receiver, "ON", is_warning, message);
  if (result == nullptr) PyErr_WriteUnraisable(receiver);
  Py_XDECREF(result);
}

const char* name_of(DeviceError::Reason reason) {
  switch (reason) {
    case DeviceError::Reason::kMissing:
      return "missing";
    case DeviceError::Reason::kOutOfMemory:
      return "out of memory";
    case DeviceError::Reason::kLost:
      break;
  }
  return "lost";
}

void set_error(nb::handle type, const Error& error, const char* reason = nullptr) {
  const nb::object instance = type(readable(error.what()));
  if (reason != nullptr) instance.attr("reason") = reason;
  PyErr_SetObject(type.ptr(), instance.ptr());
}

void translate(const std::exception_ptr& thrown, void* module) {
  const nb::handle errors(static_cast<PyObject*>(module));
  try {
    std::rethrow_exception(thrown);
  } catch (const ModelError& error) {
    set_error(errors.attr("ModelError"), error);
  } catch (const InputError& error) {
    set_error(errors.attr("InputError"), error);
  } catch (const UnsupportedError& error) {
    set_error(errors.attr("UnsupportedError"), error);
  } catch (const DeviceError& error) {
    set_error(errors.attr("DeviceError"), error, name_of(error.reason()));
  } catch (const Error& error) {
    set_error(errors.attr("Error"), error);
  }
}

}  // namespace

WithoutGil::~WithoutGil() {
  const Messages messages = collect();
  try {
    PyEval_RestoreThread(thread_);
    for (const auto& [level, text] : messages) deliver(level, text);
  } catch (...) {
    // Python ends a daemon thread that wants the GIL during shutdown by unwinding it, which would abort the process
    // in the C++ frames above. The thread sleeps here instead until the process is gone, as from Python 3.14 on.
    while (true) std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

void forward_messages(nb::handle receiver, bool debug) {
  mailbox().receiver = nb::borrow(receiver);
  set_log_callback(post, debug ? LogLevel::kDebug : LogLevel::kWarning);
}

void translate_errors(nb::handle errors) { nb::register_exception_translator(translate, errors.inc_ref().ptr()); }

nb::str readable(std::string_view text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

}  // namespace pumice::python
