// Paths and files, where systems differ. A path that is held as text is in UTF-8 on Windows too.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace pumice::os {

std::filesystem::path to_path(std::string_view text);
/// As people write it.
std::string to_text(const std::filesystem::path& path);

/// The same path, in a form that opens whatever its length.
std::filesystem::path openable(const std::filesystem::path& path);

/// An openable, absolute path, with links followed as far as it exists. Throws std::system_error.
std::filesystem::path resolve(const std::filesystem::path& path);

/// Where the user's programs keep what they can make again. Empty if the user has no such folder.
std::filesystem::path cache_folder();

/// Writes a new file and flushes it to the disk. Where the system can, a process that is killed meanwhile leaves
/// nothing. Throws std::system_error.
void write_new_file(const std::filesystem::path& path, std::span<const std::span<const std::byte>> parts);

/// Renames a file, in place of any `target` that there is. Whoever has that mapped keeps its old contents.
/// Throws std::system_error.
void rename_over(const std::filesystem::path& file, const std::filesystem::path& target);

}  // namespace pumice::os
