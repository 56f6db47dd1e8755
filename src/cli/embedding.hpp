// A model inside an object file or a shared library, made with the system's C compiler.
#pragma once

#include <filesystem>
#include <string>

#include "pumice/model.hpp"

namespace pumice::cli {

enum class Binary : uint8_t { kObject, kLibrary };

std::filesystem::path header_beside(const std::filesystem::path& output, Binary kind);

/// Writes `output` and the header beside it. The functions' names start with `name`, or if that is empty, with one that
/// is made from the file's.
void embed(const Model& model, Binary kind, const std::filesystem::path& output, std::string name);

}  // namespace pumice::cli
