// The way in from Java: makes native methods of C++ functions, and reports their errors and messages.
//
// No Java code ever runs inside a call of the library. An exiting JVM stops every thread that comes back to it, and the
// library's exit handler would then wait forever for that call to end. So messages wait in a queue.
#include "entry.hpp"

#include <atomic>
#include <mutex>
#include <new>

#include "signals.hpp"

namespace pumice::java {
namespace {

constexpr const char* kNativeClass = "org/pumice/Native";

struct Failure {
  pumice_status status;
  Text message;
};

struct Message {
  bool is_warning;
  Text text;
};

struct Mailbox {
  std::mutex mutex;
  std::vector<Message> messages;
  std::atomic<bool> has_messages = false;
};

Mailbox& mailbox() {
  static auto* const kMailbox = new Mailbox;  // never destroyed: other threads may log while the process exits
  return *kMailbox;
}

void post(void* /*context*/, pumice_log_level level, const char* text) noexcept try {
  const std::scoped_lock lock(mailbox().mutex);
  mailbox().messages.push_back({level == PUMICE_LOG_WARNING, text});
  mailbox().has_messages = true;
} catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): a message is not worth a failed call
}

std::vector<Message> take_messages() {
  std::vector<Message> messages;
  const std::scoped_lock lock(mailbox().mutex);
  messages.swap(mailbox().messages);
  mailbox().has_messages = false;
  return messages;
}

template <typename... Arguments>
void call_static(JNIEnv* env, jclass type, const char* name, const Arguments&... arguments) {
  const LocalFrame frame(env);
  const std::string descriptor = method_descriptor<void, Arguments...>();
  jmethodID id = checked(env, env->GetStaticMethodID(type, name, descriptor.c_str()));
  env->CallStaticVoidMethod(type, id, Marshal<Arguments>::to_java(env, arguments)...);
  checked(env, id);
}

}  // namespace

void check(pumice_status status) {
  if (status != PUMICE_OK) throw Failure{status, pumice_last_error()};
}

void throw_in_java(JNIEnv* env) noexcept try {
  try {
    throw;
  } catch (const Failure& failure) {
    call_static(env, checked(env, env->FindClass(kNativeClass)), "fail", failure.status, failure.message);
  }
} catch (...) {
  // Either Java has thrown by now, or C++ has run out of memory.
  if (env->ExceptionCheck() == JNI_TRUE) return;
  if (jclass type = env->FindClass("java/lang/OutOfMemoryError")) env->ThrowNew(type, "the host is out of memory");
}

void collect_messages(pumice_log_level lowest) { check(pumice_set_log_callback(post, nullptr, lowest)); }

Epilogue::~Epilogue() {
  restore_signal_handlers();
  if (!mailbox().has_messages || env_->ExceptionCheck() == JNI_TRUE) return;
  try {
    for (const auto& [is_warning, text] : take_messages()) call_static(env_, natives_, "log", is_warning, text);
  } catch (...) {
    env_->ExceptionClear();  // A logger that throws must not cost the call its result.
  }
}

void register_methods(JNIEnv* env, std::span<const NativeMethod> methods) {
  std::vector<JNINativeMethod> table;
  for (const auto& [name, descriptor, entry] : methods)
    table.push_back({const_cast<char*>(name), const_cast<char*>(descriptor.c_str()), entry});
  jclass natives = checked(env, env->FindClass(kNativeClass));
  checked(env, env->RegisterNatives(natives, table.data(), static_cast<jint>(table.size())));
  // The library's log callback points into this one. The JVM does not unload it while its class is in use.
  checked(env, env->NewGlobalRef(natives));
}

}  // namespace pumice::java
