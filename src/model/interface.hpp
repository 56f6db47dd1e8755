// How a model's own inputs and outputs appear to its caller, once some are state and others are dropped.
#pragma once

#include <vector>

#include "graph/bundle.hpp"
#include "plan/state.hpp"
#include "pumice/model.hpp"

namespace pumice::model {

struct Interface {
  /// Throws InputError for an option that does not fit the model.
  Interface(std::shared_ptr<const Source> whole, std::span<const Variable> variables, const LoadOptions& options);

  /// What is compiled: the whole source, but for the outputs of which only the last position is asked for.
  std::shared_ptr<const Source> source;

  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  std::vector<TensorInfo> states;

  /// The source's inputs. Those that are not in `feedback` are `inputs`, in order.
  std::vector<TensorInfo> parameters;
  /// The same before `fix_required_state_sizes`, as a module declares them.
  std::vector<TensorInfo> declared_parameters;
  /// The source's outputs that are computed: `outputs`, and then one for each state. For a state that is only read, the
  /// count goes on past the outputs, through the parameters.
  std::vector<size_t> results;
  /// For each state.
  std::vector<plan::Feedback> feedback;
  /// For each state, its place among those of all the model's functions.
  std::vector<size_t> state_indices;
  std::map<std::string, int64_t> max_dims;

  /// Fixes the open sizes of states that the source allows only one value for.
  void fix_required_state_sizes(const SourceFiles& files);

  /// `parameters` in a first call, when a state is empty along each open axis that no input shares.
  std::vector<TensorInfo> parameters_at_first() const;
  /// The first of `inputs` that has a dimension of this name, and its axis.
  std::optional<std::pair<size_t, size_t>> input_axis_named(const Dimension& dimension) const;
};

}  // namespace pumice::model
