// Copying elements between two strided places on one device, with no kernel.
#pragma once

#include <span>
#include <vector>

#include "execute/array_storage.hpp"

namespace pumice::execute {

/// Where a tensor's elements lie in a range. The offset and the strides count elements.
struct Strided {
  hal::BufferRange range;
  int64_t offset = 0;
  std::vector<int64_t> strides;

  static Strided dense(hal::BufferRange range, std::span<const int64_t> shape);
};

/// Starts the copy after all submitted work. The rest of the destination's range becomes undefined.
std::shared_ptr<hal::Fence> copy_elements(hal::Device& device, DType dtype, std::span<const int64_t> shape,
                                          const Strided& from, const Strided& to);

/// A new array of those elements, which fails if the work that makes them, `source`, does.
Array copy_to_array(const Device& device, DType dtype, std::vector<int64_t> shape, const Strided& from,
                    const std::shared_ptr<Completion>& source);

}  // namespace pumice::execute
