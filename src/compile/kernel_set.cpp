// A plan's kernels and schedule for one capacity, and one choice of donated inputs.
#include "compile/kernel_set.hpp"

#include <algorithm>
#include <optional>

#include "base/check.hpp"
#include "base/log.hpp"
#include "base/parallel.hpp"
#include "base/timed_phase.hpp"
#include "plan/donation.hpp"

namespace pumice::compile {
namespace {

// A step goes down this list until something can run it.
enum class Attempt : uint8_t { kFast, kPlain, kCpu };

struct Job {
  const plan::Step* step;
  plan::Kernel* kernel;
  BuiltKernel* built;
  std::string refusal;
};

// Returns the jobs that did not succeed.
std::vector<Job> attempt(Compiler& compiler, const Workload& workload, std::vector<Job> jobs, Attempt how) {
  std::optional<TimedPhase> phase(std::in_place, "generating kernels");
  run_in_parallel(jobs.size(), [&](size_t i) {
    try {
      *jobs[i].kernel = compiler.backend().compile(workload.plan, *jobs[i].step, workload.capacity,
                                                   {.plain = how == Attempt::kPlain});
      jobs[i].refusal.clear();
    } catch (const UnsupportedError& error) {
      *jobs[i].kernel = {};
      jobs[i].refusal = error.what();
    }
  });
  phase.reset();
  if (how == Attempt::kFast) {
    std::vector<DraftStep> drafts;
    drafts.reserve(jobs.size());
    for (const Job& job : jobs) drafts.push_back({job.step, job.kernel});
    compiler.tuner().improve(workload, drafts);
  }
  std::vector<const ProgramSource*> sources;
  for (const Job& job : jobs) {
    for (const plan::Launch& launch : job.kernel->launches) sources.push_back(&launch.program);
  }
  const std::vector<std::shared_ptr<hal::Program>> programs = compiler.build(sources);
  auto program = programs.begin();
  for (Job& job : jobs) {
    *job.built = {.scratch_bytes = job.kernel->scratch_bytes, .is_fallback = how == Attempt::kCpu};
    for (const plan::Launch& launch : job.kernel->launches) {
      if (!*program) job.refusal = "the driver rejected its kernel";
      job.built->launches.push_back({launch.program.name, *program++, launch.bindings, launch.workgroups});
    }
  }
  std::erase_if(jobs, [](const Job& job) { return job.refusal.empty(); });
  return jobs;
}

// The checked mode poisons each output before it is written, and names steps by their places in the plan.
std::optional<plan::Plan> refine(const Compiler& compiler, const Workload& given, std::span<const size_t> donated) {
  std::optional<plan::Plan> refined = compiler.backend().refine(given.plan, given.capacity);
  if (donated.empty() || compiler.target().is_checked) return refined;
  if (!refined) refined = given.plan;
  plan::alias_donated_inputs(*refined, donated);
  return refined;
}

[[noreturn]] void refuse(const Job& job, const Compiler& compiler) {
  fail<UnsupportedError>("node {:?} cannot run on {}: {}", job.step->name, compiler.hal().info().name, job.refusal);
}

KernelSet::Kernels build_kernels(Compiler& compiler, const Workload& workload) {
  KernelSet::Kernels kernels;
  std::vector<std::vector<plan::Kernel>> generated;
  std::vector<Job> jobs;
  for (const plan::Segment& segment : workload.plan.segments) {
    generated.emplace_back(segment.size());
    kernels.emplace_back(segment.size());
    for (size_t i = 0; i < segment.size(); ++i)
      jobs.push_back({&segment[i], &generated.back()[i], &kernels.back()[i], {}});
  }
  jobs = attempt(compiler, workload, std::move(jobs), Attempt::kFast);
  jobs = attempt(compiler, workload, std::move(jobs), Attempt::kPlain);
  for (const Job& job : jobs) {
    if (job.step->anchor) refuse(job, compiler);  // its weights are packed for the GPU
    log_message(LogLevel::kWarning, fmt::format("node {:?} runs on the CPU: {}", job.step->name, job.refusal));
  }
  if (!jobs.empty()) {
    Compiler host(get_device("cpu"));
    for (const Job& job : attempt(host, workload, std::move(jobs), Attempt::kCpu)) refuse(job, host);
  }
  return kernels;
}

}  // namespace

hal::Dispatch BuiltLaunch::bind(const Target& target,
                                const std::function<hal::BufferRange(plan::TensorId)>& find) const {
  hal::Dispatch dispatch{program, {}, workgroups};
  for (const plan::TensorId tensor : bindings) {
    const hal::BufferRange whole = find(tensor);
    const uint64_t page = whole.size > target.max_binding_bytes ? plan::page_bytes(target) : whole.size;
    for (uint64_t start = 0; start < whole.size; start += page) {
      dispatch.bindings.push_back({whole.buffer, whole.offset + start, std::min(page, whole.size - start), whole.slot});
    }
  }
  return dispatch;
}

KernelSet::KernelSet(Compiler& compiler, const Workload& given, std::vector<size_t> donated_inputs,
                     const KernelSet* sibling)
    : capacity(given.capacity.begin(), given.capacity.end()),
      donated(std::move(donated_inputs)),
      refined(refine(compiler, given, donated)),
      plan(refined ? *refined : given.plan) {
  // Kernels that are compiled ahead look at the sizes as they run. Only the checked mode's guards know the capacity.
  const Target& target = compiler.target();
  if (sibling && &sibling->plan == &plan && !target.compiles_kernels && !target.is_checked) {
    kernels = sibling->kernels;
  } else {
    std::vector<hal::BufferRange> weights(given.weights.begin(), given.weights.end());
    weights.resize(plan.tensors.size());
    kernels = std::make_shared<const Kernels>(build_kernels(compiler, {plan, capacity, given.symbols, weights}));
  }
  std::vector<std::vector<uint64_t>> scratch_bytes;
  for (const std::vector<BuiltKernel>& segment : *kernels) {
    scratch_bytes.emplace_back();
    for (const BuiltKernel& kernel : segment)
      scratch_bytes.back().push_back(kernel.is_fallback ? 0 : kernel.scratch_bytes);
  }
  schedule = plan::schedule(plan, scratch_bytes, capacity, target);
}

bool KernelSet::serves(std::span<const int64_t> symbols, std::span<const size_t> donated_inputs) const {
  const auto is_within = [](int64_t size, Interval range) { return range.low <= size && size <= range.high; };
  return std::ranges::equal(symbols, capacity, is_within) && std::ranges::equal(donated_inputs, donated);
}

}  // namespace pumice::compile
