// A kernel set's commands, recorded against a binding table, so that a call is only a table and a submit.
#include "execute/recording.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/visit.hpp"
#include "execute/callback.hpp"
#include "execute/cpu_fallback.hpp"
#include "hal/binding_table.hpp"
#include "plan/work.hpp"

namespace pumice::execute {
namespace {

constexpr size_t kMostSubmitsPerWait = 8;

}  // namespace

Recording::Recording(Device device, std::shared_ptr<const compile::KernelSet> kernels,
                     std::vector<hal::BufferRange> weights)
    : device_(std::move(device)),
      kernels_(std::move(kernels)),
      plan_(kernels_->plan),
      layout_(*kernels_, std::move(weights), hal_of(device_)->target()) {
  for (size_t segment = 0; segment < plan_.segments.size(); ++segment) segments_.push_back(record_segment(segment));
  iterations_.resize(segments_.size());
  if (!hal_of(device_)->target().is_serial) record_loops(plan_.stages);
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

hal::Task Recording::bind(size_t segment, size_t step, const compile::BuiltLaunch& launch, plan::Capacity sizes) const {
  const auto find = [&](plan::TensorId tensor) {
    return tensor == plan::kScratch ? TableLayout::range_of(kernels_->schedule.scratch[segment][step])
                                    : layout_.tensors[tensor];
  };
  return {launch.bind(device().target(), find),
          plan::estimate_operations(plan_.segments[segment][step], launch.bindings, sizes)};
}

Recording::Parts<Recording::Tasks> Recording::list_tasks(size_t segment, plan::Capacity sizes) const {
  const std::vector<compile::BuiltKernel>& kernels = (*kernels_->kernels)[segment];
  Parts<Tasks> parts;
  Tasks tasks;
  if (segment == 0) {
    for (hal::Command& copy : copy_staged_inputs()) tasks.push_back({std::move(copy)});
  }
  for (const plan::Wave& wave : kernels_->schedule.waves[segment]) {
    // The first launches of the wave's kernels run together, then their second ones, and so on.
    for (size_t turn = 0;; ++turn) {
      plan::Wave due = wave;
      std::erase_if(due,
                    [&](size_t step) { return kernels[step].is_fallback || kernels[step].launches.size() <= turn; });
      if (due.empty()) break;
      if (!tasks.empty()) tasks.push_back({hal::Barrier{}});
      for (const size_t step : due) tasks.push_back(bind(segment, step, kernels[step].launches[turn], sizes));
    }
    for (const size_t step : wave) {
      if (!kernels[step].is_fallback) continue;
      if (!tasks.empty()) parts.emplace_back(std::exchange(tasks, {}));
      parts.emplace_back(Fallback{step});
    }
  }
  if (!tasks.empty()) parts.emplace_back(std::move(tasks));
  return parts;
}

Recording::Parts<Recording::Paced> Recording::record_segment(size_t segment) {
  const auto is_barrier = [](const hal::Task& task) { return std::holds_alternative<hal::Barrier>(task.command); };
  const auto is_dispatch = [](const hal::Task& task) { return std::holds_alternative<hal::Dispatch>(task.command); };
  Parts<Paced> parts;
  for (auto& part : list_tasks(segment, kernels_->capacity)) {
    if (auto* tasks = std::get_if<Tasks>(&part)) {
      dispatches_ += std::ranges::count_if(*tasks, is_dispatch);
      barriers_ += std::ranges::count_if(*tasks, is_barrier);
      if (device().target().is_serial) std::erase_if(*tasks, is_barrier);
      parts.emplace_back(std::make_unique<const hal::PacedCommands>(device(), std::move(*tasks)));
    } else {
      parts.emplace_back(std::get<Fallback>(part));
    }
  }
  return parts;
}

void Recording::record_loops(const std::vector<plan::Stage>& stages) {
  for (const plan::Stage& stage : stages) {
    match(
        stage.kind, [](const plan::Stage::Run&) {}, [](const plan::Stage::Callback&) {},
        [&](const plan::Stage::Branch& branch) {
          record_loops(branch.if_true);
          record_loops(branch.if_false);
        },
        [&](const plan::Stage::Loop& loop) {
          if (loop.body.size() > 1) return record_loops(loop.body);
          const size_t segment = std::get<plan::Stage::Run>(loop.body[0].kind).segment;
          const auto is_predicated = [](const plan::Step& step) { return step.predicate.has_value(); };
          if (loop.count || std::ranges::all_of(plan_.segments[segment], is_predicated))
            iterations_[segment] = record_iterations(segment);
        });
  }
}

Recording::Iterations Recording::record_iterations(size_t segment) const {
  // Beside this many commands a wait costs little, and so do the iterations that come after the last real one.
  constexpr size_t kCommandsPerWait = 192;
  Parts<Tasks> parts = list_tasks(segment, kernels_->capacity);
  Tasks* once = parts.size() == 1 ? std::get_if<Tasks>(parts.data()) : nullptr;
  if (once == nullptr) return {};
  once->push_back({hal::Barrier{}});
  for (size_t count = std::max<size_t>(kCommandsPerWait / once->size(), 2); count > 1; count /= 2) {
    Tasks tasks;
    for (size_t i = 0; i < count; ++i) tasks.insert(tasks.end(), once->begin(), once->end());
    tasks.pop_back();
    const hal::PacedCommands commands(device(), std::move(tasks));
    if (commands.lists() != nullptr && commands.lists()->size() == 1)
      return {commands.lists()->front(), static_cast<int64_t>(count)};
  }
  return {};
}

std::vector<Interval> Recording::exact_sizes(const Call& call) {
  std::vector<Interval> sizes;
  sizes.reserve(call.symbols.size());
  for (const int64_t size : call.symbols) sizes.push_back({size, size});
  return sizes;
}

std::shared_ptr<hal::Fence> Recording::submit(hal::BindingTable table, const Call& call) const {
  Progress progress{table, call};
  if (call.profiler && !device().target().fast_upload_memory)
    progress.fence = device().submit(std::array{device().record(copy_staged_inputs())}, table);
  run_stages(plan_.stages, progress);
  return std::move(progress.fence);
}

bool Recording::wait_for(plan::TensorId condition, const Progress& progress) const {
  if (progress.fence) progress.fence->wait();
  check_cancelled();
  return *hal::resolve(layout_.tensors[condition], progress.table).mapped() != std::byte{0};
}

const Recording::Iterations* Recording::iterations_of(const plan::Stage::Loop& loop, const Progress& progress) const {
  if (loop.body.size() > 1 || progress.call.profiler) return nullptr;
  const Iterations& iterations = iterations_[std::get<plan::Stage::Run>(loop.body[0].kind).segment];
  return iterations.list ? &iterations : nullptr;
}

// The longer a loop has run, the more iterations are queued for each wait. Those after its end do nothing.
void Recording::run_loop(const plan::Stage::Loop& loop, Progress& progress) const {
  if (loop.count) return run_counted_loop(loop, loop.count->evaluate(progress.call.symbols), progress);
  const Iterations* several = iterations_of(loop, progress);
  for (size_t submits = 0; wait_for(loop.condition, progress);) {
    if (several == nullptr) {
      run_stages(loop.body, progress);
      continue;
    }
    for (const size_t end = submits + std::min(1 + submits / 4, kMostSubmitsPerWait); submits < end; ++submits)
      progress.fence = device().submit({&several->list, 1}, progress.table);
  }
}

// The device never waits for the host. The host stays only a few submits ahead, as queued work cannot be cancelled.
void Recording::run_counted_loop(const plan::Stage::Loop& loop, int64_t count, Progress& progress) const {
  std::shared_ptr<hal::Fence> earlier;
  const auto hold_back = [&] {
    if (const auto fence = std::exchange(earlier, progress.fence)) fence->wait();
    check_cancelled();
  };
  const Iterations* several = iterations_of(loop, progress);
  for (size_t submits = 1; several != nullptr && count >= several->count; count -= several->count, ++submits) {
    progress.fence = device().submit({&several->list, 1}, progress.table);
    if (submits % kMostSubmitsPerWait == 0) hold_back();
  }
  for (; count > 0; --count) {
    run_stages(loop.body, progress);
    if (several == nullptr) hold_back();
  }
}

void Recording::run_stages(const std::vector<plan::Stage>& stages, Progress& progress) const {
  for (const plan::Stage& stage : stages) {
    match(
        stage.kind,
        [&](const plan::Stage::Run& run) {
          progress.call.profiler ? time_segment(run.segment, progress) : run_segment(run.segment, progress);
        },
        [&](const plan::Stage::Branch& branch) {
          run_stages(wait_for(branch.condition, progress) ? branch.if_true : branch.if_false, progress);
        },
        [&](const plan::Stage::Loop& loop) { run_loop(loop, progress); },
        [&](const plan::Stage::Callback& callback) {
          if (progress.fence) progress.fence->wait();
          run_callback(callback, layout_, progress.table, progress.call.symbols);
        });
  }
}

void Recording::run_segment(size_t segment, Progress& progress) const {
  const Parts<Paced>& parts = segments_[segment];
  Parts<Tasks> to_measure;
  for (size_t part = 0; part < parts.size(); ++part) {
    check_cancelled();
    if (const auto* fallback = std::get_if<Fallback>(&parts[part])) {
      run_fallback(segment, fallback->step, progress.table);
      continue;
    }
    const hal::PacedCommands& commands = *std::get<Paced>(parts[part]);
    const hal::PacedCommands::Lists* lists = commands.lists();
    if (lists == nullptr) {
      if (to_measure.empty()) to_measure = list_tasks(segment, exact_sizes(progress.call));
      commands.run_and_measure(std::get<Tasks>(to_measure[part]), progress.table);
      continue;
    }
    for (const std::shared_ptr<hal::CommandList>& list : *lists) {
      const auto earlier = std::exchange(progress.fence, device().submit({&list, 1}, progress.table));
      if (&list == &lists->back()) break;
      // Work that is queued cannot be cancelled, and one submit ahead is enough to keep the device busy.
      if (earlier && progress.call.destination == Destination::kHost) earlier->wait();
      check_cancelled();
    }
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
