// Opening a model in whichever format it has.
#pragma once

#include <filesystem>
#include <span>

#include "graph/bundle.hpp"

namespace pumice::formats {

Bundle open_model(const std::filesystem::path& path);
/// Nothing refers to the bytes afterwards.
Bundle open_model(std::span<const std::byte> bytes);

}  // namespace pumice::formats
