// The way in from Java: makes native methods of C++ functions, and reports their errors and messages.
#pragma once

#include <span>

#include "marshalling.hpp"
#include "pumice/pumice.h"

namespace pumice::java {

/// Ends the native method with the Java exception for `status`, unless that is PUMICE_OK.
void check(pumice_status status);

/// Makes a Java exception of the C++ one that is being handled.
void throw_in_java(JNIEnv* env) noexcept;

/// From now on, the library's messages go to Java.
void collect_messages(pumice_log_level lowest);

/// However a call of the library ends, this then restores the JVM's signal handlers and delivers the messages.
class Epilogue {
 public:
  Epilogue(JNIEnv* env, jclass natives) : env_(env), natives_(natives) {}
  ~Epilogue();
  Epilogue(const Epilogue&) = delete;
  Epilogue& operator=(const Epilogue&) = delete;

 private:
  JNIEnv* env_;
  jclass natives_;
};

struct NativeMethod {
  const char* name;
  std::string descriptor;
  void* entry;
};

template <auto kFunction>
struct Adapter;

template <typename Result, typename... Parameters, Result (*kFunction)(Parameters...)>
struct Adapter<kFunction> {
  static std::string descriptor() { return method_descriptor<Result, std::decay_t<Parameters>...>(); }

  static JavaType<Result> JNICALL entry(JNIEnv* env, jclass natives,
                                        JavaType<std::decay_t<Parameters>>... arguments) noexcept {
    try {
      const auto call = [&] {
        const Epilogue epilogue(env, natives);
        return kFunction(Marshal<std::decay_t<Parameters>>::from_java(env, arguments)...);
      };
      if constexpr (std::is_void_v<Result>) {
        return call();
      } else {
        return Marshal<Result>::to_java(env, call());
      }
    } catch (...) {
      throw_in_java(env);
      return JavaType<Result>();
    }
  }
};

/// The descriptor comes from the function's own type, so the JVM refuses a Java declaration that differs from it.
template <auto kFunction>
NativeMethod method(const char* name) {
  return {name, Adapter<kFunction>::descriptor(), reinterpret_cast<void*>(&Adapter<kFunction>::entry)};
}

/// Throws PendingException.
void register_methods(JNIEnv* env, std::span<const NativeMethod> methods);

}  // namespace pumice::java
