// Converts values between C++ and Java, so that a native method can be a plain C++ function.
#pragma once

#include <jni.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

namespace pumice::java {

/// Unwinds to the native method's entry while a Java exception is pending.
struct PendingException {};

/// Passes on what a JNI function returned, unless the function threw.
template <typename T>
T checked(JNIEnv* env, T result) {
  if (env->ExceptionCheck() == JNI_TRUE) throw PendingException();
  return result;
}

/// Frees the local references that are made while it lives. The JVM promises room for only a few.
class LocalFrame {
 public:
  explicit LocalFrame(JNIEnv* env) : env_(env) { checked(env, env->PushLocalFrame(kCapacity)); }
  ~LocalFrame() { env_->PopLocalFrame(nullptr); }
  LocalFrame(const LocalFrame&) = delete;
  LocalFrame& operator=(const LocalFrame&) = delete;

 private:
  static constexpr jint kCapacity = 32;
  JNIEnv* env_;
};

/// How a T appears in Java. A specialisation has the JNI type `Type`, the JVM's `descriptor()` of it, and `from_java`,
/// `to_java` or both.
template <typename T>
struct Marshal;

template <typename T>
using JavaType = typename Marshal<T>::Type;

template <typename Result, typename... Parameters>
std::string method_descriptor() {
  return (std::string("(") + ... + Marshal<Parameters>::descriptor()) + ")" + Marshal<Result>::descriptor();
}

/// Calls the constructor whose parameters match the arguments' types.
template <typename... Arguments>
jobject new_object(JNIEnv* env, const char* class_name, const Arguments&... arguments) {
  jclass type = checked(env, env->FindClass(class_name));
  const std::string descriptor = method_descriptor<void, Arguments...>();
  jmethodID constructor = checked(env, env->GetMethodID(type, "<init>", descriptor.c_str()));
  return checked(env, env->NewObject(type, constructor, Marshal<Arguments>::to_java(env, arguments)...));
}

template <typename T>
T read_field(JNIEnv* env, jobject object, const char* name) {
  const std::string descriptor = Marshal<T>::descriptor();
  jfieldID field = checked(env, env->GetFieldID(env->GetObjectClass(object), name, descriptor.c_str()));
  if constexpr (std::same_as<JavaType<T>, jint>) {
    return Marshal<T>::from_java(env, env->GetIntField(object, field));
  } else if constexpr (std::same_as<JavaType<T>, jlong>) {
    return Marshal<T>::from_java(env, env->GetLongField(object, field));
  } else {
    return Marshal<T>::from_java(env, static_cast<JavaType<T>>(env->GetObjectField(object, field)));
  }
}

// ---- Primitives

template <typename T, typename Java, char kLetter>
struct MarshalPrimitive {
  using Type = Java;
  static std::string descriptor() { return {kLetter}; }
  static T from_java(JNIEnv* /*env*/, Java value) { return static_cast<T>(value); }
  static Java to_java(JNIEnv* /*env*/, T value) { return static_cast<Java>(value); }
};

template <>
struct Marshal<bool> : MarshalPrimitive<bool, jboolean, 'Z'> {};
template <>
struct Marshal<int32_t> : MarshalPrimitive<int32_t, jint, 'I'> {};
template <>
struct Marshal<int64_t> : MarshalPrimitive<int64_t, jlong, 'J'> {};
template <>
struct Marshal<uint64_t> : MarshalPrimitive<uint64_t, jlong, 'J'> {};

template <>
struct Marshal<void> {
  using Type = void;
  static std::string descriptor() { return "V"; }
};

/// Java holds a handle as its address.
template <typename Handle>
struct Marshal<Handle*> {
  using Type = jlong;
  static std::string descriptor() { return "J"; }
  static Handle* from_java(JNIEnv* /*env*/, jlong address) { return reinterpret_cast<Handle*>(address); }
  static jlong to_java(JNIEnv* /*env*/, Handle* handle) { return reinterpret_cast<jlong>(handle); }
};

// ---- Text and memory

/// Text that may be null. It travels as a byte[], because JNI's own strings are in a modified form of UTF-8.
class Text {
 public:
  Text(const char* text) {
    if (text != nullptr) bytes_ = text;
  }

