// The calls to the operating system that standard C++ lacks, but for those on files.
//
// windows/ defines them for Windows. For the other two, posix/ has what they share, and linux/ and macos/ the rest.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace pumice::os {

enum class System : uint8_t { kLinux, kMacos, kWindows };

#ifdef _WIN32
inline constexpr System kSystem = System::kWindows;
#elif defined(__APPLE__)
inline constexpr System kSystem = System::kMacos;
#else
inline constexpr System kSystem = System::kLinux;
#endif

/// Each is empty if the system does not say.
struct ProcessorName {
  std::string model;
  std::string vendor;
};
ProcessorName processor_name();

/// How many cores the process is allowed on, if the system says.
std::optional<int> allowed_cores();
uint64_t physical_memory_bytes();

/// Null if there is no room.
std::byte* allocate_aligned(size_t alignment, size_t bytes);
void free_aligned(std::byte* memory);
void prefer_huge_pages(std::span<std::byte> memory);
/// For a large block of which little may ever be used, so that touching a byte costs no more than a small page.
void prefer_small_pages(std::span<std::byte> memory);
/// Hands memory that was freed back to the system.
void trim_heap();

void name_this_thread(const char* name);
bool is_main_thread();

/// Any of them may be null. Where there is no fork, they are never called.
void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)());
/// Calls `handler` from exit(), while other threads still run. Only Linux tells it the process's status.
void at_exit(void (*handler)(std::optional<int> status));
/// Windows kills all other threads of an ending process, whatever locks they hold, before it runs the destructors of
/// its DLLs. No thread can be started from then on.
bool were_other_threads_killed();

/// In UTF-8, and empty if it is not set.
std::string environment_variable(const char* name);

bool is_terminal(std::FILE* stream);

/// Runs a program, which is looked for as a shell would, and says whether it succeeded. Throws std::system_error.
bool run_program(const std::vector<std::string>& words);

/// The file of the library or program that holds `address`.
std::filesystem::path file_of(const void* address);

}  // namespace pumice::os
