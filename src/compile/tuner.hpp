// Choosing among a step's kernels by measurement: now, or in an earlier process.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "compile/disk_cache.hpp"
#include "graph/bundle.hpp"
#include "hal/hal.hpp"
#include "plan/backend.hpp"
#include "pumice/tuning.hpp"

namespace pumice::compile {

/// A plan as one call runs it.
struct Workload {
  const plan::Plan& plan;
  plan::Capacity capacity;
  std::span<const int64_t> symbols;
  std::span<const hal::BufferRange> weights;  ///< By tensor.
};

/// A step with the kernel that it is to get, which is not built yet.
struct DraftStep {
  const plan::Step* step;
  plan::Kernel* kernel;
};

/// Steps are alike, and share a winner, if their default kernels have the same code and grids.
/// Safe to use from several threads.
class Tuner {
 public:
  /// With no options it measures nothing, and only applies the winners that are stored.
  Tuner(hal::Device& device, const plan::Backend& backend, std::optional<TuneOptions> options);

  /// Replaces default kernels by those that have won against them. Gives the steps whose kernels have been measured.
  std::set<const plan::Step*> improve(const Workload& workload, std::span<const DraftStep> steps);

  bool measures() const { return options_.has_value(); }
  std::vector<TunedStep> measured() const;

  /// For a module file: the winners that this model has used, and those that it was given.
  TuningHints hints() const;
  /// Takes those for this device and driver. What is measured or stored on this machine comes first.
  void take_hints(std::span<const TuningHints> all);

 private:
  struct Winner {
    int choice = 0;
    ContentHash kernel;  ///< So that a ranking which has changed cannot put an unchecked kernel in its place.
  };
  struct Family {
    ContentHash key;
    std::vector<DraftStep> alike;
    std::optional<Winner> winner;
  };

  std::optional<Winner> recall(ContentHash key);
  void tune(const Workload& workload, std::span<Family* const> families);

  hal::Device& device_;
  const plan::Backend& backend_;
  std::optional<TuneOptions> options_;
  DiskCache stored_;

  std::mutex tuning_;  // one measurement at a time
  mutable std::mutex mutex_;
  std::map<ContentHash, Winner> winners_;  // those measured here
  std::map<ContentHash, Winner> hints_;    // those from the disk or a module file
  std::vector<TunedStep> measured_;
};

}  // namespace pumice::compile
