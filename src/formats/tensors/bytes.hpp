// Reading and writing the little-endian fields of a file.
#pragma once

#include <bit>
#include <cstddef>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/check.hpp"

namespace pumice::formats {

static_assert(std::endian::native == std::endian::little);

inline std::string_view as_text(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// Throws InputError at the end of its bytes.
class ByteReader {
 public:
  explicit ByteReader(std::span<const std::byte> bytes, size_t offset = 0) : rest_(bytes) { take(offset); }

  std::span<const std::byte> rest() const { return rest_; }

  std::span<const std::byte> take(size_t count) {
    require<InputError>(count <= rest_.size(), "it is cut short: {} bytes are left where {} are needed", rest_.size(),
                        count);
    return std::exchange(rest_, rest_.subspan(count)).first(count);
  }

  template <typename Integer>
  Integer read() {
    Integer value = 0;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

 private:
  std::span<const std::byte> rest_;
};

class ByteWriter {
 public:
  size_t size() const { return bytes_.size(); }
  std::vector<std::byte> finish() { return std::move(bytes_); }

  ByteWriter& append(std::span<const std::byte> bytes) {
    bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
    return *this;
  }
  ByteWriter& text(std::string_view text) { return append(std::as_bytes(std::span(text))); }

  template <typename Integer>
  ByteWriter& write(std::type_identity_t<Integer> value) {
    return append(std::as_bytes(std::span(&value, 1)));
  }

 private:
  std::vector<std::byte> bytes_;
};

}  // namespace pumice::formats
