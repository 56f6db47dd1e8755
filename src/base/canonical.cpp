// The one form that elements have inside Pumice, whatever bytes they came in.
#include "base/canonical.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace pumice {

// A word at a time, since masks can have millions of elements.
bool is_canonical(DType dtype, std::span<const std::byte> elements) {
  if (dtype != DType::kBool) return true;
  constexpr uint64_t kLowestBits = 0x0101'0101'0101'0101;
  uint64_t seen = 0;
  for (uint64_t word = 0; elements.size() >= sizeof word; elements = elements.subspan(sizeof word)) {
    std::memcpy(&word, elements.data(), sizeof word);
    seen |= word;
  }
  for (const std::byte element : elements) seen |= std::to_integer<uint64_t>(element);
  return (seen & ~kLowestBits) == 0;
}

void copy_canonical(DType dtype, std::span<const std::byte> from, std::byte* to) {
  if (is_canonical(dtype, from)) {
    if (!from.empty()) std::memmove(to, from.data(), from.size());
  } else {
    std::ranges::transform(from, to, [](std::byte element) { return std::min(element, std::byte{1}); });
  }
}

}  // namespace pumice
