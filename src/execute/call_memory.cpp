// The memory of one call, as a binding table.
#include "execute/call_memory.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <random>

#include "base/activity.hpp"
#include "base/canonical.hpp"
#include "base/dtype.hpp"

namespace pumice::execute {
namespace {

using plan::TensorId;

static_assert(plan::kBindingUnit == hal::kPaddingUnit, "kernels read to the end of a unit, also in an array's buffer");

// One core cannot fill the bus to a card. Each pair of chunks is worth another thread.
void copy_in_parallel(ThreadPool& threads, DType dtype, std::span<const std::byte> from, std::byte* to) {
  constexpr size_t kChunk = size_t{48} << 10;
  if (from.size() <= kChunk) return copy_canonical(dtype, from, to);
  threads.parallel_for({.count = static_cast<int64_t>(ceil_div(from.size(), kChunk)), .grain = 2},
                       [&](const ThreadPool::Item& chunk) {
                         const size_t start = chunk.index * kChunk;
                         copy_canonical(dtype, from.subspan(start, std::min(kChunk, from.size() - start)), to + start);
                       });
}

// Only floats are borrowed: a bool may have any byte, and another thread could change an index once it is checked.
std::shared_ptr<hal::Buffer> try_to_borrow(hal::Device& device, const HostView& view) {
  const bool is_aligned = reinterpret_cast<uintptr_t>(view.bytes.data()) % size_of(view.dtype) == 0;
  return is_float(view.dtype) && is_aligned ? device.borrow(view.bytes) : nullptr;
}

bool is_updated_in_place(const plan::Plan& plan, TensorId port) {
  return plan.tensors[port].role == plan::Tensor::Role::kState;
}

}  // namespace

CallMemory::CallMemory(const Device& device, const compile::KernelSet& kernels, const TableLayout& layout,
                       const Call& call)
    : device_(device),
      target_(hal_of(device)->target()),
      plan_(kernels.plan),
      layout_(layout),
      call_(call),
      reads_back_(!is_on_device(call.destination) && !target_.has_host_memory) {
  table_.resize(layout.slot_count);
  inputs_.resize(plan_.inputs.size());
  requests_.reserve(kernels.schedule.arenas.size() + layout.uploads.size() + plan_.outputs.size());
  for (uint32_t arena = 0; const uint64_t bytes : kernels.schedule.arenas) requests_.push_back({arena++, bytes});
  request_upload(plan::Plan::kSymbols);
  if (plan_.seed) request_upload(*plan_.seed);
  for (size_t input = 0; input < plan_.inputs.size(); ++input) bind_input(input);
  for (size_t output = 0; reads_back_ && output < plan_.outputs.size(); ++output)
    request_readback(plan_.outputs[output].tensor);
}

// Memory is requested for the capacity, so that all calls of one recording have the same table.
void CallMemory::request_upload(TensorId tensor) {
  const uint64_t bytes = layout_.tensors[tensor].size;
  const bool is_direct = target_.fast_upload_memory && !target_.has_host_memory;
  requests_.push_back({layout_.slot_of(tensor), bytes, is_direct ? hal::Memory::kUpload : hal::Memory::kDevice});
  if (!target_.fast_upload_memory) requests_.push_back({layout_.staging_slot_of(tensor), bytes, hal::Memory::kUpload});
}

void CallMemory::request_readback(TensorId tensor) {
  const uint64_t bytes = layout_.tensors[tensor].size;
  const bool is_staged = std::ranges::binary_search(layout_.staged_outputs, tensor);
  requests_.push_back({layout_.slot_of(tensor), bytes, is_staged ? hal::Memory::kDevice : hal::Memory::kReadback});
  if (is_staged) requests_.push_back({layout_.staging_slot_of(tensor), bytes, hal::Memory::kReadback});
}

// A call that only reserves memory has no inputs, and assumes that all will come from the host.
void CallMemory::bind_input(size_t input) {
  const TensorId tensor = plan_.inputs[input].tensor;
  const InputValue* value = call_.inputs.empty() ? nullptr : call_.inputs[input];
  hal::BufferRange& entry = table_[layout_.slot_of(tensor)];
  if (const auto* array = std::get_if<Array>(value)) {
    inputs_[input] = storage_of(*array).memory();
    entry = *inputs_[input];
  } else if (auto borrowed = value ? try_to_borrow(*hal_of(device_), std::get<HostView>(*value)) : nullptr) {
    entry = {.buffer = borrowed, .size = borrowed->size()};
  } else {
    request_upload(tensor);
    uploaded_inputs_.push_back(input);
  }
}

uint64_t CallMemory::working_bytes() const {
  uint64_t bytes = layout_.signal_bytes;
  for (const Request& request : requests_) bytes += round_up(request.bytes, target_.binding_alignment);
  return bytes;
}

// In one buffer, or in as few as the device's limit allows.
void CallMemory::lease_requests(hal::Memory memory, const std::shared_ptr<const void>& client) {
  auto first = requests_.begin();
  uint64_t end = 0;
  const auto lease_up_to = [&](auto last) {
    if (end == 0) return;
    const Lease& lease = working_.emplace_back(pool_of(device_).lease_for_call(std::exchange(end, 0), memory, client));
    for (; first != last; ++first) {
      if (first->memory == memory) table_[first->slot].buffer = lease->buffer;
    }
  };
  for (auto request = requests_.begin(); request != requests_.end(); ++request) {
    if (request->memory != memory) continue;
    if (end + request->bytes > target_.max_buffer_bytes) lease_up_to(request);
    table_[request->slot] = {nullptr, end, request->bytes};
    end += round_up(request->bytes, target_.binding_alignment);
  }
  lease_up_to(requests_.end());
}

void CallMemory::lease_working_memory(const std::shared_ptr<const void>& client) {
  const Activity activity({.what = "working memory"});
  const auto lease_all = [&] {
    lease_requests(hal::Memory::kDevice, client);
    if (target_.has_host_memory) return;  // which is all of one kind
    lease_requests(hal::Memory::kUpload, client);
    first_readback_ = working_.size();
    lease_requests(hal::Memory::kReadback, client);
  };
  try {
    return lease_all();
  } catch (const DeviceError& error) {
    if (error.reason() != DeviceError::Reason::kOutOfMemory || working_.empty()) throw;
  }
  // What was leased so far may have been made for a larger model, and so be what fills the device.
  for (const Request& request : requests_) table_[request.slot] = {};
  working_.clear();
  pool_of(device_).free_idle();
  lease_all();
}

void CallMemory::bind_arguments(const std::shared_ptr<const void>& client) {
  // Arrays come first, for which the pool can still free all the working memory that is larger than this call needs.
  results_.resize(reads_back_ ? 0 : plan_.outputs.size());
  result_shapes_.reserve(plan_.outputs.size());
  for (size_t output = 0; const auto& [tensor, type] : plan_.outputs) {
    const uint64_t bytes = byte_count(type.dtype, result_shapes_.emplace_back(evaluate(type.shape, call_.symbols)));
    if (!reads_back_ && !is_updated_in_place(plan_, tensor)) {
      results_[output] = allocate_array(device_, bytes);
      table_[layout_.slot_of(tensor)] = *results_[output];
    }
    ++output;
  }
  if (call_.destination == Destination::kUpdate) pool_of(device_).expect_peak_again();
  if (layout_.signal_bytes > 0) {
    signals_ = pool_of(device_).lease_for_array(layout_.signal_bytes, hal::Memory::kReadback);
    table_[layout_.signal_slot] = *signals_;
    for (const FaultSignal& fault : *layout_.faults) std::memset(signals_->mapped() + fault.offset, 0, sizeof(int32_t));
  }
  for (size_t state = 0; state < plan_.states.size(); ++state)
    table_[layout_.slot_of(plan_.states[state].tensor)] = *call_.state->memory[state];
  lease_working_memory(client);
  write_uploads();
  take_over_donations();  // last, so that a call that fails for want of memory mostly leaves them as they were
}

const hal::BufferRange& CallMemory::host_side(TensorId tensor) const {
  const hal::BufferRange& staging = table_[layout_.staging_slot_of(tensor)];
  return staging.buffer ? staging : table_[layout_.slot_of(tensor)];
}

void CallMemory::write_uploads() const {
  std::ranges::copy(std::as_bytes(call_.symbols), host_side(plan::Plan::kSymbols).mapped());
  if (plan_.seed) {
    std::random_device entropy;
    const std::array seed{uint64_t{entropy()} << 32 | entropy(), call_.serial};
    std::ranges::copy(std::as_bytes(std::span(seed)), host_side(*plan_.seed).mapped());
  }
  for (const size_t input : uploaded_inputs_) {
    const auto& view = std::get<HostView>(*call_.inputs[input]);
    copy_in_parallel(pool_of(device_).copiers(), view.dtype, view.bytes,
                     host_side(plan_.inputs[input].tensor).mapped());
  }
}

// Once an array is marked, nobody new can get at its memory. If somebody has it already, the call works on a copy.
void CallMemory::take_over_donations() {
  std::vector<hal::Command> copies;
  for (const auto& [input, output] : layout_.in_place) {
    const ArrayStorage& storage = storage_of(std::get<Array>(*call_.inputs[input]));
    storage.donate();
    if (may_overwrite(device_, inputs_[input])) {
      results_[output] = inputs_[input];
      continue;
    }
    results_[output] = allocate_array(device_, storage.bytes);
    const hal::BufferRange& shared = *inputs_[input];
    copies.emplace_back(hal::Copy{{shared.buffer, shared.offset, storage.bytes}, *results_[output]});
    table_[layout_.slot_of(plan_.inputs[input].tensor)] = *results_[output];
  }
  if (!copies.empty()) hal_of(device_)->submit(std::array{hal_of(device_)->record(std::move(copies))});
}

std::vector<hal::Command> CallMemory::fetch_staged_outputs() const {
  std::vector<hal::Command> copies;
  for (size_t output = 0; reads_back_ && output < plan_.outputs.size(); ++output) {
    const auto& [tensor, type] = plan_.outputs[output];
    const hal::BufferRange& from = table_[layout_.slot_of(tensor)];
    const hal::BufferRange& to = table_[layout_.staging_slot_of(tensor)];
    if (!to.buffer) continue;
    copies.emplace_back(hal::Copy{{from.buffer, from.offset, byte_count(type.dtype, result_shapes_[output])}, to});
  }
  return copies;
}

std::vector<Array> CallMemory::take_results(const std::shared_ptr<Completion>& completion) {
  if (reads_back_) {
    struct Readback {
      std::vector<Lease> leases;
      std::vector<hal::BufferRange> ranges;
    };
    const auto shared = std::make_shared<Readback>();
    shared->leases.assign(working_.begin() + static_cast<ptrdiff_t>(first_readback_), working_.end());
    for (const plan::Plan::Port& port : plan_.outputs) shared->ranges.push_back(host_side(port.tensor));
    for (const hal::BufferRange& range : shared->ranges) results_.emplace_back(shared, &range);
  }
  std::vector<Array> arrays;
  arrays.reserve(results_.size());
  for (size_t output = 0; output < results_.size(); ++output) {
    arrays.push_back(make_array(device_, plan_.outputs[output].type.dtype, std::move(result_shapes_[output]),
                                std::move(results_[output]), completion));
  }
  return arrays;
}

std::vector<Array> CallMemory::read_results(const Device& host, Completion& completion) {
  std::vector<Array> arrays;
  arrays.reserve(plan_.outputs.size());
  for (size_t output = 0; output < plan_.outputs.size(); ++output) {  // while the device works
    const DType dtype = plan_.outputs[output].type.dtype;
    results_.push_back(allocate_array(host, byte_count(dtype, result_shapes_[output])));
    arrays.push_back(make_array(host, dtype, std::move(result_shapes_[output]), results_.back()));
  }
  completion.wait();
  for (size_t output = 0; output < arrays.size(); ++output) {
    const std::span from(host_side(plan_.outputs[output].tensor).mapped(), storage_of(arrays[output]).bytes);
    copy_in_parallel(pool_of(device_).copiers(), DType::kU8, from, results_[output]->mapped());
  }
  return arrays;
}

}  // namespace pumice::execute
