// For large blocks of memory of which little may ever be used.
#pragma once

#include <cstddef>
#include <span>

namespace pumice::os {

/// Keeps huge pages out of the memory, so that touching a byte costs no more than a small one.
void prefer_small_pages(std::span<std::byte> memory);

}  // namespace pumice::os
