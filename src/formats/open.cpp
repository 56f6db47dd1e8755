// Opening a model in whichever format it has.
#include "formats/open.hpp"

#include "formats/module/module_file.hpp"
#include "formats/onnx/import.hpp"
#include "formats/stablehlo/import.hpp"

namespace pumice::formats {
namespace {

Bundle parse(const Storage& storage, std::span<const Input> weights) {
  const std::span<const std::byte> bytes = storage.model().bytes;
  const std::filesystem::path extension = storage.path().extension();
  if (extension == ".pumice" || module_file::is_module(bytes)) return module_file::read(storage);
  if (extension == ".mlir" || stablehlo::is_mlir(bytes)) return stablehlo::open(bytes);
  std::set<std::string> names;
  for (const Input& weight : weights) names.insert(weight.name);
  return onnx::open_bundle(storage, names);
}

}  // namespace

Bundle open_model(const Storage& storage, std::span<const Input> weights) {
  Bundle bundle;
  SourceFiles files = storage.read([&] { bundle = parse(storage, weights); });
  bundle.files = std::move(files);
  return bundle;
}

}  // namespace pumice::formats
