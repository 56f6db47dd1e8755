// A kernel set's commands, recorded against a binding table, so that a call is only a table and a submit.
#include "execute/recording.hpp"

#include <array>
#include <utility>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/visit.hpp"
#include "execute/cpu_fallback.hpp"
#include "hal/binding_table.hpp"

namespace pumice::execute {
namespace {

// The operations for each core in one submit. A slow GPU core gets through them in under 0.2 s, far from the 2 s at
// which a watchdog resets it, and a fast card still runs most models whole.
constexpr double kOperationsPerSubmit = 4e9;

}  // namespace

double count_operations(const plan::Step& step, plan::Capacity capacity) {
  const auto most = [&](const Size& size) { return static_cast<double>(size.bounds(capacity).high); };
  constexpr double kPerElement = 64;  // what moving an element costs beside arithmetic
  if (!step.anchor) return kPerElement * most(step.rows * step.columns);
  const Shape second = step.anchor->operands.back().layout.shape();
  const double terms = match(
      step.anchor->op, [&](const op::MatMul&) { return most(second[1]); },
      [&](const op::Convolution&) { return most(element_count(std::span(second).first(second.size() - 1))); },
      [&](const op::Attention&) { return 2 * most(step.anchor->operands[1].layout.extent(1)); },
      [&](const op::Pool& pool) { return most(pool.window.front().size * pool.window.back().size); });
  return (2 * terms + kPerElement) * most(step.rows * step.columns);
}

Recording::Recording(Device device, std::shared_ptr<const compile::KernelSet> kernels,
                     std::vector<hal::BufferRange> weights)
    : device_(std::move(device)),
      kernels_(std::move(kernels)),
      plan_(kernels_->plan),
      layout_(*kernels_, std::move(weights), hal_of(device_)->target()) {
  for (size_t segment = 0; segment < plan_.segments.size(); ++segment)
    segments_.push_back(record_segment(segment, segment == 0 ? copy_staged_inputs() : std::vector<hal::Command>()));
}

// An input that is an array has an empty staging slot, so its copy does nothing.
std::vector<hal::Command> Recording::copy_staged_inputs() const {
  std::vector<hal::Command> copies;
  if (device().target().fast_upload_memory) return copies;
  for (const plan::TensorId tensor : layout_.uploads) {
    const hal::BufferRange& to = layout_.tensors[tensor];
    copies.emplace_back(hal::Copy{{.size = to.size, .slot = layout_.staging_slot_of(tensor)}, to});
  }
  return copies;
}

hal::Dispatch Recording::bind(size_t segment, size_t step, const compile::BuiltLaunch& launch) const {
  return launch.bind(device().target(), [&](plan::TensorId tensor) {
    return tensor == plan::kScratch ? TableLayout::range_of(kernels_->schedule.scratch[segment][step])
                                    : layout_.tensors[tensor];
  });
}

bool Recording::fills_a_submit(double operations) const {
  return operations > kOperationsPerSubmit * device().target().cores;
}

std::vector<Recording::Submit> Recording::record_segment(size_t segment, std::vector<hal::Command> commands) {
  const std::vector<compile::BuiltKernel>& kernels = (*kernels_->kernels)[segment];
  std::vector<Submit> submits;
  double operations = 0;
  const auto cut = [&] {
    if (!commands.empty()) submits.emplace_back(device().record(std::exchange(commands, {})));
    operations = 0;
  };
  for (const plan::Wave& wave : kernels_->schedule.waves[segment]) {
    // The first launches of the wave's kernels run together, then their second ones, and so on.
    for (size_t turn = 0;; ++turn) {
      plan::Wave due = wave;
      std::erase_if(due,
                    [&](size_t step) { return kernels[step].is_fallback || kernels[step].launches.size() <= turn; });
      if (due.empty()) break;
      if (!commands.empty()) {
        if (!device().target().is_serial) commands.emplace_back(hal::Barrier{});
        ++barriers_;
      }
      for (const size_t step : due) {
        commands.emplace_back(bind(segment, step, kernels[step].launches[turn]));
        ++dispatches_;
      }
    }
    for (const size_t step : wave) {
      operations += count_operations(plan_.segments[segment][step], kernels_->capacity);
      if (!kernels[step].is_fallback) continue;
      cut();
      submits.emplace_back(Fallback{step});
    }
    if (fills_a_submit(operations)) cut();
  }
  cut();
  return submits;
}

std::shared_ptr<hal::Fence> Recording::submit(hal::BindingTable table, const Call& call) const {
  Progress progress{table, call};
  if (call.profiler && !device().target().fast_upload_memory)
    progress.fence = device().submit(std::array{device().record(copy_staged_inputs())}, table);
  run_stages(plan_.stages, progress);
  return std::move(progress.fence);
}

void Recording::run_stages(const std::vector<plan::Stage>& stages, Progress& progress) const {
  const auto holds = [&](plan::TensorId condition) {
    if (progress.fence) progress.fence->wait();
    check_cancelled();
    return *hal::resolve(layout_.tensors[condition], progress.table).mapped() != std::byte{0};
  };
  for (const plan::Stage& stage : stages) {
    match(
        stage.kind,
        [&](const plan::Stage::Run& run) {
          progress.call.profiler ? time_segment(run.segment, progress) : run_segment(run.segment, progress);
        },
        [&](const plan::Stage::Branch& branch) {
          run_stages(holds(branch.condition) ? branch.if_true : branch.if_false, progress);
        },
        [&](const plan::Stage::Loop& loop) {
          while (holds(loop.condition)) run_stages(loop.body, progress);
        });
  }
}

void Recording::run_segment(size_t segment, Progress& progress) const {
  for (const Submit& next : segments_[segment]) {
    check_cancelled();
    const std::shared_ptr<hal::Fence> earlier = progress.fence;
    match(
        next,
        [&](const std::shared_ptr<hal::CommandList>& list) {
          progress.fence = device().submit({&list, 1}, progress.table);
        },
        [&](const Fallback& fallback) { run_fallback(segment, fallback.step, progress.table); });
    // Work that is queued cannot be cancelled, and one submit ahead is enough to keep the device busy.
    if (earlier && progress.call.destination == Destination::kHost && &next != &segments_[segment].back())
      earlier->wait();
  }
}

void Recording::run_fallback(size_t segment, size_t step, hal::BindingTable table) const {
  run_on_cpu(device(), plan_.segments[segment][step], (*kernels_->kernels)[segment][step],
             [&](plan::TensorId tensor) { return hal::resolve(layout_.tensors[tensor], table); });
}

void Recording::describe(ModelStats& stats) const {
  stats.dispatches += dispatches_;
  stats.barriers += barriers_;
  for (size_t segment = 0; segment < plan_.segments.size(); ++segment) {
    for (size_t step = 0; step < plan_.segments[segment].size(); ++step) {
      if ((*kernels_->kernels)[segment][step].is_fallback)
        stats.cpu_fallbacks.push_back(plan_.segments[segment][step].name);
    }
  }
}

std::string Recording::list_launches() const {
  std::string text;
  for (size_t segment = 0; segment < plan_.segments.size(); ++segment) {
    for (const plan::Wave& wave : kernels_->schedule.waves[segment]) {
      for (const size_t step : wave) {
        for (const compile::BuiltLaunch& launch : (*kernels_->kernels)[segment][step].launches)
          text += fmt::format("launch {} {:?}\n", launch.name, plan_.segments[segment][step].name);
      }
    }
  }
  return text;
}

}  // namespace pumice::execute
