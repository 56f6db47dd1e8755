// Models whose ranks or course hang on what they compute, or that have sequences. The host runs such a model as a
// series of subgraphs, each of which is compiled when its inputs are known.
#pragma once

#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "graph/source.hpp"
#include "pumice/array.hpp"

namespace pumice {

/// A tensor between two subgraphs: known to the host, or on the device.
using ScriptTensor = std::variant<Literal, Array>;

/// A subgraph that is built again whenever its inputs differ in a way that matters.
class LazySubgraph {
 public:
  virtual ~LazySubgraph() = default;
  /// Does not wait for the device, unless it needs the value of an input.
  virtual std::vector<ScriptTensor> run(std::span<const ScriptTensor> inputs) = 0;
};

/// What the library does for a script. It outlives the script and its subgraphs.
class Host {
 public:
  virtual ~Host() = default;
  /// `build` may throw NeedsSpecialization, which the subgraph answers. All else passes through `run`.
  virtual std::shared_ptr<LazySubgraph> make_subgraph(BuildGraph build) = 0;
  virtual std::vector<int64_t> shape(const ScriptTensor& tensor) const = 0;
  /// Waits for the elements.
  virtual Literal read(const ScriptTensor& tensor) const = 0;
};

/// For one thread at a time.
class Script {
 public:
  virtual ~Script() = default;
  virtual std::vector<ScriptTensor> run(std::vector<ScriptTensor> inputs) = 0;
};

}  // namespace pumice
