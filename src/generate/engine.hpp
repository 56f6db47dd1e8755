// Runs steps on the devices. It knows no stream.
#pragma once

#include <vector>

#include "generate/stage_model.hpp"
#include "generate/step.hpp"

namespace pumice::generate {

/// For one thread at a time.
class Engine {
 public:
  /// A step that has been started.
  class Results {
   public:
    /// Waits, and gives the token that each span drew, if it drew one.
    std::vector<int32_t> read() const;

   private:
    friend Engine;
    struct Source {
      size_t array = 0;
      int64_t row = 0;
    };
    std::vector<Array> arrays_;
    std::vector<std::optional<Source>> sources_;  // by span
  };

  /// Puts the weights on the devices, and makes ready what one stream needs to decode.
  Engine(const std::shared_ptr<const Decoder>& decoder, const Placement& placement);

  /// Whether `start` returns before the step has run, and takes tokens that are still in their slots.
  bool runs_ahead() const;
  Results start(const Step& step);
  /// Must follow a step that failed or was cancelled.
  void recover();

  void warm_up();
  /// For any thread.
  uint64_t recordings() const;

 private:
  struct Rows;

  Rows lay_out(const Step& step) const;
  Array run_layers(const Rows& rows);
  void prepare_layers(const Rows& rows);
  Array penalize(const Step& step, const Rows& rows, const Array& logits);
  Array sample(Sampler sampler, const Array& logits, const SamplerInputs& inputs);
  void copy_page(const PageCopy& copy);
  Array zero_logits(int64_t rows) const;
  const Target& last_target() const { return hal_of(stages_.back().device())->target(); }

  Limits limits_;
  int64_t vocabulary_;
  int64_t hidden_;
  std::vector<StageModel> stages_;
};

}  // namespace pumice::generate
