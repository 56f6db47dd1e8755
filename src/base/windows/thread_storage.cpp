// The storage of `thread_local` variables, which MinGW's g++ leaves to a function of its runtime library.
//
// That library frees a thread's variables when the thread detaches from this DLL, and goes on using them afterwards.
// But the program's own thread_locals are destroyed later still, and may hold a model. So this takes the function's
// place, and frees the variables only once their thread has ended.
#if defined(__MINGW32__) && !defined(__clang__)

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "base/windows/win32.hpp"

namespace pumice::os {
namespace {

/// What the compiler emits for each variable.
struct ThreadVariable {
  size_t size;
  size_t alignment;
  void* unused;
  const void* initial_value;  // null for zeros
};

/// One thread's copy of a variable.
struct Instance {
  const ThreadVariable* variable;
  void* value;
  Instance* next;
};

struct ThreadStorage {
  HANDLE thread;
  Instance* instances;
  ThreadStorage* next;
};

// It has no lock, since Windows may kill a thread that holds one.
std::atomic<ThreadStorage*> all_storage = nullptr;

// To throw needs a thread_local itself.
void* allocate_or_abort(size_t size, size_t alignment) {
  void* memory = _aligned_malloc(size, alignment);
  if (memory == nullptr) std::abort();
  return memory;
}

template <typename T>
T* allocated(const T& value) {
  return new (allocate_or_abort(sizeof(T), alignof(T))) T(value);
}

void enlist(ThreadStorage* storage) {
  storage->next = all_storage;
  while (!all_storage.compare_exchange_weak(storage->next, storage)) {
  }
}

void release(ThreadStorage* storage) {
  while (Instance* instance = storage->instances) {
    storage->instances = instance->next;
    _aligned_free(instance->value);
    _aligned_free(instance);
  }
  CloseHandle(storage->thread);
  _aligned_free(storage);
}

void release_storage_of_ended_threads() {
  for (ThreadStorage *storage = all_storage.exchange(nullptr), *next = nullptr; storage != nullptr; storage = next) {
    next = storage->next;
    if (WaitForSingleObject(storage->thread, 0) == WAIT_OBJECT_0) {
      release(storage);
    } else {
      enlist(storage);
    }
  }
}

ThreadStorage& storage_of_this_thread() {
  static const DWORD kSlot = TlsAlloc();
  if (void* known = TlsGetValue(kSlot)) return *static_cast<ThreadStorage*>(known);
  release_storage_of_ended_threads();
  auto* storage = allocated(ThreadStorage{.thread = OpenThread(SYNCHRONIZE, FALSE, GetCurrentThreadId())});
  enlist(storage);
  if (!TlsSetValue(kSlot, storage)) std::abort();
  return *storage;
}

void* address_on_this_thread(const ThreadVariable& variable) {
  ThreadStorage& storage = storage_of_this_thread();
  for (const Instance* instance = storage.instances; instance != nullptr; instance = instance->next)
    if (instance->variable == &variable) return instance->value;

  void* value = allocate_or_abort(variable.size, variable.alignment);
  if (variable.initial_value != nullptr) {
    std::memcpy(value, variable.initial_value, variable.size);
  } else {
    std::memset(value, 0, variable.size);
  }
  storage.instances = allocated(Instance{&variable, value, storage.instances});
  return value;
}

}  // namespace

extern "C" void* __emutls_get_address(void* variable) {
  const DWORD error = GetLastError();  // which reading a variable must not change
  void* address = address_on_this_thread(*static_cast<const ThreadVariable*>(variable));
  SetLastError(error);
  return address;
}

}  // namespace pumice::os

#endif
