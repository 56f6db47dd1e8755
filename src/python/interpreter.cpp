// Crossing between the interpreter and the library: the GIL, log messages and errors.
#include "python/interpreter.hpp"

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <ctime>
#include <exception>
#include <memory>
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
  if (PyErr_Occurred() != nullptr) return;  // a signal handler's exception, which cancelled the call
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

// Taking the GIL can cost 5 ms beside a busy thread, so signals are looked for no more often than this.
constexpr std::chrono::milliseconds kLookInterval{100};

thread_local WithoutGil* call_on_this_thread = nullptr;

std::atomic<uint64_t> main_thread = 0;

bool is_main_thread() { return PyThread_get_thread_ident() == main_thread.load(std::memory_order_relaxed); }

/// Right to a few milliseconds, and quick to read.
std::chrono::nanoseconds rough_time() {
#ifdef __linux__
  timespec now = {};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
#else
  return std::chrono::steady_clock::now().time_since_epoch();
#endif
}

/// The user's line that is calling, as "file:line", if the leak report wants it.
std::string calling_line() {
  static const bool kIsWanted = std::getenv("PUMICE_LEAK_REPORT") != nullptr;
  if (!kIsWanted) return {};
  nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame && !frame.is_none(); frame = frame.attr("f_back")) {
    if (nb::str("pumice").equal(frame.attr("f_globals").attr("get")("__package__"))) continue;
    const nb::str line = nb::str("{}:{}").format(frame.attr("f_code").attr("co_filename"), frame.attr("f_lineno"));
    return nb::cast<nb::bytes>(line.attr("encode")("utf-8", "backslashreplace")).c_str();
  }
  return {};
}

/// What becomes of a daemon thread that wants the GIL during shutdown, from Python 3.14 on.
[[noreturn]] void sleep_until_the_end() {
  while (true) std::this_thread::sleep_for(std::chrono::hours(1));
}

}  // namespace

WithoutGil::WithoutGil()
    : caller_(calling_line()),
      activity_({.what = caller_.empty() ? "" : "called from",
                 .subject = caller_,
                 .is_interrupted = is_main_thread() ? is_interrupted : nullptr}) {
  // The call underneath may hold locks that this one would wait for.
  if (call_on_this_thread != nullptr) throw Error("a signal handler that interrupts a call of Pumice cannot make one");
  call_on_this_thread = this;
  thread_ = PyEval_SaveThread();
}

bool WithoutGil::is_interrupted() {
  WithoutGil* call = call_on_this_thread;
  if (call == nullptr || call->thread_ == nullptr) return false;
  if (call->has_raised_) return true;
  const std::chrono::nanoseconds now = rough_time();
  if (now < call->next_look_) return false;
  if (call->next_look_.count() != 0) {  // so a short call never looks
    PyEval_RestoreThread(std::exchange(call->thread_, nullptr));
    call->has_raised_ = PyErr_CheckSignals() != 0;
    call->thread_ = PyEval_SaveThread();
  }
  call->next_look_ = now + kLookInterval;
  return call->has_raised_;
}

void WithoutGil::log_progress(size_t done, size_t total) {
  WithoutGil* call = call_on_this_thread;
  if (call == nullptr || call->thread_ == nullptr || call->has_raised_ || !is_main_thread()) return;
  PyEval_RestoreThread(std::exchange(call->thread_, nullptr));
  try {
    nb::module_::import_("pumice._messages").attr("log_progress")(done, total);
  } catch (nb::python_error& error) {
    error.restore();
    call->has_raised_ = true;
  }
  call->thread_ = PyEval_SaveThread();
}

WithoutGil::~WithoutGil() noexcept(false) {
  call_on_this_thread = nullptr;
  const Messages messages = has_raised_ ? Messages() : collect();
  try {
    PyEval_RestoreThread(thread_);
    for (const auto& [level, text] : messages) deliver(level, text);
  } catch (...) {
    // Python ends a daemon thread that wants the GIL during shutdown by unwinding it, which would abort the process
    // in the C++ frames above.
    sleep_until_the_end();
  }
  if (has_raised_ && std::uncaught_exceptions() == 0) throw nb::python_error();  // the call ended all the same
}

ByteStrings call_python(nb::handle function, const std::function<nb::tuple()>& make_arguments) {
  if (Py_IsInitialized() == 0) {
    if (!is_main_thread()) sleep_until_the_end();
    throw Error("Python can no longer be called, because it is shutting down");
  }
  WithoutGil* const outer = std::exchange(call_on_this_thread, nullptr);
  ByteStrings results;
  std::exception_ptr failure;
  // No destructor may touch Python if the thread is unwound during shutdown, so no handle lives across the call.
  try {
    const PyGILState_STATE state = PyGILState_Ensure();
    try {
      PyObject* arguments = make_arguments().release().ptr();
      PyObject* returned = PyObject_CallObject(function.ptr(), arguments);
      Py_DECREF(arguments);
      if (returned == nullptr) throw nb::python_error();
      if (const nb::object list = nb::steal(returned); !list.is_none()) {
        for (const nb::handle item : list) {
          const auto bytes = nb::cast<nb::bytes>(item);
          const auto* first = static_cast<const std::byte*>(bytes.data());
          results.emplace_back(first, first + bytes.size());
        }
      }
    } catch (nb::python_error& error) {
      const bool can_raise = outer != nullptr && outer->thread_ != nullptr;
      failure = can_raise ? std::make_exception_ptr(Cancelled()) : std::make_exception_ptr(Error(error.what()));
      if (can_raise) {
        error.restore();
        outer->has_raised_ = true;
      }
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    PyGILState_Release(state);
  } catch (...) {
    sleep_until_the_end();
  }
  call_on_this_thread = outer;
  if (failure) std::rethrow_exception(failure);
  return results;
}

bool has_signal_raised() {
  if (!is_main_thread()) return false;
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() == 0) return false;
  const auto raise_again = [](void* error) {
    std::unique_ptr<nb::python_error>(static_cast<nb::python_error*>(error))->restore();
    return -1;
  };
  Py_AddPendingCall(raise_again, new nb::python_error());
  return true;
}

void note_main_thread(uint64_t identifier) { main_thread = identifier; }

void spare_unwound_threads() {
  static const std::terminate_handler kEarlier = std::set_terminate([] {
    if (Py_IsInitialized() == 0 && !is_main_thread() && !std::current_exception()) sleep_until_the_end();
    kEarlier();
  });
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
