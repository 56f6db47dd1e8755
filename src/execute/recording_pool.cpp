// The recordings of one plan that are kept for later calls.
#include "execute/recording_pool.hpp"

#include "pumice/errors.hpp"

namespace pumice::execute {
namespace {

// The pool holds the buckets of a few hundred sequence lengths, unless their memory is more than this.
constexpr size_t kMaxRecordings = 32;
constexpr uint64_t kMaxPooledBytes = uint64_t{512} << 20;

// Two calls in flight keep a device busy. A third waits its turn rather than take more memory.
constexpr int kMaxInFlight = 2;

}  // namespace

std::vector<Array> RecordingPool::run(const compile::KernelSet& kernels, const Call& call, const Record& record) {
  std::unique_ptr<Recording> recording = acquire(kernels, call.destination, record);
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

void RecordingPool::prepare(const compile::KernelSet& kernels, const Record& record) {
  release(acquire(kernels, Destination::kHost, record));
}

void RecordingPool::with_latest(const std::function<void(const Recording&)>& visit) const {
  const std::scoped_lock lock(mutex_);
  if (!recordings_.empty()) visit(*recordings_.front());
}

std::unique_ptr<Recording> RecordingPool::acquire(const compile::KernelSet& kernels, Destination destination,
                                                  const Record& record) {
  {
    const std::scoped_lock lock(mutex_);
    int in_flight = 0;
    for (auto candidate = recordings_.begin(); candidate != recordings_.end(); ++candidate) {
      if ((*candidate)->kernels().get() != &kernels || !(*candidate)->suits(destination)) continue;
      if ((*candidate)->is_on_loan()) continue;
      if ((*candidate)->is_idle() || ++in_flight == kMaxInFlight) {
        std::unique_ptr<Recording> recording = std::move(*candidate);
        recordings_.erase(candidate);
        return recording;
      }
    }
  }
  try {
    return record();
  } catch (const DeviceError& error) {
    const std::scoped_lock lock(mutex_);
    if (error.reason() != DeviceError::Reason::kOutOfMemory || recordings_.empty()) throw;
    recordings_.clear();
  }
  return record();
}

void RecordingPool::release(std::unique_ptr<Recording> recording) {
  const std::scoped_lock lock(mutex_);
  recordings_.push_front(std::move(recording));
  uint64_t bytes = 0;
  size_t count = 0;
  recordings_.remove_if([&](const std::unique_ptr<Recording>& pooled) {
    if (pooled->kernels()->is_reserved) return false;
    bytes += pooled->memory_bytes();
    ++count;
    return count > kMaxRecordings || (count > kMaxInFlight && bytes > kMaxPooledBytes);
  });
}

}  // namespace pumice::execute
