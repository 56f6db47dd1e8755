// What a front end gives the library: code that builds a model's graph for given inputs.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "graph/builder.hpp"
#include "pumice/errors.hpp"
#include "pumice/model.hpp"

namespace pumice {

/// What is known about an input when a model is imported. It is a parameter in any case, but its uses see `value` or
/// `sizes` if one is set.
struct Argument {
  TensorType type;
  std::optional<Literal> value = {};
  std::optional<std::vector<Size>> sizes = {};  ///< Its elements, of which some are symbolic.
  bool operator==(const Argument&) const = default;
};

/// Thrown while importing, when a rank, axis or size hangs on something that only a call can tell. The model is then
/// imported again at each call that brings something new.
struct PUMICE_API NeedsSpecialization {
  bool static_sizes = false;   ///< The inputs' exact sizes are needed.
  std::vector<int> values_of;  ///< The values of these inputs are needed.
  bool sizes_suffice = false;  ///< What is computed from them is wanted as sizes, which may be symbolic.
};

/// Thrown while importing, when a rank or a choice hangs on what the model computes. The model then runs as a Script.
struct PUMICE_API NeedsHost {};

/// Thrown while importing, when the model's files are no longer those that were opened.
class PUMICE_API SourceChanged : public ModelError {
 public:
  using ModelError::ModelError;
};

/// Which of a call's numbers become symbols.
struct SizePolicy {
  /// The first compilation is for exact sizes, and a size becomes symbolic once it has changed. Otherwise each size
  /// that the inputs leave open is a symbol from the start.
  bool starts_exact = false;
  /// The names of i64 inputs whose elements are sizes, which `Builder::require_sizes` gives. A scalar shares its symbol
  /// with the dimensions of its name.
  std::set<std::string> size_inputs = {};
};

class Host;
class Script;

class PUMICE_API Source {
 public:
  virtual ~Source() = default;

  virtual const std::vector<TensorInfo>& inputs() const = 0;
  /// Their declared shapes are only hints.
  virtual const std::vector<TensorInfo>& outputs() const = 0;
  virtual SizePolicy size_policy() const { return {}; }
  /// The operator of each node, by the node's name, for profiles. It may leave any out.
  virtual std::map<std::string, std::string> node_types() const { return {}; }

  /// Computes the outputs from the inputs. It runs again for each call that earlier compilations do not cover.
  virtual std::vector<Value> build(Builder& builder, const std::vector<Value>& inputs) const = 0;

  /// If it has graphs only for certain shapes, as a module of version 1 does: the arguments of each.
  virtual std::vector<std::vector<Argument>> cases() const { return {}; }

  virtual bool has_script() const { return false; }
  /// If it has one: a script that computes the outputs at these positions. The source outlives it.
  virtual std::shared_ptr<Script> script(Host& /*host*/, std::span<const size_t> /*outputs*/) const { return nullptr; }

  /// The constants that its file stores, for reports. Some may be the same.
  virtual std::vector<Literal> constants() const { return {}; }
};

using BuildGraph = std::function<std::vector<Value>(Builder&, const std::vector<Value>& inputs)>;

/// A source that is just a function.
PUMICE_API std::shared_ptr<const Source> make_source(std::vector<TensorInfo> inputs, std::vector<TensorInfo> outputs,
                                                     BuildGraph build, SizePolicy policy = {});

/// One more than the highest symbol in the arguments.
int count_symbols(std::span<const Argument> arguments);

/// Builds the source's function for one argument per input.
Function import(const Source& source, std::span<const Argument> arguments, const Evaluator& evaluator, Reading reading,
                Guessing guessing = Guessing::kAll);

}  // namespace pumice
