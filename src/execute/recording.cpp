// A kernel set bound to memory of its own and recorded, so that a call is only copies and a submit.
#include "execute/recording.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <optional>
#include <random>

#include "base/activity.hpp"
#include "base/canonical.hpp"
#include "base/check.hpp"
#include "base/dtype.hpp"
#include "base/thread_pool.hpp"
#include "base/visit.hpp"
#include "hal/process_gate.hpp"
#include "plan/scattered_outputs.hpp"

namespace pumice::execute {
namespace {

using plan::Tensor;
using plan::TensorId;

// The operations for each core in one submit. A slow GPU core gets through them in under 0.2 s, far from the 2 s at
// which a watchdog resets it, and a fast card still runs most models whole.
constexpr double kOperationsPerSubmit = 4e9;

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

// One core cannot fill the bus to a card. Waking others pays from a few megabytes.
void copy_in_parallel(ThreadPool& threads, DType dtype, std::span<const std::byte> from, std::byte* to) {
  constexpr size_t kWorthThreads = size_t{3} << 20;
  constexpr size_t kPiece = size_t{256} << 10;
  threads.parallel_for({.count = static_cast<int64_t>(ceil_div(from.size(), kPiece)),
                        .grain = from.size() < kWorthThreads ? INT32_MAX : 2},
                       [&](const ThreadPool::Item& piece) {
                         const size_t start = piece.index * kPiece;
                         copy_canonical(dtype, from.subspan(start, std::min(kPiece, from.size() - start)), to + start);
                       });
}

}  // namespace

Recording::Recording(Device device, const plan::Plan& plan, std::vector<hal::BufferRange> tensors,
                     std::shared_ptr<const compile::KernelSet> kernels, Destination destination, ThreadPool& copiers)
    : device_(std::move(device)),
      plan_(plan),
      kernels_(std::move(kernels)),
      maps_outputs_(destination != Destination::kDevice),
      host_(hal_of(device_)->target().kind == Target::Kind::kCpu ? device_ : get_device("cpu")),
      copiers_(copiers),
      tensors_(std::move(tensors)),
      held_(plan.inputs.size()) {
  std::vector<hal::Command> prologue = prologue_ = allocate_memory();
  if (const Target& target = hal_of(device_)->target(); target.kind == Target::Kind::kCpu && !target.is_checked) {
    input_windows_ = put_behind_windows(plan.inputs);
    output_windows_ = put_behind_windows(plan.outputs);
  }
  for (size_t segment = 0; segment < plan.segments.size(); ++segment) {
    segments_.push_back(record_segment(segment, std::exchange(prologue, {})));
  }
  std::vector<FaultSignal> faults;
  for (const auto& [tensor, message] : plan.faults) {
    if (tensors_[tensor].buffer) faults.push_back({tensors_[tensor], message});
  }
  faults_ = std::make_shared<const std::vector<FaultSignal>>(std::move(faults));
}

// In one buffer, or in as few as the device's limit allows.
std::vector<hal::BufferRange> Recording::allocate_together(std::span<const TensorId> tensors, hal::Memory memory) {
  const Target& target = hal_of(device_)->target();
  std::vector<hal::BufferRange> ranges;
  uint64_t end = 0;
  const auto allocate_pending = [&] {
    if (end == 0) return;
    const std::shared_ptr<hal::Buffer> buffer = hal_of(device_)->allocate(end, memory);
    memory_bytes_ += std::exchange(end, 0);
    for (auto range = ranges.rbegin(); range != ranges.rend() && !range->buffer; ++range) range->buffer = buffer;
  };
  for (const TensorId tensor : tensors) {
    const uint64_t size = plan::reserved_bytes(plan_.tensors[tensor], kernels_->capacity);
    if (end + size > target.max_buffer_bytes) allocate_pending();
    ranges.push_back({nullptr, end, size});
    end += round_up(size, target.binding_alignment);
  }
  allocate_pending();
  return ranges;
}

// Returns the commands that bring the inputs to where kernels read them.
std::vector<hal::Command> Recording::allocate_memory() {
  const Activity activity({.what = "working memory"});
  for (const uint64_t size : kernels_->schedule.arenas) {
    arenas_.push_back(hal_of(device_)->allocate(size, hal::Memory::kDevice));
    memory_bytes_ += size;
  }
  std::map<Tensor::Role, std::vector<TensorId>> by_role;
  for (TensorId tensor = 0; tensor < plan_.tensors.size(); ++tensor) {
    by_role[plan_.tensors[tensor].role].push_back(tensor);
    const plan::Slot& slot = kernels_->schedule.temporaries[tensor];
    if (slot.size > 0) tensors_[tensor] = {arenas_[slot.arena], slot.offset, slot.size};
  }
  const auto place = [&](Tensor::Role role, hal::Memory memory) {
    std::vector<hal::BufferRange> ranges = allocate_together(by_role[role], memory);
    for (size_t i = 0; i < ranges.size(); ++i) tensors_[by_role[role][i]] = ranges[i];
    return ranges;
  };
  place(Tensor::Role::kSignal, hal::Memory::kReadback);
  place(Tensor::Role::kOutput, maps_outputs_ ? hal::Memory::kReadback : hal::Memory::kDevice);
  for (const plan::Plan::Port& port : plan_.outputs) results_.push_back(tensors_[port.tensor]);
  if (maps_outputs_ && !hal_of(device_)->target().fast_readback_memory) {
    const std::vector<TensorId> staged = plan::scattered_outputs(plan_, kernels_->capacity);
    const std::vector<hal::BufferRange> ranges = allocate_together(staged, hal::Memory::kDevice);
    for (size_t i = 0; i < staged.size(); ++i) tensors_[staged[i]] = ranges[i];
  }
  uploads_ = place(Tensor::Role::kInput, hal::Memory::kUpload);
  if (hal_of(device_)->target().fast_upload_memory) return {};

  std::vector<hal::Command> copies;
  const std::vector<hal::BufferRange> on_device = place(Tensor::Role::kInput, hal::Memory::kDevice);
  for (size_t i = 0; i < on_device.size(); ++i) copies.emplace_back(hal::Copy{uploads_[i], on_device[i]});
  return copies;
}

std::vector<std::shared_ptr<Window>> Recording::put_behind_windows(std::span<const plan::Plan::Port> ports) {
  std::vector<std::shared_ptr<Window>> windows;
  for (const plan::Plan::Port& port : ports) {
    hal::BufferRange& range = tensors_[port.tensor];
    range = {windows.emplace_back(std::make_shared<Window>(range)), 0, range.size};
  }
  return windows;
}

hal::Dispatch Recording::bind(const compile::BuiltLaunch& launch, const plan::Slot& scratch) const {
  return launch.bind(hal_of(device_)->target(), [&](TensorId tensor) {
    return tensor == plan::kScratch ? hal::BufferRange{arenas_[scratch.arena], scratch.offset, scratch.size}
                                    : tensors_[tensor];
  });
}

std::vector<Recording::Piece> Recording::record_segment(size_t segment, std::vector<hal::Command> commands) {
  const std::vector<compile::BuiltKernel>& kernels = kernels_->kernels[segment];
  std::vector<Piece> pieces;
  double operations = 0;
  const auto cut = [&] {
    if (!commands.empty()) pieces.emplace_back(hal_of(device_)->record(std::exchange(commands, {})));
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
        commands.emplace_back(hal::Barrier{});
        ++barriers_;
      }
      for (const size_t step : due) {
        commands.emplace_back(bind(kernels[step].launches[turn], kernels_->schedule.scratch[segment][step]));
        ++dispatches_;
      }
    }
    for (const size_t step : wave) {
      operations += count_operations(plan_.segments[segment][step], kernels_->capacity);
      if (!kernels[step].is_fallback) continue;
      cut();
      pieces.emplace_back(&kernels[step]);
    }
    if (operations > kOperationsPerSubmit * hal_of(device_)->target().cores) cut();
  }
  cut();
  return pieces;
}

