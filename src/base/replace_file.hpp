// Writing a file so that a reader, or a crash, finds the old one or the new one, whole.
#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <span>
#include <string_view>

namespace pumice {

/// Throws Error. A link stays a link and a file keeps its permissions. A pipe or a device is simply written to.
/// `confirm` is called once the parts have been read, and may throw to keep the old file.
void replace_file(const std::filesystem::path& path, std::span<const std::span<const std::byte>> parts,
                  const std::function<void()>& confirm = {});
void replace_file(const std::filesystem::path& path, std::string_view contents);

}  // namespace pumice
