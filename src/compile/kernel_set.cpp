// A plan's kernels and schedule for one capacity, and one choice of donated inputs.
#include "compile/kernel_set.hpp"

#include <algorithm>
#include <optional>
#include <set>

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

// How many of a step's other candidates are built, at most, in search of one that does not spill.
constexpr int kMostAlternatives = 4;

void generate(Compiler& compiler, const Workload& workload, std::span<Job> jobs, plan::Variant variant) {
  const TimedPhase phase("generating kernels");
  run_in_parallel(jobs.size(), [&](size_t i) {
    try {
      *jobs[i].kernel = compiler.backend().compile(workload.plan, *jobs[i].step, workload.capacity, variant);
      jobs[i].refusal.clear();
    } catch (const UnsupportedError& error) {
      *jobs[i].kernel = {};
      jobs[i].refusal = error.what();
    }
  });
}

void build_programs(Compiler& compiler, std::span<Job> jobs) {
  std::vector<const ProgramSource*> sources;
  for (const Job& job : jobs) {
    for (const plan::Launch& launch : job.kernel->launches) sources.push_back(&launch.program);
  }
  const std::vector<std::shared_ptr<hal::Program>> programs = compiler.build(sources);
  auto program = programs.begin();
  for (Job& job : jobs) {
    *job.built = {.scratch_bytes = job.kernel->scratch_bytes};
    for (const plan::Launch& launch : job.kernel->launches) {
      if (!*program) job.refusal = "the driver rejected its kernel";
      job.built->launches.push_back({launch.program.name, *program++, launch.bindings, launch.workgroups});
    }
  }
}

int64_t count_spills(const BuiltKernel& kernel) {
  int64_t spills = 0;
  for (const BuiltLaunch& launch : kernel.launches) spills += launch.program->statistics().spills;
  return spills;
}

// A kernel that spills gives way to the next candidate that spills less.
void avoid_spills(Compiler& compiler, const Workload& workload, std::vector<Job> jobs) {
  for (int choice = 1; choice <= kMostAlternatives; ++choice) {
    std::erase_if(jobs, [&](const Job& job) { return choice >= job.kernel->choices || count_spills(*job.built) == 0; });
    if (jobs.empty()) return;
    std::vector<plan::Kernel> kernels(jobs.size());
    std::vector<BuiltKernel> built(jobs.size());
    std::vector<Job> rivals;
    for (size_t i = 0; i < jobs.size(); ++i) rivals.push_back({jobs[i].step, &kernels[i], &built[i], {}});
    generate(compiler, workload, rivals, {.choice = choice});
    build_programs(compiler, rivals);
    for (size_t i = 0; i < jobs.size(); ++i) {
      if (!rivals[i].refusal.empty()) continue;
      if (count_spills(built[i]) < count_spills(*jobs[i].built)) std::swap(built[i], *jobs[i].built);
      for (const BuiltLaunch& loser : built[i].launches) {
        if (const int spills = loser.program->statistics().spills; spills > 0)
          log_message(LogLevel::kDebug, fmt::format("kernel {:?} has {} spills, and gives way", loser.name, spills));
      }
    }
  }
}

// Returns the jobs that did not succeed.
std::vector<Job> attempt(Compiler& compiler, const Workload& workload, std::vector<Job> jobs, Attempt how,
                         int max_threads = plan::Variant().max_threads) {
  generate(compiler, workload, jobs, {.plain = how == Attempt::kPlain, .max_threads = max_threads});
  std::set<const plan::Step*> measured;
  if (how == Attempt::kFast) {
    std::vector<DraftStep> drafts;
    drafts.reserve(jobs.size());
    for (const Job& job : jobs) drafts.push_back({job.step, job.kernel});
    measured = compiler.tuner().improve(workload, drafts);
  }
  build_programs(compiler, jobs);
  std::vector<Job> guessed;
  for (const Job& job : jobs) {
    job.built->is_fallback = how == Attempt::kCpu;
    if (how == Attempt::kFast && job.refusal.empty() && !measured.contains(job.step)) guessed.push_back(job);
  }
  avoid_spills(compiler, workload, std::move(guessed));
  std::erase_if(jobs, [](const Job& job) { return job.refusal.empty(); });
  return jobs;
}

// An OpenCL driver may allow a kernel fewer threads than it does the device, and says so only once it has built it.
std::vector<Job> attempt_smaller_workgroups(Compiler& compiler, const Workload& workload, std::vector<Job> jobs) {
  for (const int threads : {128, 64, 32}) {
    const auto is_larger = [&](const plan::Launch& launch) {
      const auto* kernel = std::get_if<OpenClKernel>(&launch.program.code);
      return kernel != nullptr && kernel->threads > threads;
    };
    const auto larger = std::ranges::stable_partition(
        jobs, [&](const Job& job) { return std::ranges::none_of(job.kernel->launches, is_larger); });
    if (larger.empty()) continue;
    std::vector<Job> failed = attempt(compiler, workload, {larger.begin(), larger.end()}, Attempt::kPlain, threads);
    // The driver's refusal is the cause. That no generator serves so few threads is only its consequence.
    for (Job& job : failed) job.refusal = std::ranges::find(larger, job.step, &Job::step)->refusal;
    jobs.erase(larger.begin(), larger.end());
    jobs.insert(jobs.end(), failed.begin(), failed.end());
  }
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
  jobs = attempt_smaller_workgroups(compiler, workload, std::move(jobs));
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