std::vector<Array> Recording::run(const Call& call) {
  std::optional<hal::DriverCall> gate;  // or the driver's exit handler could unmap memory in the middle of a copy
  if (hal_of(device_)->target().kind != Target::Kind::kCpu) gate.emplace();
  if (last_call_) std::exchange(last_call_, nullptr)->settle();
  wait();  // for a call that was cancelled or failed halfway
  std::vector<std::shared_ptr<Completion>> upstream;
  if (call.chain && *call.chain) upstream.push_back(*call.chain);
  write_inputs(call, upstream);
  if (call.profiler && !prologue_.empty()) submit(hal_of(device_)->record(prologue_));
  std::vector<ArrayStorage> results;
  std::vector<hal::Command> copies;
  if (!output_windows_.empty()) {
    results = allocate_results(call);
    for (size_t i = 0; i < results.size(); ++i) output_windows_[i]->look_at(results[i].range.mapped());
    run_stages(plan_.stages, call);
  } else if (call.destination == Destination::kOnLoan) {
    run_stages(plan_.stages, call);
    fetch_staged_outputs(call);
    results = lend_results(call);
  } else {
    run_stages(plan_.stages, call);
    fetch_staged_outputs(call);
    results = allocate_results(call);  // while the device works
    copies = copies_into(results);
  }
  if (call.destination == Destination::kHost) {
    Completion(std::exchange(fence_, nullptr), faults_, std::move(upstream)).wait();
    for (const hal::Command& command : copies) {
      const auto& [from, to] = std::get<hal::Copy>(command);
      copy_in_parallel(copiers_, DType::kU8, {from.mapped(), to.size}, to.mapped());
    }
  } else {
    if (!copies.empty()) submit(hal_of(device_)->record(std::move(copies)));
    last_call_ = std::make_shared<Completion>(std::exchange(fence_, nullptr), faults_, std::move(upstream));
  }
  if (call.chain) *call.chain = last_call_;
  std::vector<Array> arrays;
  arrays.reserve(results.size());
  for (ArrayStorage& result : results) {
    result.completion = last_call_;
    arrays.emplace_back(std::make_shared<const ArrayStorage>(std::move(result)));
  }
  return arrays;
}

