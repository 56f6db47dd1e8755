// The StableHLO front end.
#pragma once

#include <span>

#include "graph/bundle.hpp"

namespace pumice::stablehlo {

/// Whether the bytes start as MLIR does, in text or bytecode.
bool is_mlir(std::span<const std::byte> bytes);

/// The module's public functions, with `main` first. Nothing refers to the text afterwards.
PUMICE_API Bundle open(std::span<const std::byte> bytes);

}  // namespace pumice::stablehlo
