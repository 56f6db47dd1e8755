// What stands behind an Array.
#pragma once

#include <memory>
#include <vector>

#include "execute/completion.hpp"
#include "hal/hal.hpp"
#include "pumice/array.hpp"

namespace pumice::execute {

struct ArrayStorage {
  Device device;
  DType dtype;
  std::vector<int64_t> shape;
  hal::BufferRange range;
  std::shared_ptr<Completion> completion;  ///< Of the call that fills it, if that may still be running.
};

inline const ArrayStorage& storage_of(const Array& array) { return *Internals::of(array); }

/// Throws InputError if the shape is not valid.
uint64_t byte_count(DType dtype, const std::vector<int64_t>& shape);

/// Storage with undefined contents.
ArrayStorage allocate_array(const Device& device, DType dtype, std::vector<int64_t> shape);

/// Throws InputError unless the view's shape is valid and its bytes are as many as the shape needs.
void check_view(const HostView& view);

}  // namespace pumice::execute
