// The libFuzzer target for the ONNX importer.
#include "formats/onnx/import.hpp"
#include "harness.hpp"

pumice::Bundle pumice::open_for_fuzzing(std::span<const std::byte> bytes) {
  return Bundle::of(onnx::open(formats::Storage(bytes)));
}
