// The memory of one call, as a binding table.
//
// Arrays and state are bound where they lie, and results that stay on the device get arrays of their own. The rest is
// working memory, in one buffer from the pool for each kind: the arenas, what the host uploads, and what it reads back.
#pragma once

#include <array>
#include <memory>
#include <memory_resource>
#include <vector>

#include "execute/array_storage.hpp"
#include "execute/call.hpp"
#include "execute/table_layout.hpp"

namespace pumice::execute {

/// It must live until all the call's work is submitted, and may then go. What it is given must outlive it.
class CallMemory {
 public:
  /// Takes no memory yet.
  CallMemory(const Device& device, const compile::KernelSet& kernels, const TableLayout& layout, const Call& call);

  uint64_t working_bytes() const;
  /// Leases the working memory, which the pool then keeps for as long as `client` lives.
  void lease_working_memory(const std::shared_ptr<const void>& client);
  /// Does that and all else: it makes the results, takes over donated arrays, and writes what the host provides.
  void bind_arguments(const std::shared_ptr<const void>& client);

  hal::BindingTable table() const { return table_; }
  bool reads_back() const { return reads_back_; }
  const Lease& signals() const { return signals_; }

  /// The copies that bring the staged outputs to mapped memory, no longer than the call's sizes need.
  std::vector<hal::Command> fetch_staged_outputs() const;
  /// For a call whose results stay where they are written.
  std::vector<Array> take_results(const std::shared_ptr<Completion>& completion);
  /// For one whose results are read back: they are copied to `host` once `completion` has been waited for.
  std::vector<Array> read_results(const Device& host, Completion& completion);

 private:
  struct Request {
    uint32_t slot = 0;
    uint64_t bytes = 0;
    hal::Memory memory = hal::Memory::kDevice;
  };

  void request_upload(plan::TensorId tensor);
  void request_readback(plan::TensorId tensor);
  void bind_input(size_t input);
  void lease_requests(hal::Memory memory, const std::shared_ptr<const void>& client);
  void take_over_donations();
  void write_uploads() const;
  /// Where the host writes or reads the tensor.
  const hal::BufferRange& host_side(plan::TensorId tensor) const;

  const Device& device_;
  const Target& target_;
  const plan::Plan& plan_;
  const TableLayout& layout_;
  const Call& call_;
  bool reads_back_;

  // A small model's call takes two microseconds, of which seven trips to the heap would be a tenth.
  std::array<std::byte, 2048> inline_storage_;
  std::pmr::monotonic_buffer_resource storage_{inline_storage_.data(), inline_storage_.size()};
  std::pmr::vector<hal::BufferRange> table_{&storage_};
  std::pmr::vector<Request> requests_{&storage_};
  std::pmr::vector<size_t> uploaded_inputs_{&storage_};
  std::pmr::vector<Lease> inputs_{&storage_};  // null for one on the host
  std::pmr::vector<Lease> results_{&storage_};
  std::pmr::vector<std::vector<int64_t>> result_shapes_{&storage_};
  std::pmr::vector<Lease> working_{&storage_};
  size_t first_readback_ = 0;  // in `working_`
  Lease signals_;
};

}  // namespace pumice::execute
