// Opening a model in whichever format it has.
#include "formats/open.hpp"

#include "base/check.hpp"
#include "formats/language/open.hpp"
#include "formats/module/module_file.hpp"
#include "formats/onnx/import.hpp"
#include "formats/stablehlo/import.hpp"

namespace pumice::formats {
namespace {

Bundle parse(const Storage& storage, const LoadOptions& options) {
  if (language::is_checkpoint(storage)) return language::open_bundle(storage, {options.precision, options.quantize});
  require<InputError>(options.quantize == Quantization::kNone,
                      "quantize is for a language model's GGUF file or folder, and {} is neither",
                      storage.description());
  const std::span<const std::byte> bytes = storage.model().bytes;
  const std::filesystem::path extension = storage.path().extension();
  if (extension == ".pumice" || module_file::is_module(bytes)) return module_file::read(storage);
  if (extension == ".mlir" || stablehlo::is_mlir(bytes)) return stablehlo::open(bytes);
  std::set<std::string> names;
  for (const Input& weight : options.weights) names.insert(weight.name);
  return onnx::open_bundle(storage, names);
}

}  // namespace

Bundle open_model(const Storage& storage, const LoadOptions& options) {
  Bundle bundle;
  SourceFiles files = storage.read([&] { bundle = parse(storage, options); });
  bundle.files = std::move(files);
  return bundle;
}

Bundle open_model(const std::filesystem::path& path, const LoadOptions& options) {
  return open_model(Storage(language::main_file(path)), options);
}

}  // namespace pumice::formats
