// The libFuzzer target for the GGUF reader.
#include "formats/language/open.hpp"
#include "harness.hpp"

pumice::Bundle pumice::open_for_fuzzing(std::span<const std::byte> bytes) {
  return language::open_bundle(formats::Storage(bytes), {});
}
