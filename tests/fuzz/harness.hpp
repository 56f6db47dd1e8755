// What each fuzzer's own file supplies.
#pragma once

#include <span>

#include "graph/bundle.hpp"

namespace pumice {

Bundle open_for_fuzzing(std::span<const std::byte> bytes);

}  // namespace pumice
