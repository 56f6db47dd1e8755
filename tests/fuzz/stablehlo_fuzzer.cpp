// The libFuzzer target for the StableHLO reader.
#include "formats/stablehlo/import.hpp"
#include "harness.hpp"

pumice::Bundle pumice::open_for_fuzzing(std::span<const std::byte> bytes) { return stablehlo::open(bytes); }
