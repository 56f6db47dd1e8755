// What stands behind a Model: its source, and the compilations of it that calls have needed.
//
// Most models are compiled once, at load, with a symbol for each dimension that they leave open. A call that this
// does not cover (an empty input, one name for two sizes, a broken guard, a value that decides a shape) gets a
// compilation that assumes less, and in the end one for its exact sizes. All of them share weights and kernels.
#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "graph/source.hpp"
#include "runtime/executable.hpp"
#include "runtime/signature.hpp"

namespace pumice::runtime {

class LoadedModel {
 public:
  LoadedModel(std::unique_ptr<Source> source, const LoadOptions& options);

  const Device& device() const { return compiler_.device(); }
  const std::vector<TensorInfo>& inputs() const { return inputs_; }
  const std::vector<TensorInfo>& outputs() const { return outputs_; }

  Outputs run(const std::vector<Input>& inputs, Destination destination, const std::stop_token& stop);
  ModelStats stats() const;
  std::string dump() const;

 private:
  using Values = std::span<const InputValue* const>;

  struct Specialization {
    std::vector<Argument> arguments;
    std::vector<Guard> guards;
    std::string text;
    Executable executable;

    /// The symbols' values, if the call is one that this was compiled for.
    std::optional<std::vector<int64_t>> bind(Values values) const;
  };
  using Binding = std::pair<std::shared_ptr<Specialization>, std::vector<int64_t>>;

  void compile_ahead(const std::stop_token& stop);
  /// Gives nothing if the importer needs to know more, and takes note of what.
  std::shared_ptr<Specialization> compile(std::vector<Argument> arguments, const std::stop_token& stop);
  std::vector<Argument> arguments_for(Values values, bool exact) const;
  std::optional<Binding> find(Values values);
  Binding specialize(Values values, const std::stop_token& stop);

  std::unique_ptr<Source> source_;
  Precision precision_;
  std::vector<TensorInfo> inputs_;
  std::vector<TensorInfo> outputs_;
  Compiler compiler_;

  std::mutex compile_mutex_;  // also guards needs_
  NeedsSpecialization needs_;

  mutable std::mutex mutex_;
  std::list<std::shared_ptr<Specialization>> specializations_;  // the most recently used first
  uint64_t compilations_ = 0;
};

}  // namespace pumice::runtime