// Recorded for each call while the device works, so that no more crosses the bus than the call's sizes need.
void Recording::fetch_staged_outputs(const Call& call) {
  std::vector<hal::Command> copies;
  for (size_t i = 0; i < results_.size(); ++i) {
    const auto& [tensor, type] = plan_.outputs[i];
    const hal::BufferRange& from = tensors_[tensor];
    if (from.buffer == results_[i].buffer) continue;
    const uint64_t bytes = byte_count(type.dtype, evaluate(type.shape, call.symbols));
    copies.emplace_back(hal::Copy{{from.buffer, from.offset, bytes}, results_[i]});
  }
  if (!copies.empty()) submit(hal_of(device_)->record(std::move(copies)));
}

std::vector<ArrayStorage> Recording::allocate_results(const Call& call) const {
  std::vector<ArrayStorage> results;
  results.reserve(plan_.outputs.size());
  for (const auto& [tensor, type] : plan_.outputs) {
    results.push_back(allocate_array(call.destination == Destination::kHost ? host_ : device_, type.dtype,
                                     evaluate(type.shape, call.symbols)));
  }
  return results;
}

// The results share one owner, which every view of them and all work that reads them keeps alive.
std::vector<ArrayStorage> Recording::lend_results(const Call& call) {
  const auto loan = std::make_shared<std::vector<std::shared_ptr<hal::Buffer>>>();
  loan_ = loan;
  std::vector<ArrayStorage> results;
  for (size_t i = 0; i < results_.size(); ++i) {
    const TensorType& type = plan_.outputs[i].type;
    const hal::BufferRange& range = results_[i];
    const std::shared_ptr<hal::Buffer> lent(loan, loan->emplace_back(range.buffer).get());
    std::vector<int64_t> shape = evaluate(type.shape, call.symbols);
    const uint64_t bytes = byte_count(type.dtype, shape);
    results.push_back({device_, type.dtype, std::move(shape), {lent, range.offset, bytes}, nullptr});
  }
  return results;
}

