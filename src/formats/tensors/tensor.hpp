// A tensor in host memory, as files hold them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "base/dtype.hpp"
#include "pumice/array.hpp"

namespace pumice::formats {

struct Tensor {
  std::string name;
  DType dtype = DType::kF32;
  std::vector<int64_t> shape;
  std::vector<std::byte> bytes;  ///< Row-major, in this machine's byte order.

  size_t size() const { return bytes.size() / size_of(dtype); }
  Scalar at(size_t index) const { return Scalar::load(dtype, bytes.data() + index * size_of(dtype)); }
  HostView view() const { return {dtype, shape, bytes}; }
};

/// The shortest text that reads back as `value`.
std::string text_of(Scalar value);

/// The same values as `dtype`. Floats round; a value that an integer type does not hold is an InputError.
Tensor convert(Tensor tensor, DType dtype);

}  // namespace pumice::formats
