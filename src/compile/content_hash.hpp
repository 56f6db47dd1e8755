// A hash that is wide enough to stand for the bytes it was made from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "pumice/export.hpp"

namespace pumice::compile {

using ContentHash = std::pair<uint64_t, uint64_t>;

ContentHash hash_of(std::span<const std::byte> bytes);

/// One hash of all the regions, which is computed on every core if they are large.
PUMICE_API ContentHash hash_of_all(std::span<const std::span<const std::byte>> regions);

}  // namespace pumice::compile
