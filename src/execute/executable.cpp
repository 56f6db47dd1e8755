// A compiled graph, and the recordings that calls of it have needed.
#include "execute/executable.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/activity.hpp"
#include "base/timed_phase.hpp"
#include "execute/call_memory.hpp"
#include "hal/process_gate.hpp"

namespace pumice::execute {
namespace {

// Enough for the buckets of two open sizes, such as batches of up to 64 and lengths of up to 1,024.
constexpr size_t kMaxRecordings = 384;

// A CPU kernel keeps kilobytes of preparation for the sizes that it met last. Buckets share their kernels to save that
// memory, but not the first few, so that a model which alternates between two sizes prepares for each only once.
constexpr uint64_t kUnsharedKernelSets = 2;

// The calls whose failure spoils this one.
std::vector<std::shared_ptr<Completion>> find_upstream(const Call& call) {
  std::vector<std::shared_ptr<Completion>> upstream;
  const auto add = [&](const std::shared_ptr<Completion>& completion) {
    if (completion && (upstream.empty() || upstream.back() != completion)) upstream.push_back(completion);
  };
  if (call.state) add(call.state->last_call);
  for (const InputValue* input : call.inputs) {
    if (const auto* array = std::get_if<Array>(input)) add(storage_of(*array).completion);
  }
  return upstream;
}

}  // namespace

Executable::Executable(std::shared_ptr<compile::CompiledGraph> graph)
    : graph_(std::move(graph)),
      device_(graph_->compiler.device()),
      host_(graph_->compiler.target().has_host_memory ? device_ : get_device("cpu")),
      pool_client_(std::make_shared<char>()),
      recordings_(kMaxRecordings) {}

Executable::~Executable() {
  pool_client_.reset();
  pool_of(device_).free_orphans();
}

void Executable::prepare(std::span<const int64_t> symbols) {
  const std::shared_ptr<const Recording> recording = recording_for(symbols, {}, true);
  const Call call{{}, symbols};
  CallMemory memory(device_, recording->kernels(), recording->layout(), call);
  working_bytes_ = memory.working_bytes();
  if (!symbols.empty()) memory.lease_working_memory(pool_client_);
}

std::vector<Array> Executable::run(const Call& call) {
  const std::shared_ptr<const Recording> recording = recording_for(call.symbols, find_donated(call), false);
  hal::Device& device = *hal_of(device_);
  std::optional<hal::DriverCall> gate;  // or the driver's exit handler could unmap memory in the middle of a copy
  if (!device.target().has_host_memory) gate.emplace();
  if (call.destination != Destination::kHost) wait_for_turn();

  std::optional<Activity> beyond_cancelling;
  if (call.destination == Destination::kUpdate && !recording->layout().in_place.empty())
    beyond_cancelling.emplace(Activity::Details{.what = "running a model"}, nullptr);
  CallMemory memory(device_, recording->kernels(), recording->layout(), call);
  memory.bind_arguments(pool_client_);
  if (call.state) call.state->is_touched = true;
  std::shared_ptr<hal::Fence> fence = recording->submit(memory.table(), call);
  if (std::vector<hal::Command> copies = memory.fetch_staged_outputs(); !copies.empty())
    fence = device.submit(std::array{device.record(std::move(copies))});  // recorded while the device works
  working_bytes_.store(memory.working_bytes(), std::memory_order_relaxed);

  if (call.destination == Destination::kHost) {
    Completion completion(std::move(fence), memory.signals(), recording->layout().faults, find_upstream(call));
    std::vector<Array> results =
        memory.reads_back() ? memory.read_results(host_, completion) : memory.take_results(nullptr);
    completion.wait();
    if (call.state) call.state->last_call = nullptr;
    return results;
  }
  const auto completion =
      std::make_shared<Completion>(fence, memory.signals(), recording->layout().faults, find_upstream(call));
  if (call.state) call.state->last_call = completion;
  note_in_flight({std::move(fence), completion});
  return memory.take_results(completion);
}

// A result that is read back has no use for an input's memory.
std::vector<size_t> Executable::find_donated(const Call& call) const {
  std::vector<size_t> donated;
  if (call.donated.empty() || (!is_on_device(call.destination) && host_ != device_)) return donated;
  for (size_t input = 0; input < call.inputs.size(); ++input) {
    if (std::ranges::binary_search(call.donated, call.inputs[input])) donated.push_back(input);
  }
  return donated;
}

std::shared_ptr<const Recording> Executable::recording_for(std::span<const int64_t> symbols,
                                                           std::vector<size_t> donated, bool is_prepared) {
  {
    const std::scoped_lock lock(mutex_);
    const auto serves = [&](const Kept& kept) { return kept.recording->kernels().serves(symbols, donated); };
    if (const Kept* known = recordings_.find(serves)) return known->recording;
  }
  const std::shared_ptr<const Recording> sibling = recordings_made_ < kUnsharedKernelSets ? nullptr : latest();
  std::shared_ptr<const compile::KernelSet> kernels =
      graph_->kernels_for(symbols, std::move(donated), sibling ? &sibling->kernels() : nullptr);
  const TimedPhase phase("recording");
  auto recording = std::make_shared<const Recording>(device_, std::move(kernels), graph_->weights);
  ++recordings_made_;
  const std::scoped_lock lock(mutex_);
  recordings_.insert({recording, is_prepared}, std::mem_fn(&Kept::is_prepared));
  return recording;
}

// Settling each call in the end also keeps a loop that feeds results back from building a chain of completions.
void Executable::wait_for_turn() {
  std::unique_lock lock(mutex_);
  const CallInFlight oldest = in_flight_[0];
  lock.unlock();
  if (oldest.fence) oldest.fence->wait();
  if (const std::shared_ptr<Completion> completion = oldest.completion.lock()) completion->settle();
}

void Executable::note_in_flight(CallInFlight call) {
  const std::scoped_lock lock(mutex_);
  in_flight_[0] = std::exchange(in_flight_[1], std::move(call));
}

std::shared_ptr<const Recording> Executable::latest() const {
  const std::scoped_lock lock(mutex_);
  return recordings_.empty() ? nullptr : recordings_.latest().recording;
}

void Executable::describe(ModelStats& stats) const {
  if (const std::shared_ptr<const Recording> recording = latest()) recording->describe(stats);
  stats.arena_bytes += working_bytes_;
}

std::string Executable::list_launches() const {
  const std::shared_ptr<const Recording> recording = latest();
  return recording ? recording->list_launches() : "";
}

}  // namespace pumice::execute
