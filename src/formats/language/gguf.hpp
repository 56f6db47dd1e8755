// The GGUF container, in versions 2 and 3: metadata, and then tensors. It may be split into several files.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>

#include "formats/language/tensor_table.hpp"

namespace pumice::language {

bool is_gguf(std::span<const std::byte> bytes);

struct GgufFile {
  nlohmann::json metadata;  ///< An object. Its strings need not be UTF-8.
  TensorTable tensors;
};

/// Any one of a model's splits stands for all of them.
GgufFile read_gguf(formats::Storage& storage);

/// Only the metadata, which is that of the first split.
PUMICE_API nlohmann::json read_gguf_metadata(const std::filesystem::path& path);

}  // namespace pumice::language
