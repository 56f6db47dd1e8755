// A plan's kernels and schedule for one capacity: all of a recording but its memory.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "compile/compiler.hpp"
#include "plan/schedule.hpp"

namespace pumice::compile {

struct BuiltLaunch {
  std::string name;
  std::shared_ptr<hal::Program> program;
  std::vector<plan::TensorId> bindings;
  Grid groups;

  /// `find` gives the memory of a tensor, or of plan::kScratch.
  hal::Dispatch bind(const Target& target, const std::function<hal::BufferRange(plan::TensorId)>& find) const;
};

struct BuiltKernel {
  std::vector<BuiltLaunch> launches;
  bool is_fallback = false;  ///< The GPU cannot run the step, so these launches are the CPU's.
  uint64_t fallback_scratch_bytes = 0;
};

struct KernelSet {
  KernelSet(Compiler& compiler, const Workload& given);
  KernelSet(const KernelSet&) = delete;
  KernelSet& operator=(const KernelSet&) = delete;

  bool serves(std::span<const int64_t> symbols) const;

  std::vector<Interval> capacity;
  std::optional<plan::Plan> refined;  ///< The back end's better plan for this capacity, if it has one.
  const plan::Plan& plan;
  std::vector<std::vector<BuiltKernel>> kernels;  ///< By segment and step.
  plan::Schedule schedule;
  bool is_reserved = false;  ///< It was promised at load, so neither it nor its recordings are dropped.
};

}  // namespace pumice::compile
