// A model's source, and the compilations of it that calls have needed.
//
// Most models are compiled once, at load, with a symbol for each dimension that they leave open. A call that this
// does not cover (an empty input, one name for two sizes, a broken guard, a value that decides a shape) gets a
// compilation that assumes less, and in the end one for its exact sizes. All of them share weights and kernels.
#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "runtime/executable.hpp"
#include "runtime/interface.hpp"
#include "runtime/script_runner.hpp"

namespace pumice::runtime {

/// What a call gives for each of the source's inputs, state included.
struct CallValues {
  std::vector<const std::vector<int64_t>*> shapes;
  std::function<Literal(size_t parameter)> literal;
};

/// With a symbol for each open size: one for each name if `trust_names`, and else one for each axis.
std::vector<Argument> declared_arguments(std::span<const TensorInfo> inputs, bool trust_names);

struct Specialization {
  std::vector<Argument> arguments;
  std::string text;
  Executable executable;

  /// The symbols' values, if the call is one that this was compiled for.
  std::optional<std::vector<int64_t>> bind(const CallValues& values) const;
};

/// Safe to use from several threads. Clones of a model share it.
class Specializer {
 public:
  using Binding = std::pair<std::shared_ptr<Specialization>, std::vector<int64_t>>;

  Specializer(std::shared_ptr<const Source> source, Interface interface, std::shared_ptr<Compiler> compiler,
              Precision precision);

  const Device& device() const { return compiler_->device(); }
  const Interface& interface() const { return interface_; }
  const Source& source() const { return *source_; }
  Precision precision() const { return precision_; }
  const Tuner& tuner() { return compiler_->tuner(); }

  /// Compiles what the declared inputs allow, before any call.
  std::vector<std::shared_ptr<Specialization>> compile_ahead();
  /// Gives null where the model has to run as a script.
  Binding specialize(const CallValues& values);
  /// Null until the model has turned out to need one, after which it serves every call.
  ScriptRunner* script() const;

  /// The optimised function for a shape for each of the source's inputs. Nothing is compiled.
  Function function_for(std::span<const std::vector<int64_t>* const> shapes) const;

  /// All but the figures of the last recording.
  ModelStats stats() const;
  /// The arguments of each compilation that is kept.
  std::vector<std::vector<Argument>> compiled_calls() const;
  /// Null if there is none yet.
  std::shared_ptr<Specialization> latest() const;

 private:
  /// Gives nothing if the importer needs to know more, and takes note of what.
  std::shared_ptr<Specialization> compile(std::vector<Argument> arguments);
  /// The same, but it neither guards the source's files nor keeps the result.
  std::shared_ptr<Specialization> build(std::vector<Argument> arguments);
  void turn_to_script();
  void select_results(Function& function) const;
  std::vector<int64_t> limits_of(std::span<const Argument> arguments) const;
  std::vector<Argument> arguments_for(const CallValues& values, bool exact) const;
  std::optional<Binding> find(const CallValues& values);

  std::shared_ptr<const Source> source_;
  Precision precision_;
  Interface interface_;
  std::shared_ptr<Compiler> compiler_;

  std::mutex compile_mutex_;  // also guards needs_
  NeedsSpecialization needs_;

  mutable std::mutex mutex_;
  std::list<std::shared_ptr<Specialization>> specializations_;  // the most recently used first
  uint64_t compilations_ = 0;
  std::unique_ptr<ScriptRunner> script_;
};

}  // namespace pumice::runtime
