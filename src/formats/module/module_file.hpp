// Module files, which hold a model apart from its front end. docs/module-format.md is their specification.
#pragma once

#include <span>
#include <vector>

#include "formats/module/container.hpp"
#include "graph/bundle.hpp"

namespace pumice::module_file {

/// What the options of loading leave of a function's inputs and outputs.
struct Signature {
  std::vector<TensorInfo> inputs;    ///< The source's, with the dimensions that are fixed.
  std::vector<size_t> outputs = {};  ///< Those of the source's that are kept.
};

enum class Form : uint8_t {
  kGraphs,  ///< An ONNX model is stored as it came only if no graph can stand for it.
  kOnnx,    ///< It always is, which takes no time to write.
};

/// Takes a signature for each function. Throws UnsupportedError for one that cannot be stored for all its sizes.
Image write(const Bundle& bundle, std::span<const Signature> signatures, Form form, const Evaluator& evaluator);

/// The sources keep the storage alive. Throws ModelError for a file that is damaged or of a later version.
Bundle read(const formats::Storage& storage);

}  // namespace pumice::module_file
