// The frame of a module file: a header with the version and checksums, a manifest, and aligned sections of data.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "formats/storage.hpp"

namespace pumice::module_file {

using formats::SharedBytes;

inline constexpr uint32_t kVersion = 2;

/// A section's place, counted from the start of the data.
struct Extent {
  uint64_t offset = 0;
  uint64_t size = 0;
};

struct Container {
  std::string_view manifest;  ///< It lives as long as `data` does.
  SharedBytes data;
  uint32_t version = kVersion;

  /// Reads every byte once, for the checksum. Throws ModelError for a file that is damaged or of a later version.
  static Container open(const SharedBytes& file);
};

/// Whether the bytes start as a module file does.
bool is_module(std::span<const std::byte> bytes);

/// Throws ModelError if the section is not inside the data.
SharedBytes section_of(const SharedBytes& data, Extent extent);

/// A file as the runs of bytes that make it up, so that weights reach it without a copy.
using Image = std::vector<SharedBytes>;

class ContainerWriter {
 public:
  /// Equal bytes are stored once.
  Extent add(const SharedBytes& section);
  Extent add(std::string text);
  Image finish(std::string manifest) &&;

 private:
  Image data_;
  uint64_t size_ = 0;
  std::map<std::pair<const std::byte*, size_t>, Extent> by_address_;  // only of sections that data_ keeps alive
  std::map<std::pair<uint64_t, uint64_t>, Extent> by_content_;
};

}  // namespace pumice::module_file
