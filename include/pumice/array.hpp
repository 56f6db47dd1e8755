// Tensors: borrowed ones in host memory, and immutable ones on a device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "pumice/device.hpp"
#include "pumice/dtype.hpp"

namespace pumice {

namespace execute {
class ArrayStorage;
}

/// Row-major elements in host memory, borrowed for the length of a call.
struct HostView {
  HostView(DType dtype, std::vector<int64_t> shape, std::span<const std::byte> bytes)
      : dtype(dtype), shape(std::move(shape)), bytes(bytes) {}
  template <typename T>
  HostView(std::span<const T> elements, std::vector<int64_t> shape)
      : HostView(dtype_of<T>(), std::move(shape), std::as_bytes(elements)) {}

  DType dtype;
  std::vector<int64_t> shape;
  std::span<const std::byte> bytes;
};

/// The elements `start`, `start + step` and so on of an axis, `count` in all.
struct Range {
  int64_t start = 0;
  int64_t count = 0;
  int64_t step = 1;
};

/// A row-major tensor on a device. It never changes, though the work that fills it may still be under way.
/// Once it is donated to a call (see Input), it has only its type, shape and device.
class PUMICE_API Array {
 public:
  explicit Array(std::shared_ptr<const execute::ArrayStorage> storage) : impl_(std::move(storage)) {}

  DType dtype() const;
  const std::vector<int64_t>& shape() const;
  Device device() const;
  size_t size() const;
  size_t size_bytes() const { return size() * size_of(dtype()); }
  bool is_donated() const;

  /// Waits for the work that fills the array, and throws what that work ran into.
  void wait() const;

  /// Waits, and copies the elements out. `dtype` and the size of `destination` must be the array's own.
  void copy_to(DType dtype, std::span<std::byte> destination) const;

  template <typename T>
  std::vector<T> to_vector() const {
    // std::vector<bool> has no bytes to copy into.
    std::vector<std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>> elements(size());
    copy_to(dtype_of<T>(), std::as_writable_bytes(std::span(elements)));
    if constexpr (std::is_same_v<T, bool>) {
      return {elements.begin(), elements.end()};
    } else {
      return elements;
    }
  }

  /// Waits, and gives the elements of an array on the CPU in place. They live as long as the array does, donated or
  /// not.
  HostView host_view() const;

  /// A copy, on the same device, of one range of each axis. It does not wait, unless the ranges are very fragmented.
  Array slice(std::span<const Range> ranges) const;
  /// A view of the same elements in another shape.
  Array reshape(std::vector<int64_t> shape) const;

 private:
  friend Internals;
  std::shared_ptr<const execute::ArrayStorage> impl_;
};

/// Copies host memory to `device`.
PUMICE_API Array asarray(const HostView& view, const Device& device);

template <typename T>
Array asarray(std::span<const T> elements, std::vector<int64_t> shape, const Device& device) {
  return asarray(HostView(elements, std::move(shape)), device);
}

/// The same elements on `device`: `array` itself if it is there already.
PUMICE_API Array asarray(const Array& array, const Device& device);

}  // namespace pumice
