// The libFuzzer target for the reader of Hugging Face folders.
#include <algorithm>

#include "base/check.hpp"
#include "formats/language/open.hpp"
#include "harness.hpp"

// The input is two bytes with the length of config.json, that file, and the weights. If the settings hold a
// "weight_map", they are the index too, and the weights are the shard "a".
pumice::Bundle pumice::open_for_fuzzing(std::span<const std::byte> bytes) {
  require<ModelError>(bytes.size() >= 2, "too short");
  const size_t stated = std::to_integer<size_t>(bytes[0]) | std::to_integer<size_t>(bytes[1]) << 8;
  const size_t length = std::min(stated, bytes.size() - 2);
  const formats::SharedBytes config = formats::Storage(bytes.subspan(2, length)).model();
  const formats::SharedBytes weights = formats::Storage(bytes.subspan(2 + length)).model();
  std::map<std::string, formats::SharedBytes> files{{"model.safetensors", weights}};
  if (std::string_view(reinterpret_cast<const char*>(config.bytes.data()), length).find("weight_map") !=
      std::string::npos)
    files = {{"model.safetensors.index.json", config}, {"a", weights}};
  const Quantization quantize = bytes.size() % 2 == 0 ? Quantization::kNone : Quantization::kQ4;
  return language::open_bundle(formats::Storage::part(config, files), {.quantize = quantize});
}
