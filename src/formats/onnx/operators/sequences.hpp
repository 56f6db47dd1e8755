// The rules of sequences and scans, which the importer and the host both follow.
#pragma once

#include "formats/onnx/attributes.hpp"
#include "graph/builder.hpp"

namespace pumice::onnx {

/// A position that may count from the end, as one below `end`. The default is the last of those.
int64_t sequence_position(std::optional<int64_t> given, int64_t length, int64_t end);

/// What no steps make of a body's scan output, going by its declared type. A size that is not declared is 0.
Literal declared_empty_column(const GraphDef& body, size_t output);

/// How a Scan's inputs and outputs lie in time.
class ScanAxes {
 public:
  ScanAxes(const Attributes& scan, size_t inputs, int64_t opset);

  /// How many of the inputs, and of the outputs, come before the scanned ones.
  int64_t states() const { return states_; }
  /// The scanned inputs, with their steps in order along the first axis.
  std::vector<Value> by_time(std::vector<Value> inputs) const;
  /// The other way, for the scanned outputs.
  std::vector<Value> from_time(std::vector<Value> outputs) const;

 private:
  int64_t entry(std::string_view name, size_t index) const;

  Attributes scan_;
  int64_t opset_;
  int64_t states_;
};

}  // namespace pumice::onnx
