// What stands behind a Model: compilations that it shares with its clones, and state of its own.
#pragma once

#include <memory>
#include <mutex>

#include "runtime/functions.hpp"

namespace pumice::runtime {

class LoadedModel {
  /// What the functions of one model share, and its clones do not.
  struct Shared {
    explicit Shared(const Functions& functions);
    std::mutex turn;  // guards the state
    State state;
  };

 public:
  /// Calls the function at `index`. Without `shared`, it has state of its own, as at first.
  LoadedModel(std::shared_ptr<const Functions> functions, size_t index, std::shared_ptr<Shared> shared = nullptr);
  static std::shared_ptr<LoadedModel> load(Bundle bundle, const LoadOptions& options);
  std::shared_ptr<LoadedModel> function(std::string_view name) const;
  std::shared_ptr<LoadedModel> clone();

  /// Held during any call that may take one of the model's locks.
  ForkCheck::Use use() const { return ForkCheck::Use(functions_->fork_check); }

  const Bundle& bundle() const { return functions_->bundle; }
  const std::string& nesting() const { return bundle().functions[index_].nesting; }
  const std::vector<TensorInfo>& states() const { return functions_->states; }
  const Specializer& specializer() const { return *specializer_; }
  const std::vector<std::shared_ptr<Specializer>>& specializers() const { return functions_->specializers; }
  const Device& device() const { return specializer_->device(); }
  const Interface& interface() const { return specializer_->interface(); }

  Outputs run(const std::vector<Input>& inputs, Destination destination, Profiler* profiler = nullptr);
  Profile profile(const std::vector<Input>& inputs, int runs);
  std::vector<TunedStep> tuning() const { return specializer_->tuner().measured(); }

  Array read_state(std::string_view name);
  void write_state(std::string_view name, const InputValue& value);
  void reset_state(std::optional<std::string_view> name);

  /// Of the first `count` states, copies of those that a reset would change.
  std::vector<Variable> changed_states(size_t count);

  ModelStats stats();
  std::string dump();
  /// Visits the graph and the executable that were used last, or those of each piece of a script.
  void for_each_latest(const std::function<void(const std::string& graph, const Executable&)>& visit);
  /// The optimised function for a shape for each input. With none, the inputs' sizes must be fixed.
  Function function_for(const std::vector<std::vector<int64_t>>& shapes);
  std::string mlir(const std::vector<std::vector<int64_t>>& shapes);

 private:
  bool has_state() const { return !interface().states.empty(); }
  std::vector<Array> run_script(Call call);
  void compile_ahead();
  size_t find_state(std::string_view name) const;
  CallValues values_of(std::span<const InputValue* const> inputs) const;
  void with_latest_recording(const std::function<void(const Recording&)>& visit);

  std::shared_ptr<const Functions> functions_;
  size_t index_;
  std::shared_ptr<Specializer> specializer_;
  std::shared_ptr<Shared> shared_;
  std::mutex& turn_;
  State& state_;
  std::atomic<uint64_t> calls_ = 0;
};

}  // namespace pumice::runtime
