// Arrays: immutable tensors on a device.
#include <algorithm>
#include <array>
#include <utility>

#include "base/activity.hpp"
#include "base/canonical.hpp"
#include "base/check.hpp"
#include "base/dtype.hpp"
#include "execute/strided_copy.hpp"
#include "graph/size.hpp"
#include "hal/process_gate.hpp"

namespace pumice {
namespace execute {

uint64_t byte_count(DType dtype, const std::vector<int64_t>& shape) {
  uint64_t bytes = size_of(dtype);
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes))
      fail<InputError>("{} is not a valid shape", to_string(shape));
  }
  return bytes;
}

ArrayStorage::ArrayStorage(Device device, DType dtype, std::vector<int64_t> given, Lease memory,
                           std::shared_ptr<Completion> completion)
    : device(std::move(device)),
      dtype(dtype),
      shape(std::move(given)),
      bytes(byte_count(dtype, shape)),
      completion(std::move(completion)),
      memory_(std::move(memory)) {}

void ArrayStorage::refuse() const {
  fail<InputError>("the array ({}{}) was donated to a call, and can no longer be used", dtype, to_string(shape));
}

Lease ArrayStorage::memory() const {
  if (const auto lock = hal::lock_process_tables(); memory_) return memory_;
  refuse();
}

const hal::BufferRange& ArrayStorage::expose() const {
  if (const auto lock = hal::lock_process_tables(); memory_) return *(exposed_ = memory_);
  refuse();
}

bool ArrayStorage::is_shared() const {
  const auto lock = hal::lock_process_tables();
  return !is_sole_owner(memory_);
}

void ArrayStorage::donate() const {
  Lease released;  // outlives the lock, which the pool takes too
  const auto lock = hal::lock_process_tables();
  is_donated_ = true;
  released.swap(memory_);
}

Array make_array(Device device, DType dtype, std::vector<int64_t> shape, Lease memory,
                 std::shared_ptr<Completion> completion) {
  return Array(std::make_shared<const ArrayStorage>(std::move(device), dtype, std::move(shape), std::move(memory),
                                                    std::move(completion)));
}

Lease allocate_array(const Device& device, uint64_t bytes) {
  const Activity activity({.what = "an array"});
  return pool_of(device).lease_for_array(bytes);
}

bool may_overwrite(const Device& device, const Lease& memory) {
  return is_sole_owner(memory) && (hal_of(device)->target().has_host_memory || memory->mapped() == nullptr);
}

void check_view(const HostView& view) {
  const uint64_t needed = byte_count(view.dtype, view.shape);
  if (needed != view.bytes.size()) {
    fail<InputError>("{}{} takes {} bytes, but {} were given", view.dtype, to_string(view.shape), needed,
                     view.bytes.size());
  }
}

}  // namespace execute

DType Array::dtype() const { return impl_->dtype; }
const std::vector<int64_t>& Array::shape() const { return impl_->shape; }
Device Array::device() const { return impl_->device; }
size_t Array::size() const { return impl_->bytes / size_of(dtype()); }
bool Array::is_donated() const { return impl_->is_donated(); }

void Array::wait() const {
  if (is_donated()) impl_->refuse();
  if (impl_->completion) impl_->completion->wait();
}

void Array::copy_to(DType dtype, std::span<std::byte> destination) const {
  require<InputError>(dtype == this->dtype(), "the array holds {}, not {}", this->dtype(), dtype);
  require<InputError>(destination.size() == size_bytes(), "the array has {} bytes, not {}", size_bytes(),
                      destination.size());
  hal::Device& device = *hal_of(impl_->device);
  execute::Lease source = impl_->memory();
  // A copy that queues behind the call saves a round trip to the device after it.
  constexpr uint64_t kMaxQueuedBytes = uint64_t{4} << 20;
  const uint64_t bytes = destination.size();
  const bool is_short_copy = bytes > 0 && bytes <= kMaxQueuedBytes && source->mapped() == nullptr;
  if (is_short_copy && impl_->completion && !impl_->completion->is_done()) {
    execute::Lease staging = execute::pool_of(impl_->device).lease_for_array(bytes, hal::Memory::kReadback);
    device.submit(std::array{device.record({hal::Copy{{source->buffer, source->offset, bytes}, *staging}})})->wait();
    source = std::move(staging);
  }
  if (impl_->completion) impl_->completion->wait();
  if (bytes > 0) device.read(*source, destination);
}

HostView Array::host_view() const {
  require<InputError>(hal_of(impl_->device)->target().has_host_memory, "the array is on {}, not on the CPU",
                      impl_->device.info().uri);
  wait();
  return {dtype(), shape(), {impl_->expose().mapped(), size_bytes()}};
}

Array Array::slice(std::span<const Range> ranges) const {
  require<InputError>(ranges.size() == shape().size(), "the array has {} axes, but {} ranges were given",
                      shape().size(), ranges.size());
  const execute::Lease memory = impl_->memory();
  execute::Strided source = execute::Strided::dense(*memory, shape());
  std::vector<int64_t> counts;
  for (const auto& [start, count, step] : ranges) {
    const size_t axis = counts.size();
    const int64_t size = shape()[axis];
    const bool is_inside = start >= 0 && start < size && step != 0 && count > 0 &&
                           count - 1 <= (step > 0 ? size - 1 - start : -start) / step;
    require<InputError>(count == 0 || is_inside, "{} elements from {} in steps of {} do not fit axis {}, of size {}",
                        count, start, step, axis, size);
    counts.push_back(count);
    source.offset += count == 0 ? 0 : start * source.strides[axis];
    source.strides[axis] *= count > 1 ? step : 1;
  }
  return execute::copy_to_array(device(), dtype(), std::move(counts), source, impl_->completion);
}

Array Array::reshape(std::vector<int64_t> shape) const {
  require<InputError>(execute::byte_count(dtype(), shape) == size_bytes(),
                      "an array of shape {} cannot have the shape {}", to_string(this->shape()), to_string(shape));
  return execute::make_array(device(), dtype(), std::move(shape), impl_->memory(), impl_->completion);
}

Array asarray(const HostView& view, const Device& device) {
  execute::check_view(view);
  execute::Lease memory = execute::allocate_array(device, view.bytes.size());
  if (!is_canonical(view.dtype, view.bytes)) {
    std::vector<std::byte> canonical(view.bytes.size());
    copy_canonical(view.dtype, view.bytes, canonical.data());
    hal_of(device)->write(*memory, canonical);
  } else if (!view.bytes.empty()) {
    hal_of(device)->write(*memory, view.bytes);
  }
  return execute::make_array(device, view.dtype, view.shape, std::move(memory));
}

Array asarray(const Array& array, const Device& device) {
  if (array.device() == device) return array;
  std::vector<std::byte> bytes(array.size_bytes());
  array.copy_to(array.dtype(), bytes);
  return asarray(HostView(array.dtype(), array.shape(), bytes), device);
}

}  // namespace pumice
