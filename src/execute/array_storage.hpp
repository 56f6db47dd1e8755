// What stands behind an Array.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "execute/completion.hpp"
#include "execute/pooled_device.hpp"
#include "pumice/array.hpp"

namespace pumice::execute {

/// Copies of an Array share one of these. Its views have their own, and share its lease. Whoever reads the memory holds
/// the lease meanwhile, so a lease with one holder is memory that may change without anyone seeing it.
class ArrayStorage {
 public:
  ArrayStorage(Device device, DType dtype, std::vector<int64_t> shape, Lease memory,
               std::shared_ptr<Completion> completion);

  /// Throws InputError if the array was donated.
  Lease memory() const;
  /// The same, for an address that is handed out: the memory then stays as it is for as long as this lives.
  const hal::BufferRange& expose() const;

  /// Whether a view, a state or a call holds its memory too.
  bool is_shared() const;
  bool is_donated() const { return is_donated_; }
  /// Lets go of the memory, and refuses all later use.
  void donate() const;
  [[noreturn]] void refuse() const;

  const Device device;
  const DType dtype;
  const std::vector<int64_t> shape;
  const uint64_t bytes;
  const std::shared_ptr<Completion> completion;  ///< Of the call that fills it, if that may still be running.

 private:
  mutable Lease memory_;  // both are guarded by `hal::lock_process_tables`
  mutable Lease exposed_;
  mutable std::atomic<bool> is_donated_ = false;
};

inline const ArrayStorage& storage_of(const Array& array) { return *Internals::of(array); }

Array make_array(Device device, DType dtype, std::vector<int64_t> shape, Lease memory,
                 std::shared_ptr<Completion> completion = nullptr);

/// Throws InputError if the shape is not valid.
uint64_t byte_count(DType dtype, const std::vector<int64_t>& shape);

/// Memory for an array, with undefined contents.
Lease allocate_array(const Device& device, uint64_t bytes);

/// Whether kernels may update the memory in place: nothing else holds the lease, and it is not across a bus.
bool may_overwrite(const Device& device, const Lease& memory);

/// Throws InputError unless the view's shape is valid and its bytes are as many as the shape needs.
void check_view(const HostView& view);

}  // namespace pumice::execute
