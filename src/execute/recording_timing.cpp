// The part of a recording that runs its launches one at a time, for a profile.
#include <chrono>
#include <utility>

#include "execute/profiler.hpp"
#include "execute/recording.hpp"

namespace pumice::execute {

void Recording::time_segment(size_t segment, const Progress& progress) const {
  const Call& call = progress.call;
  const plan::Segment& steps = plan_.segments[segment];
  const std::vector<compile::BuiltKernel>& kernels = (*kernels_->kernels)[segment];
  std::vector<size_t> pending;
  const std::vector<Interval> sizes = exact_sizes(call);
  const auto run_pending = [&] {
    Tasks tasks;
    for (const size_t step : pending) {
      for (const compile::BuiltLaunch& launch : kernels[step].launches)
        tasks.push_back(bind(segment, step, launch, sizes));
    }
    const std::vector<double> seconds = hal::time_tasks(device(), tasks, progress.table);
    size_t first = 0;
    for (const size_t step : std::exchange(pending, {})) {
      const size_t count = kernels[step].launches.size();
      if (count > 0)
        call.profiler->add(plan_, steps[step], kernels[step], call.symbols, std::span(seconds).subspan(first, count));
      first += count;
    }
  };
  for (const plan::Wave& wave : kernels_->schedule.waves[segment]) {
    for (const size_t step : wave) {
      if (kernels[step].is_fallback) {
        run_pending();
        const auto start = std::chrono::steady_clock::now();
        run_fallback(segment, step, progress.table);
        const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
        if (!kernels[step].launches.empty())
          call.profiler->add(plan_, steps[step], kernels[step], call.symbols, {&seconds, 1});
        continue;
      }
      pending.push_back(step);
    }
  }
  run_pending();
}

}  // namespace pumice::execute
