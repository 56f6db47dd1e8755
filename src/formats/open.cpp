// Opening a model in whichever format it has.
#include "formats/open.hpp"

#include "formats/onnx/import.hpp"
#include "formats/onnx/storage.hpp"
#include "formats/stablehlo/import.hpp"

namespace pumice::formats {

Bundle open_model(const std::filesystem::path& path) {
  const onnx::Storage file(path);
  const std::span<const std::byte> bytes = file.model().bytes;
  if (path.extension() == ".mlir" || stablehlo::is_mlir(bytes)) return stablehlo::open(bytes);
  return Bundle::of(onnx::open(path));
}

Bundle open_model(std::span<const std::byte> bytes) {
  return stablehlo::is_mlir(bytes) ? stablehlo::open(bytes) : Bundle::of(onnx::open(bytes));
}

}  // namespace pumice::formats
