// The StableHLO front end.
#pragma once

#include <span>

#include "graph/bundle.hpp"

namespace pumice::stablehlo {

struct ModuleDef;

/// Whether the bytes start as MLIR does, in text or bytecode.
bool is_mlir(std::span<const std::byte> bytes);

bool is_bytecode(std::span<const std::byte> bytes);

/// Parses the text, checks that it has no operator that is unknown, and readies it to be lowered.
std::shared_ptr<ModuleDef> read_module(std::span<const std::byte> bytes);

/// The module's public functions, with `main` first. Nothing refers to the text afterwards.
PUMICE_API Bundle open(std::span<const std::byte> bytes);

}  // namespace pumice::stablehlo
