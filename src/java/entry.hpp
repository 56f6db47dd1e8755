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

/// Starts keeping the library's messages for `deliver_messages`.
void collect_messages(pumice_log_level lowest);
void deliver_messages(JNIEnv* env, jclass natives) noexcept;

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
    struct Delivery {
      JNIEnv* env;
      jclass natives;
      ~Delivery() { deliver_messages(env, natives); }
    };
    try {
      const auto call = [&] {
        const Delivery on_the_way_out{env, natives};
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
