// What stands behind a Model: compilations that it shares with its clones, and state of its own.
#pragma once

#include <memory>
#include <mutex>

#include "model/functions.hpp"
#include "model/state.hpp"

namespace pumice::model {

class LoadedModel {
  /// What the functions of one model share, and its clones do not.
  struct Shared {
    explicit Shared(const Functions& functions);
    std::mutex turn;  // guards the state
    StateStore state;
  };

 public:
  /// Calls the function at `index`. Without `shared`, it has state of its own, as at first.
  LoadedModel(std::shared_ptr<Functions> functions, size_t index, std::shared_ptr<Shared> shared = nullptr);
  static std::shared_ptr<LoadedModel> load(Bundle bundle, const LoadOptions& options);
  std::shared_ptr<LoadedModel> with_function(std::string_view name) const;
  std::shared_ptr<LoadedModel> clone();

  /// Held during any call that may take one of the model's locks.
  ForkCheck::Use use() const { return ForkCheck::Use(functions_->fork_check); }

  Functions& functions() const { return *functions_; }
  LoadedFunction& function() const { return functions_->loaded[index_]; }
  const Bundle& bundle() const { return functions_->bundle; }
  const std::string& nesting() const { return bundle().functions[index_].nesting; }
  const std::vector<TensorInfo>& states() const { return functions_->states; }
  const Device& device() const { return functions_->compiler.device(); }
  const Interface& interface() const { return function().interface; }

  Outputs run(const std::vector<Input>& inputs, execute::Destination destination,
              execute::Profiler* profiler = nullptr);
  /// Compiles and records for a call with inputs like these. Its states must have fixed shapes.
  void prepare(const std::vector<Input>& inputs);
  Profile profile(const std::vector<Input>& inputs, int runs);
  std::vector<TunedStep> tuning() const { return functions_->compiler.tuner().measured(); }

  Array read_state(std::string_view name);
  void write_state(std::string_view name, const InputValue& value);
  void reset_state(std::optional<std::string_view> name);
  /// Goes on with the state as a failed call has left it, for a caller that knows which parts are still whole.
  void trust_state();

  /// Of the first `count` states, copies of those that a reset would change.
  std::vector<Variable> changed_states(size_t count);

  ModelStats stats();
  /// The subgraphs of the compilation that was used last, or of each that a script used last.
  std::vector<std::shared_ptr<execute::Executable>> latest_subgraphs() const;
  /// The arguments of a call with a shape for each input, and the state as it is now.
  std::vector<Argument> exact_arguments(const std::vector<std::vector<int64_t>>& shapes);

 private:
  bool has_state() const { return !interface().states.empty(); }
  void compile_ahead();
  void turn_to_script();
  std::vector<CallInput> describe(std::span<const InputValue* const> inputs) const;
  SpecializationCache::Binding specialize(std::span<const InputValue* const> inputs);
  std::vector<Array> dispatch(execute::Call call);
  std::vector<Array> run_with_state(execute::Executable& executable, execute::Call call);
  std::vector<Array> run_with_state_as_arrays(execute::Call call,
                                              const std::function<std::vector<Array>(const execute::Call&)>& run);
  size_t find_state(std::string_view name) const;

  std::shared_ptr<Functions> functions_;
  size_t index_;
  std::shared_ptr<Shared> shared_;
  std::mutex& turn_;
  StateStore& state_;
  std::atomic<uint64_t> calls_ = 0;
};

inline LoadedModel& loaded(const Model& model) { return *Internals::of(model); }

}  // namespace pumice::model
