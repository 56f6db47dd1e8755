// Copying elements between two strided places on one device, with no kernel.
#include "execute/strided_copy.hpp"

#include <cstring>
#include <functional>
#include <numeric>
#include <utility>

namespace pumice::execute {
namespace {

// Recording more copies than this takes longer than a trip through the host.
constexpr int64_t kMaxDeviceCopies = 4096;

int64_t product_of(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

// Calls `visit` with the two offsets of each index of `shape`, which covers the first axes.
void for_each_index(std::span<const int64_t> shape, const Strided& from, const Strided& to, const auto& visit) {
  std::vector<int64_t> index(shape.size());
  int64_t source = from.offset;
  int64_t destination = to.offset;
  for (int64_t left = product_of(shape); left > 0; --left) {
    visit(source, destination);
    for (size_t axis = shape.size(); axis-- > 0;) {
      if (++index[axis] < shape[axis]) {
        source += from.strides[axis];
        destination += to.strides[axis];
        break;
      }
      index[axis] = 0;
      source -= (shape[axis] - 1) * from.strides[axis];
      destination -= (shape[axis] - 1) * to.strides[axis];
    }
  }
}

}  // namespace

Strided Strided::dense(hal::BufferRange range, std::span<const int64_t> shape) {
  std::vector<int64_t> strides(shape.size());
  std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), int64_t{1}, std::multiplies());
  return {std::move(range), 0, std::move(strides)};
}

std::shared_ptr<hal::Fence> copy_elements(hal::Device& device, DType dtype, std::span<const int64_t> shape,
                                          const Strided& from, const Strided& to) {
  if (product_of(shape) == 0) return nullptr;
  int64_t run = 1;
  for (; !shape.empty(); shape = shape.first(shape.size() - 1)) {
    const size_t axis = shape.size() - 1;
    if (shape[axis] != 1 && (from.strides[axis] != run || to.strides[axis] != run)) break;
    run *= shape[axis];
  }
  const uint64_t unit = size_of(dtype);

  if (product_of(shape) <= kMaxDeviceCopies) {
    std::vector<hal::Command> copies;
    for_each_index(shape, from, to, [&](int64_t source, int64_t destination) {
      copies.emplace_back(hal::Copy{{from.range.buffer, from.range.offset + source * unit, run * unit},
                                    {to.range.buffer, to.range.offset + destination * unit, run * unit}});
    });
    return device.submit(std::array{device.record(std::move(copies))});
  }
  std::vector<std::byte> read(from.range.size);
  std::vector<std::byte> written(to.range.size);
  device.read(from.range, read);
  for_each_index(shape, from, to, [&](int64_t source, int64_t destination) {
    std::memcpy(&written[destination * unit], &read[source * unit], run * unit);
  });
  device.write(to.range, written);
  return nullptr;
}

Array copy_to_array(const Device& device, DType dtype, std::vector<int64_t> shape, const Strided& from,
                    const std::shared_ptr<Completion>& source) {
  Lease memory = allocate_array(device, byte_count(dtype, shape));
  std::shared_ptr<hal::Fence> fence =
      copy_elements(*hal_of(device), dtype, shape, from, Strided::dense(*memory, shape));
  return make_array(device, dtype, std::move(shape), std::move(memory),
                    std::make_shared<Completion>(std::move(fence), source));
}

}  // namespace pumice::execute
