// Telling a file's format from its first bytes.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>

namespace pumice::cli {

struct FileSignature {
  std::string_view format;
  size_t offset;
  std::string_view bytes;
};

/// The format of the first signature that the file has. Empty if it has none.
inline std::string_view format_of(std::string_view file, std::span<const FileSignature> signatures) {
  const auto found = std::ranges::find_if(signatures, [&](const FileSignature& signature) {
    return file.substr(std::min(signature.offset, file.size())).starts_with(signature.bytes);
  });
  return found == signatures.end() ? "" : found->format;
}

}  // namespace pumice::cli
