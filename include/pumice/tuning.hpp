// Tuning: timing a step's candidate kernels on the device, and keeping the fastest that is right.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "pumice/export.hpp"

namespace pumice {

struct TuneOptions {
  int candidates = 16;     ///< The most to try for a step, the default among them.
  bool all_steps = false;  ///< Also times the steps that have a stored winner, or only one candidate.
  /// Called after each step, on the thread that loads or runs the model. It must not use that model.
  std::function<void(size_t done, size_t total)> progress = {};
};

/// What was measured for one step, which stands for all with the same kernel.
struct TunedStep {
  enum class Verdict : uint8_t {
    kRight,
    kWrong,    ///< Its result is not the default's.
    kRefused,  ///< It could not be built for the device.
  };
  struct Candidate {
    std::vector<std::string> launches;  ///< Their names, which say how each is configured.
    Verdict verdict = Verdict::kRight;
    double milliseconds = 0;  ///< For all its launches, with their barriers.
    std::string note;         ///< Why it is wrong or was refused.
  };

  std::string node;
  std::string work;  ///< The operation and its sizes.
  size_t occurrences = 0;
  std::vector<Candidate> candidates;  ///< The default comes first.
  size_t winner = 0;
};

/// A JSON array with an object for each step.
PUMICE_API std::string to_json(std::span<const TunedStep> steps);

}  // namespace pumice
