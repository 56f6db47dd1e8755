// The calls to the operating system that standard C++ lacks. posix/ and windows/ each define them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>

namespace pumice::os {

#ifdef _WIN32
inline constexpr bool kIsWindows = true;
#else
inline constexpr bool kIsWindows = false;
#endif

/// How many cores the process is allowed on, if the system says.
std::optional<int> allowed_cores();
uint64_t physical_memory_bytes();

/// Null if there is no room.
std::byte* allocate_aligned(size_t alignment, size_t bytes);
void free_aligned(std::byte* memory);
void prefer_huge_pages(std::span<std::byte> memory);

void name_this_thread(const char* name);
bool is_main_thread();

/// Any of them may be null. Where there is no fork, they are never called.
void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)());
/// As atexit. The status is the process's own where there is fork, and else 0.
void at_exit(void (*handler)(int status));

/// Writes a new file and flushes it to the disk. Where the system can, the file has no name until it is whole, so a
/// process that is killed leaves nothing. Throws std::system_error.
void write_new_file(const std::filesystem::path& path, std::span<const std::span<const std::byte>> parts);

}  // namespace pumice::os
