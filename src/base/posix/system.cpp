// The calls to the operating system that Linux and macOS share.
#include "base/system.hpp"

#include <dlfcn.h>
#include <pthread.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "base/check.hpp"

#ifdef __APPLE__
#include <crt_externs.h>
#define environ (*_NSGetEnviron())  // a library cannot name the variable itself there
#endif

namespace pumice::os {

uint64_t physical_memory_bytes() {
  return static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
}

std::byte* allocate_aligned(size_t alignment, size_t bytes) {
  void* memory = nullptr;
  return posix_memalign(&memory, alignment, bytes) == 0 ? static_cast<std::byte*>(memory) : nullptr;
}

void free_aligned(std::byte* memory) { std::free(memory); }

void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) { pthread_atfork(before, in_parent, in_child); }

bool were_other_threads_killed() { return false; }

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool is_terminal(std::FILE* stream) { return isatty(fileno(stream)) != 0; }

bool run_program(const std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = const_cast<char*>(words[i].c_str());
  pid_t child = 0;
  if (const int error = posix_spawnp(&child, words.at(0).c_str(), nullptr, nullptr, pointers.data(), environ))
    throw std::system_error(error, std::generic_category());
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

std::filesystem::path file_of(const void* address) {
  Dl_info library;
  ensure(dladdr(address, &library) != 0, "no library holds the address");
  return std::filesystem::canonical(library.dli_fname);
}

}  // namespace pumice::os
