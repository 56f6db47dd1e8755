// The libFuzzer target for the module reader.
#include <xxhash.h>

#include <cstring>

#include "formats/module/module_file.hpp"
#include "harness.hpp"

// The file's size and checksums are mended first, or no mutation would get past them.
pumice::Bundle pumice::open_for_fuzzing(std::span<const std::byte> bytes) {
  constexpr size_t kHeaderBytes = 64;
  std::vector<std::byte> file(bytes.begin(), bytes.end());
  const auto put = [&](size_t offset, uint64_t word) { std::memcpy(&file[offset], &word, sizeof word); };
  if (file.size() >= kHeaderBytes) {
    put(16, file.size());
    put(40, XXH3_64bits(file.data() + kHeaderBytes, file.size() - kHeaderBytes));
    put(56, XXH3_64bits(file.data(), 56));
  }
  return module_file::read(formats::Storage(std::span<const std::byte>(file)));
}
