// ZIP archives, as far as .npz files and jars use them: stored or deflated members, of any size.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace pumice::cli {

struct ZipMember {
  std::string name;
  std::vector<std::byte> bytes;
};

bool is_zip(std::span<const std::byte> bytes);

/// Throws InputError.
std::vector<ZipMember> decode_zip(std::span<const std::byte> bytes);

enum class Compression : uint8_t { kNone, kDeflate };

std::vector<std::byte> encode_zip(const std::vector<ZipMember>& members, Compression compression = Compression::kNone);

}  // namespace pumice::cli
