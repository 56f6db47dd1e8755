// A hash that is wide enough to stand for the bytes it was made from.
#include "compile/content_hash.hpp"

#include <xxhash.h>

#include <algorithm>
#include <vector>

#include "base/parallel.hpp"

namespace pumice::compile {

ContentHash hash_of(std::span<const std::byte> bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.high64, hash.low64};
}

ContentHash hash_of_all(std::span<const std::span<const std::byte>> regions) {
  constexpr size_t kChunkBytes = size_t{1} << 20;
  // Below this, starting the threads takes longer than they save.
  constexpr size_t kMinParallelBytes = size_t{16} << 20;
  std::vector<std::span<const std::byte>> chunks;
  size_t total = 0;
  for (const std::span<const std::byte> region : regions) {
    for (size_t start = 0; start < region.size(); start += kChunkBytes)
      chunks.push_back(region.subspan(start, std::min(kChunkBytes, region.size() - start)));
    total += region.size();
  }
  std::vector<ContentHash> hashes(chunks.size());
  if (total >= kMinParallelBytes) {
    run_in_parallel(chunks.size(), [&](size_t index) { hashes[index] = hash_of(chunks[index]); });
  } else {
    std::ranges::transform(chunks, hashes.begin(), hash_of);
  }
  return hash_of(std::as_bytes(std::span(hashes)));
}

}  // namespace pumice::compile