  const char* c_str() const { return bytes_ ? bytes_->c_str() : nullptr; }

 private:
  friend struct Marshal<Text>;
  std::optional<std::string> bytes_;
};

template <>
struct Marshal<Text> {
  using Type = jbyteArray;
  static std::string descriptor() { return "[B"; }

  static Text from_java(JNIEnv* env, jbyteArray array) {
    Text text = nullptr;
    if (array == nullptr) return text;
    const jsize size = env->GetArrayLength(array);
    env->GetByteArrayRegion(array, 0, size, reinterpret_cast<jbyte*>(text.bytes_.emplace(size, '\0').data()));
    return checked(env, text);
  }

  static jbyteArray to_java(JNIEnv* env, const Text& text) {
    if (!text.bytes_) return nullptr;
    const auto size = static_cast<jsize>(text.bytes_->size());
    jbyteArray array = checked(env, env->NewByteArray(size));
    env->SetByteArrayRegion(array, 0, size, reinterpret_cast<const jbyte*>(text.c_str()));
    return checked(env, array);
  }
};

/// All of a direct buffer, or nothing for null. It lives while the native method's arguments refer to it.
using Bytes = std::span<std::byte>;

template <>
struct Marshal<Bytes> {
  using Type = jobject;
  static std::string descriptor() { return "Ljava/nio/ByteBuffer;"; }

  static Bytes from_java(JNIEnv* env, jobject buffer) {
    auto* data = buffer != nullptr ? static_cast<std::byte*>(env->GetDirectBufferAddress(buffer)) : nullptr;
    return data != nullptr ? Bytes(data, static_cast<size_t>(env->GetDirectBufferCapacity(buffer))) : Bytes();
  }
};

// ---- Arrays

/// A long[], of numbers or of handles.
template <typename T>
  requires std::same_as<JavaType<T>, jlong>
struct Marshal<std::vector<T>> {
  using Type = jlongArray;
  static std::string descriptor() { return "[J"; }

  static std::vector<jlong> from_java(JNIEnv* env, jlongArray array) {
    std::vector<jlong> values(array != nullptr ? env->GetArrayLength(array) : 0);
    if (!values.empty()) env->GetLongArrayRegion(array, 0, static_cast<jsize>(values.size()), values.data());
    return checked(env, values);
  }

  static jlongArray to_java(JNIEnv* env, const std::vector<T>& items) {
    std::vector<jlong> values;
    for (const T& item : items) values.push_back(Marshal<T>::to_java(env, item));
    const auto size = static_cast<jsize>(values.size());
    jlongArray array = checked(env, env->NewLongArray(size));
    env->SetLongArrayRegion(array, 0, size, values.data());
    return checked(env, array);
  }
};

template <typename T>
  requires std::convertible_to<JavaType<T>, jobject>
struct Marshal<std::vector<T>> {
  using Type = jobjectArray;
  static std::string descriptor() { return "[" + Marshal<T>::descriptor(); }

  static std::vector<T> from_java(JNIEnv* env, jobjectArray array) {
    std::vector<T> items;
    for (jsize i = 0, size = env->GetArrayLength(array); i < size; ++i) {
      const LocalFrame frame(env);
      items.push_back(Marshal<T>::from_java(env, checked(env, env->GetObjectArrayElement(array, i))));
    }
    return items;
  }

  static jobjectArray to_java(JNIEnv* env, const std::vector<T>& items) {
    // FindClass names an array by its descriptor, and a class by what its descriptor has between the L and the ;.
    std::string name = Marshal<T>::descriptor();
    if (name.front() == 'L') name = name.substr(1, name.size() - 2);
    const auto size = static_cast<jsize>(items.size());
    jclass type = checked(env, env->FindClass(name.c_str()));
    jobjectArray array = checked(env, env->NewObjectArray(size, type, nullptr));
    for (jsize i = 0; i < size; ++i) {
      const LocalFrame frame(env);
      env->SetObjectArrayElement(array, i, Marshal<T>::to_java(env, items[i]));
      checked(env, array);
    }
    return array;
  }
};

}  // namespace pumice::java
