// What a front end gives the runtime: a model that can be imported for given input types.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "graph/module.hpp"
#include "pumice/errors.hpp"
#include "pumice/model.hpp"

namespace pumice {

/// What is known about an input when a model is imported.
struct Argument {
  TensorType type;
  std::optional<Literal> value;  ///< If set, the input is still a parameter, but its uses see this constant.
  bool operator==(const Argument&) const = default;
};

/// Thrown while importing, when a rank, axis or size hangs on something that only a call can tell. The runtime then
/// imports again at each call that brings something new.
struct NeedsSpecialization {
  bool static_sizes = false;   ///< The inputs' exact sizes are needed.
  std::vector<int> values_of;  ///< The values of these inputs are needed.
  bool sizes_suffice = false;  ///< What is computed from them is wanted as sizes, which may be symbolic.
};

/// Thrown while importing, when a size or a choice hangs on what the model computes. The model then runs as a Script.
struct NeedsHost {};

/// Thrown while importing, when the model's files are no longer those that were opened.
class SourceChanged : public ModelError {
 public:
  using ModelError::ModelError;
};

class Host;
class Script;

class Source {
 public:
  virtual ~Source() = default;

  virtual const std::vector<TensorInfo>& inputs() const = 0;
  /// Their declared shapes are only hints.
  virtual const std::vector<TensorInfo>& outputs() const = 0;
  /// The operator of each node, by the node's name, for profiles. It may leave any out.
  virtual std::map<std::string, std::string> node_types() const { return {}; }

  /// Builds the module for one argument per input. Its first function is the model, with the inputs as parameters.
  virtual Module import(std::span<const Argument> arguments, const Evaluator& evaluator) const = 0;
  /// For a source that throws NeedsHost: a script that computes the outputs at these positions. The source outlives it.
  virtual std::shared_ptr<Script> script(Host& /*host*/, std::span<const size_t> /*outputs*/) const { return nullptr; }
};

}  // namespace pumice
