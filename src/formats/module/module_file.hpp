// Module files, which hold a model apart from its front end. docs/module-format.md is their specification.
#pragma once

#include <span>
#include <vector>

#include "formats/module/container.hpp"
#include "graph/bundle.hpp"

namespace pumice::module_file {

/// The calls that a function's stored graphs are to serve. A source may give another graph for each.
struct Coverage {
  using Calls = std::vector<std::vector<Argument>>;

  /// With every open size a symbol, spelled in one or more ways. At least one of them must give a graph.
  Calls general;
  /// Each in the same spellings, of which the first that served `general` is used. One that gives no graph is left out.
  std::vector<Calls> special;
  std::vector<Calls> if_guarded;  ///< The same, but wanted only where the general graph has guards.
  Calls exact;                    ///< Tried as they are.
  std::vector<size_t> outputs;    ///< Those of the source's that are kept.
};

enum class Form : uint8_t {
  kGraphs,  ///< An ONNX model is stored as it came only if no graph can stand for it.
  kOnnx,    ///< It always is, and so serves every call that it does now.
};

/// Takes a coverage for each function. Throws UnsupportedError for one whose sizes cannot be kept.
Image write(const Bundle& bundle, std::span<const Coverage> coverages, Form form, const Evaluator& evaluator);

/// The sources keep the storage alive. Throws ModelError for a file that is damaged or of a later version.
Bundle read(const formats::Storage& storage);

/// If the source came from `read`, the calls that it has graphs for.
Coverage::Calls stored_calls(const Source& source);

}  // namespace pumice::module_file
