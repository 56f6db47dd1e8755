// The part of a recording that runs its launches one at a time, for a profile.
#include <chrono>
#include <utility>

#include "base/activity.hpp"
#include "execute/profiler.hpp"
#include "execute/recording.hpp"
#include "hal/binding_table.hpp"

namespace pumice::execute {

void Recording::time_segment(size_t segment, const Progress& progress) const {
  const Call& call = progress.call;
  const plan::Segment& steps = plan_.segments[segment];
  const std::vector<compile::BuiltKernel>& kernels = (*kernels_->kernels)[segment];
  std::vector<size_t> pending;
  double operations = 0;
  const auto run_pending = [&] {
    check_cancelled();
    std::vector<hal::Command> commands;
    for (const size_t step : pending) {
      for (const compile::BuiltLaunch& launch : kernels[step].launches)
        commands.emplace_back(hal::resolve(bind(segment, step, launch), progress.table));
    }
    const std::vector<double> seconds = commands.empty() ? std::vector<double>() : device().time_dispatches(commands);
    size_t first = 0;
    for (const size_t step : std::exchange(pending, {})) {
      const size_t count = kernels[step].launches.size();
      if (count > 0)
        call.profiler->add(plan_, steps[step], kernels[step], call.symbols, std::span(seconds).subspan(first, count));
      first += count;
    }
    operations = 0;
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
      operations += count_operations(steps[step], kernels_->capacity);
      if (fills_a_submit(operations)) run_pending();
    }
  }
  run_pending();
}

}  // namespace pumice::execute
