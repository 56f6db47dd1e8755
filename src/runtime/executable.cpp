// One graph made ready for one device: its plan, its weights, and a pool of recordings.
#include "runtime/executable.hpp"

#include <algorithm>

#include "base/parallel.hpp"
#include "plan/fusion.hpp"
#include "plan/storage.hpp"
#include "pumice/errors.hpp"

namespace pumice::runtime {
namespace {

// The pool holds the buckets of a few hundred sequence lengths, unless their memory is more than this.
constexpr size_t kMaxRecordings = 32;
constexpr uint64_t kMaxPooledBytes = uint64_t{512} << 20;

// Two calls in flight keep a device busy. A third waits its turn rather than take more memory.
constexpr int kMaxInFlight = 2;

// On the CPU, more threads would only contend with the device's own.
int count_copiers(const Target& target) {
  return target.kind == Target::Kind::kCpu ? 1 : std::min(available_cores(), 8);
}

}  // namespace

Executable::Executable(Compiler& compiler, const Graph& graph, Precision precision)
    : compiler_(compiler), plan_(plan::fuse(graph, compiler.target())), copiers_(count_copiers(compiler.target())) {
  plan::choose_storage(plan_, precision, compiler.target());
  compiler.backend().pack_weights(plan_);
  weights_ = compiler.upload_weights(plan_);
}

void Executable::prepare(std::span<const int64_t> symbols) { release(acquire(symbols, Destination::kHost)); }

std::vector<Array> Executable::run(const Call& call) {
  std::unique_ptr<Recording> recording = acquire(call.symbols, call.destination);
  std::vector<Array> results;
  try {
    results = recording->run(call);
  } catch (const InputError&) {  // the data was at fault, not the recording
    release(std::move(recording));
    throw;
  }
  release(std::move(recording));
  return results;
}

std::unique_ptr<Recording> Executable::acquire(std::span<const int64_t> symbols, Destination destination) {
  std::shared_ptr<const KernelSet> kernels;
  {
    const std::scoped_lock lock(mutex_);
    int in_flight = 0;
    for (auto candidate = pool_.begin(); candidate != pool_.end(); ++candidate) {
      if (!(*candidate)->kernels()->serves(symbols)) continue;
      kernels = (*candidate)->kernels();
      if ((*candidate)->destination() == destination && ((*candidate)->is_idle() || ++in_flight == kMaxInFlight)) {
        std::unique_ptr<Recording> recording = std::move(*candidate);
        pool_.erase(candidate);
        return recording;
      }
    }
    ++recordings_made_;
  }
  if (!kernels)
    kernels = std::make_shared<const KernelSet>(compiler_, plan_, choose_capacity(plan_, symbols, compiler_.target()));
  const auto record = [&] {
    return std::make_unique<Recording>(compiler_.device(), plan_, weights_, kernels, destination, copiers_);
  };
  try {
    return record();
  } catch (const DeviceError& error) {
    const std::scoped_lock lock(mutex_);
    if (error.reason() != DeviceError::Reason::kOutOfMemory || pool_.empty()) throw;
    pool_.clear();
  }
  return record();
}

void Executable::release(std::unique_ptr<Recording> recording) {
  const std::scoped_lock lock(mutex_);
  pool_.push_front(std::move(recording));
  uint64_t bytes = 0;
  size_t count = 0;
  pool_.remove_if([&](const std::unique_ptr<Recording>& pooled) {
    bytes += pooled->memory_bytes();
    ++count;
    return count > kMaxRecordings || (count > kMaxInFlight && bytes > kMaxPooledBytes);
  });
}

void Executable::add_stats(ModelStats& stats) const {
  const std::scoped_lock lock(mutex_);
  stats.recordings += recordings_made_;
  if (pool_.empty()) return;
  const Recording& last = *pool_.front();
  stats.dispatches = last.dispatches();
  stats.barriers = last.barriers();
  stats.arena_bytes = last.memory_bytes();
  stats.cpu_fallbacks.clear();
  for (size_t segment = 0; segment < plan_.segments.size(); ++segment) {
    for (size_t step = 0; step < plan_.segments[segment].size(); ++step) {
      if (last.kernels()->kernels[segment][step].is_fallback)
        stats.cpu_fallbacks.push_back(plan_.segments[segment][step].name);
    }
  }
}

std::string Executable::dump() {
  const std::scoped_lock lock(mutex_);
  return to_string(plan_) + (pool_.empty() ? "" : pool_.front()->time_launches());
}

}  // namespace pumice::runtime
