// A hash that is wide enough to stand for the bytes it was made from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

namespace pumice::runtime {

using ContentHash = std::pair<uint64_t, uint64_t>;

ContentHash hash_of(std::span<const std::byte> bytes);

}  // namespace pumice::runtime
