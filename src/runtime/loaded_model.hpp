// What stands behind a Model: compilations that it shares with its clones, and state of its own.
#pragma once

#include <memory>
#include <mutex>

#include "runtime/specializer.hpp"
#include "runtime/state.hpp"

namespace pumice::runtime {

class LoadedModel {
 public:
  /// With state as at first, and nothing compiled that the specializer does not have.
  explicit LoadedModel(std::shared_ptr<Specializer> specializer);
  static std::shared_ptr<LoadedModel> load(std::unique_ptr<Source> source, const LoadOptions& options);
  std::shared_ptr<LoadedModel> clone();

  const Device& device() const { return specializer_->device(); }
  const Interface& interface() const { return specializer_->interface(); }

  Outputs run(const std::vector<Input>& inputs, Destination destination, Profiler* profiler = nullptr);
  Profile profile(const std::vector<Input>& inputs, int runs);
  std::vector<TunedStep> tuning() const { return specializer_->tuner().measured(); }

  Array read_state(std::string_view name);
  void write_state(std::string_view name, const InputValue& value);
  void reset_state(std::optional<std::string_view> name);

  ModelStats stats();
  std::string dump();

 private:
  bool has_state() const { return !interface().states.empty(); }
  std::vector<Array> run_script(Call call);
  size_t find_state(std::string_view name) const;
  CallValues values_of(std::span<const InputValue* const> inputs) const;
  void with_latest_recording(const std::function<void(const Recording&)>& visit);

  std::shared_ptr<Specializer> specializer_;
  std::mutex turn_;  // guards state_
  State state_;
  std::atomic<uint64_t> calls_ = 0;
};

}  // namespace pumice::runtime
