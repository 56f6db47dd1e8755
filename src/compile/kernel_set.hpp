// A plan's kernels and schedule for one capacity, and one choice of donated inputs.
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
  Grid workgroups;

  /// `find` gives the memory of a tensor, or of plan::kScratch.
  hal::Dispatch bind(const Target& target, const std::function<hal::BufferRange(plan::TensorId)>& find) const;
};

struct BuiltKernel {
  std::vector<BuiltLaunch> launches;
  uint64_t scratch_bytes = 0;
  bool is_fallback = false;  ///< The GPU cannot run the step, so these launches are the CPU's.
};

struct KernelSet {
  using Kernels = std::vector<std::vector<BuiltKernel>>;  ///< By segment and step.

  /// `donated` has positions among the plan's inputs, in order. If the device's kernels serve every size, it shares
  /// those of `sibling`, a set for the same plan.
  KernelSet(Compiler& compiler, const Workload& given, std::vector<size_t> donated = {},
            const KernelSet* sibling = nullptr);
  KernelSet(const KernelSet&) = delete;
  KernelSet& operator=(const KernelSet&) = delete;

  bool serves(std::span<const int64_t> symbols, std::span<const size_t> donated_inputs) const;

  std::vector<Interval> capacity;
  std::vector<size_t> donated;
  std::optional<plan::Plan> refined;  ///< Set if the back end or donation has changed the plan.
  const plan::Plan& plan;
  std::shared_ptr<const Kernels> kernels;
  plan::Schedule schedule;
};

}  // namespace pumice::compile
