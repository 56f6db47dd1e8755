// Arrays: immutable tensors on a device.
#include <algorithm>
#include <array>

#include "base/activity.hpp"
#include "base/canonical.hpp"
#include "base/check.hpp"
#include "base/dtype.hpp"
#include "execute/strided_copy.hpp"
#include "graph/size.hpp"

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

ArrayStorage allocate_array(const Device& device, DType dtype, std::vector<int64_t> shape) {
  const Activity activity({.what = "an array"});
  const uint64_t bytes = byte_count(dtype, shape);
  return {device, dtype, std::move(shape), {hal_of(device)->allocate(bytes, hal::Memory::kDevice), 0, bytes}, nullptr};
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
size_t Array::size() const { return impl_->range.size / size_of(dtype()); }

void Array::wait() const {
  if (impl_->completion) impl_->completion->wait();
}

void Array::copy_to(DType dtype, std::span<std::byte> destination) const {
  require<InputError>(dtype == this->dtype(), "the array holds {}, not {}", this->dtype(), dtype);
  require<InputError>(destination.size() == size_bytes(), "the array has {} bytes, not {}", size_bytes(),
                      destination.size());
  hal::Device& device = *hal_of(impl_->device);
  hal::BufferRange source = impl_->range;
  // A copy that queues behind the call saves a round trip to the device after it.
  constexpr uint64_t kMaxQueuedBytes = uint64_t{4} << 20;
  const bool is_short_copy = source.size > 0 && source.size <= kMaxQueuedBytes && source.mapped() == nullptr;
  if (is_short_copy && impl_->completion && !impl_->completion->is_done()) {
    const hal::Copy copy{source, {device.allocate(source.size, hal::Memory::kReadback), 0, source.size}};
    device.submit(std::array{device.record({copy})})->wait();
    source = copy.to;
  }
  wait();
  if (!destination.empty()) device.read(source, destination);
}

HostView Array::host_view() const {
  require<InputError>(hal_of(impl_->device)->target().kind == Target::Kind::kCpu, "the array is on {}, not on the CPU",
                      impl_->device.info().uri);
  wait();
  return {dtype(), shape(), {impl_->range.mapped(), size_bytes()}};
}

Array Array::slice(std::span<const Range> ranges) const {
  require<InputError>(ranges.size() == shape().size(), "the array has {} axes, but {} ranges were given",
                      shape().size(), ranges.size());
  execute::Strided source = execute::Strided::dense(impl_->range, shape());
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
  auto storage = std::make_shared<execute::ArrayStorage>(*impl_);
  storage->shape = std::move(shape);
  return Array(std::move(storage));
}

Array asarray(const HostView& view, const Device& device) {
  execute::check_view(view);
  auto storage = std::make_shared<execute::ArrayStorage>(execute::allocate_array(device, view.dtype, view.shape));
  if (!is_canonical(view.dtype, view.bytes)) {
    std::vector<std::byte> canonical(view.bytes.size());
    copy_canonical(view.dtype, view.bytes, canonical.data());
    hal_of(device)->write(storage->range, canonical);
  } else if (!view.bytes.empty()) {
    hal_of(device)->write(storage->range, view.bytes);
  }
  return Array(std::move(storage));
}

Array asarray(const Array& array, const Device& device) {
  if (array.device() == device) return array;
  std::vector<std::byte> bytes(array.size_bytes());
  array.copy_to(array.dtype(), bytes);
  return asarray(HostView(array.dtype(), array.shape(), bytes), device);
}

}  // namespace pumice
