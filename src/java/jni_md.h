// What <jni.h> needs to know of the system. A JDK has this file for its own system only, which a cross build cannot
// use.
#pragma once

#include <cstdint>

#ifdef _WIN32
#define JNIEXPORT __declspec(dllexport)
#else
#define JNIEXPORT __attribute__((visibility("default")))
#endif
#define JNIIMPORT
#define JNICALL  // Each 64-bit system has only one calling convention.

using jbyte = int8_t;
using jint = int32_t;
using jlong = int64_t;
