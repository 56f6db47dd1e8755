// A hash that is wide enough to stand for the bytes it was made from.
#include "runtime/content_hash.hpp"

#include <xxhash.h>

namespace pumice::runtime {

ContentHash hash_of(std::span<const std::byte> bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.high64, hash.low64};
}

}  // namespace pumice::runtime