std::vector<hal::Command> Recording::copies_into(std::span<const ArrayStorage> results) const {
  std::vector<hal::Command> copies;
  for (size_t i = 0; i < results.size(); ++i) {
    const hal::BufferRange &from = results_[i], &to = results[i].range;
    if (to.size > 0) copies.emplace_back(hal::Copy{{from.buffer, from.offset, to.size}, to});
  }
  return copies;
}

// Lets kernels read an input where it lies, if they safely can.
bool Recording::lend(size_t input, const std::variant<HostView, Array>& value) {
  if (input_windows_.empty()) return false;
  Window& window = *input_windows_[input];
  if (const auto* array = std::get_if<Array>(&value)) {
    window.look_at(storage_of(*array).range.mapped());
    return true;
  }
  // Kernels may read to the end of a binding's last unit. And another thread could change an index once it is checked.
  const auto& view = std::get<HostView>(value);
  const bool is_safe = !view.bytes.empty() && view.bytes.size() % plan::kBindingUnit == 0 && is_float(view.dtype) &&
                       reinterpret_cast<uintptr_t>(view.bytes.data()) % size_of(view.dtype) == 0;
  if (is_safe) {
    window.look_at(const_cast<std::byte*>(view.bytes.data()));  // no step writes an input
  } else {
    window.look_home();
  }
  return is_safe;
}

void Recording::write_inputs(const Call& call, std::vector<std::shared_ptr<Completion>>& upstream) {
  for (const FaultSignal& fault : *faults_) std::memset(fault.word.mapped(), 0, sizeof(int32_t));
  std::ranges::copy(std::as_bytes(call.symbols), uploads_[0].mapped());
  if (plan_.seed) {
    std::random_device entropy;
    const std::array seed{uint64_t{entropy()} << 32 | entropy(), call.serial};
    std::ranges::copy(std::as_bytes(std::span(seed)), uploads_.back().mapped());
  }
  std::vector<hal::Command> copies;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (const auto* array = std::get_if<Array>(call.inputs[i]); array && storage_of(*array).completion)
      upstream.push_back(storage_of(*array).completion);
    if (lend(i, *call.inputs[i])) continue;
    const hal::BufferRange& upload = uploads_[i + 1];
    const std::shared_ptr<const ArrayStorage> held = std::exchange(held_[i], {}).lock();
    match(
        *call.inputs[i],
        [&](const HostView& view) { copy_in_parallel(copiers_, view.dtype, view.bytes, upload.mapped()); },
        [&](const Array& array) {
          const ArrayStorage& storage = storage_of(array);
          held_[i] = Internals::of(array);
          if (storage.range.size > 0 && &storage != held.get())
            copies.emplace_back(hal::Copy{storage.range, {upload.buffer, upload.offset, storage.range.size}});
        });
  }
  if (!copies.empty()) submit(hal_of(device_)->record(std::move(copies)));
}

void Recording::run_stages(const std::vector<plan::Stage>& stages, const Call& call) {
  const auto holds = [&](TensorId condition) {
    wait();
    check_cancelled();
    return *tensors_[condition].mapped() != std::byte{0};
  };
  const auto run_pieces = [&](const plan::Stage::Run& run) {
    if (call.profiler) return time_segment(run.segment, call);
    for (const Piece& piece : segments_[run.segment]) {
      check_cancelled();
      const std::shared_ptr<hal::Fence> earlier = fence_;
      match(
          piece, [&](const std::shared_ptr<hal::CommandList>& list) { submit(list); },
          [&](const compile::BuiltKernel* kernel) { run_on_cpu(*kernel); });
      // Work that is queued cannot be called back, and one piece ahead is enough to keep the device busy.
      if (earlier && call.destination == Destination::kHost && &piece != &segments_[run.segment].back())
        earlier->wait();
    }
  };
  for (const plan::Stage& stage : stages) {
    match(
        stage.kind, run_pieces,
        [&](const plan::Stage::Branch& branch) {
          run_stages(holds(branch.condition) ? branch.if_true : branch.if_false, call);
        },
        [&](const plan::Stage::Loop& loop) {
          while (holds(loop.condition)) run_stages(loop.body, call);
        });
  }
}

