// What all compilations of one model share: the device, its back end, and the programs and weights already on it.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <vector>

#include "compile/content_hash.hpp"
#include "compile/program_store.hpp"
#include "compile/tuner.hpp"
#include "compile/weight_store.hpp"
#include "graph/source_files.hpp"
#include "plan/backend.hpp"

namespace pumice::compile {

/// Safe to use from several threads.
class Compiler {
 public:
  explicit Compiler(Device device, std::optional<TuneOptions> tuning = {}, SourceFiles files = {});

  const Device& device() const { return device_; }
  hal::Device& hal() const { return *hal_of(device_); }
  const Target& target() const { return hal().target(); }
  const plan::Backend& backend() const { return *backend_; }
  const SourceFiles& files() const { return files_; }
  Tuner& tuner() { return tuner_; }
  WeightStore& weights() { return weights_; }

  /// Builds in parallel those programs that are new. One that the driver rejects is null.
  std::vector<std::shared_ptr<hal::Program>> build(std::span<const ProgramSource* const> sources);

  uint64_t programs_built() const;
  uint64_t weight_bytes() const { return weights_.bytes(); }

 private:
  Device device_;
  SourceFiles files_;
  std::unique_ptr<plan::Backend> backend_;
  Tuner tuner_;
  ProgramStore programs_;
  WeightStore weights_;
  mutable std::mutex mutex_;
  std::map<ContentHash, std::shared_ptr<hal::Program>> shaders_;
  std::set<std::string> host_kernels_;  // these need no building, and are only counted
};

}  // namespace pumice::compile
