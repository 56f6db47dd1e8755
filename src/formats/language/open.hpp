// Opening a language model as a bundle: token ids in, the last position's logits out, and the cache as state.
#pragma once

#include <filesystem>

#include "formats/language/decoder.hpp"
#include "graph/bundle.hpp"

namespace pumice::language {

/// A folder's config.json, and any other path as it is. Throws ModelError for a path that is only part of a model.
std::filesystem::path main_file(const std::filesystem::path& path);

/// Whether the storage's own file is a config.json.
bool is_config(const formats::Storage& storage);
/// Or a GGUF file.
bool is_checkpoint(const formats::Storage& storage);

Bundle open_bundle(const formats::Storage& storage, const OpenOptions& options);

}  // namespace pumice::language