void Recording::time_segment(size_t segment, const Call& call) {
  const plan::Segment& steps = plan_.segments[segment];
  const std::vector<compile::BuiltKernel>& kernels = kernels_->kernels[segment];
  std::vector<size_t> pending;
  double operations = 0;
  const auto run_pending = [&] {
    check_cancelled();
    std::vector<hal::Command> commands;
    for (const size_t step : pending) {
      for (const compile::BuiltLaunch& launch : kernels[step].launches)
        commands.emplace_back(bind(launch, kernels_->schedule.scratch[segment][step]));
    }
    const std::vector<double> seconds =
        commands.empty() ? std::vector<double>() : hal_of(device_)->time_dispatches(commands);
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
        run_on_cpu(kernels[step]);
        const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
        if (!kernels[step].launches.empty())
          call.profiler->add(plan_, steps[step], kernels[step], call.symbols, {&seconds, 1});
        continue;
      }
      pending.push_back(step);
      operations += count_operations(steps[step], kernels_->capacity);
      if (operations > kOperationsPerSubmit * hal_of(device_)->target().cores) run_pending();
    }
  }
  run_pending();
}

// Every tensor makes the round trip but the weights, since the step may write only a part of one.
void Recording::run_on_cpu(const compile::BuiltKernel& kernel) {
  hal::Device& cpu = *hal_of(host_);
  std::map<TensorId, hal::BufferRange> copies;
  std::vector<hal::Command> commands;
  for (const compile::BuiltLaunch& launch : kernel.launches) {
    hal::Dispatch dispatch{launch.program, {}, launch.groups};
    for (const TensorId tensor : launch.bindings) {
      hal::BufferRange& copy = copies[tensor];
      if (!copy.buffer) {
        const uint64_t size = tensor == plan::kScratch ? kernel.fallback_scratch_bytes : tensors_[tensor].size;
        copy = {cpu.allocate(size, hal::Memory::kDevice), 0, size};
        if (tensor != plan::kScratch) hal_of(device_)->read(tensors_[tensor], {copy.mapped(), size});
      }
      dispatch.bindings.push_back(copy);
    }
    commands.insert(commands.end(), {std::move(dispatch), hal::Barrier{}});
  }
  cpu.submit(std::array{cpu.record(std::move(commands))})->wait();
  for (const auto& [tensor, copy] : copies) {
    if (tensor == plan::kScratch || plan_.tensors[tensor].role == Tensor::Role::kWeight) continue;
    hal_of(device_)->write(tensors_[tensor], {copy.mapped(), copy.size});
  }
}

void Recording::submit(const std::shared_ptr<hal::CommandList>& list) { fence_ = hal_of(device_)->submit({&list, 1}); }

void Recording::wait() const {
  if (fence_) fence_->wait();
}

void Recording::describe(ModelStats& stats) const {
  stats.dispatches += dispatches_;
  stats.barriers += barriers_;
  stats.arena_bytes += memory_bytes_;
  for (size_t segment = 0; segment < plan_.segments.size(); ++segment) {
    for (size_t step = 0; step < plan_.segments[segment].size(); ++step) {
      if (kernels_->kernels[segment][step].is_fallback)
        stats.cpu_fallbacks.push_back(plan_.segments[segment][step].name);
    }
  }
}

std::string Recording::list_launches() const {
  std::string text;
  for (size_t segment = 0; segment < plan_.segments.size(); ++segment) {
    for (const plan::Wave& wave : kernels_->schedule.waves[segment]) {
      for (const size_t step : wave) {
        for (const compile::BuiltLaunch& launch : kernels_->kernels[segment][step].launches)
          text += fmt::format("launch {} {:?}\n", launch.name, plan_.segments[segment][step].name);
      }
    }
  }
  return text;
}

}  // namespace pumice::execute
