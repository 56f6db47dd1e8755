// Buffers: arrays as PJRT sees them, and their ways to and from the host.
#include "pjrt/buffer.hpp"

#include <algorithm>
#include <cstring>

#include "base/activity.hpp"
#include "base/canonical.hpp"
#include "base/check.hpp"
#include "execute/strided_copy.hpp"
#include "graph/primitives.hpp"
#include "hal/process_gate.hpp"
#include "pjrt/entries.hpp"
#include "pjrt/event.hpp"

namespace pumice::pjrt {
namespace {

using enum api::ElementType;

struct KnownType {
  api::ElementType type;
  DType dtype;
};
constexpr auto kKnownTypes = std::to_array<KnownType>({
    {kPred, DType::kBool},
    {kS2, DType::kI2},
    {kS4, DType::kI4},
    {kS8, DType::kI8},
    {kS16, DType::kI16},
    {kS32, DType::kI32},
    {kS64, DType::kI64},
    {kU2, DType::kU2},
    {kU4, DType::kU4},
    {kU8, DType::kU8},
    {kU16, DType::kU16},
    {kU32, DType::kU32},
    {kU64, DType::kU64},
    {kF4E2M1FN, DType::kF4E2M1},
    {kF8E4M3FN, DType::kF8E4M3FN},
    {kF8E4M3FNUZ, DType::kF8E4M3FNUZ},
    {kF8E5M2, DType::kF8E5M2},
    {kF8E5M2FNUZ, DType::kF8E5M2FNUZ},
    {kF8E8M0FNU, DType::kF8E8M0},
    {kF16, DType::kF16},
    {kBF16, DType::kBF16},
    {kF32, DType::kF32},
    {kF64, DType::kF64},
    {kC64, DType::kF32},
    {kC128, DType::kF64},
});

bool is_complex(api::ElementType type) { return type == kC64 || type == kC128; }

// An axis of one element may stand anywhere in the order.
void require_row_major(const api::MemoryLayout* layout, std::span<const int64_t> shape) {
  if (layout == nullptr || std::ranges::count(shape, 0) > 0) return;
  const bool is_plain = layout->type == api::LayoutType::kTiled && layout->num_tiles == 0;
  std::vector<int64_t> order;
  for (const int64_t axis : is_plain ? layout->minor_to_major.items() : std::span<const int64_t>()) {
    if (std::cmp_less(axis, shape.size()) && shape[axis] > 1) order.push_back(axis);
  }
  require<UnsupportedError>(is_plain && std::ranges::is_sorted(order, std::greater()),
                            "Pumice's arrays are row-major, and can have no other layout");
}

// Copies the elements out in row-major order, in runs of `run` bytes, and gives the end of what it has written.
std::byte* gather_runs(const std::byte* from, std::span<const int64_t> shape, const int64_t* strides, size_t run,
                       std::byte* to) {
  if (shape.empty()) return std::copy_n(from, run, to);
  for (int64_t i = 0; i < shape[0]; ++i)
    to = gather_runs(from + i * strides[0], shape.subspan(1), strides + 1, run, to);
  return to;
}

// Plain `asarray` waits for all the device's work, and so would stop a loop from preparing a batch during a step.
Array upload(const HostView& view, const Device& device) {
  constexpr size_t kMostStagedBytes = size_t{64} << 20;
  const size_t bytes = view.bytes.size();
  if (hal_of(device)->target().has_host_memory || bytes == 0 || bytes > kMostStagedBytes) return asarray(view, device);
  const Activity activity({.what = "an array"});
  const hal::DriverCall gate;
  const execute::Lease staging = execute::pool_of(device).lease_for_array(bytes, hal::Memory::kUpload);
  copy_canonical(view.dtype, view.bytes, staging->mapped());
  return execute::copy_to_array(device, view.dtype, view.shape, execute::Strided::dense(*staging, view.shape), nullptr);
}

Array array_from_host(const api::ClientBufferFromHostBuffer& record) {
  const auto* known = std::ranges::find(kKnownTypes, record.type, &KnownType::type);
  require<UnsupportedError>(known != kKnownTypes.end(), "Pumice has no such element type (PJRT's number {})",
                            static_cast<int>(record.type));
  std::span<const int64_t> outer = record.dims.items();
  require_row_major(record.device_layout, outer);
  std::vector<int64_t> shape(outer.begin(), outer.end());
  if (is_complex(record.type)) shape.push_back(2);
  const size_t bytes = execute::byte_count(known->dtype, shape);
  const Device& device = record.client->device;
  if (record.byte_strides.size == 0 || bytes == 0) return upload({known->dtype, shape, {record.data, bytes}}, device);

  require<InputError>(record.byte_strides.size == outer.size(), "there are {} strides for {} axes",
                      record.byte_strides.size, outer.size());
  const int64_t* strides = record.byte_strides.data;
  size_t run = size_of(known->dtype) * (is_complex(record.type) ? 2 : 1);
  for (; !outer.empty() && (outer.back() == 1 || std::cmp_equal(strides[outer.size() - 1], run));
       outer = outer.first(outer.size() - 1)) {
    run *= outer.back();
  }
  if (outer.empty()) return upload({known->dtype, shape, {record.data, bytes}}, device);
  std::vector<std::byte> dense(bytes);
  gather_runs(record.data, outer, strides, run, dense.data());
  return upload({known->dtype, shape, dense}, device);
}

// The host's memory is always copied, so the caller may do with it as it likes.
void buffer_from_host(api::ClientBufferFromHostBuffer& record) {
  const auto array = record.type == kToken ? std::nullopt : std::optional(array_from_host(record));
  record.buffer = new Buffer(*record.client, record.type, array);
  record.done_with_host_buffer = event_of(nullptr);
}

// It keeps the elements as they are, even if the buffer is then deleted or donated.
std::optional<Array> view_of(const Buffer& buffer) {
  require<InputError>(!buffer.is_deleted(), "the array has been deleted, or donated to a call");
  return buffer.array() ? std::optional(buffer.array()->reshape(buffer.array()->shape())) : std::nullopt;
}

// JAX holds Python's lock during this call, so only a short copy from an idle device is made at once.
void buffer_to_host(api::BufferToHostBuffer& record) {
  constexpr size_t kShortCopyBytes = size_t{1} << 20;
  const size_t bytes = record.src->size_bytes();
  if (record.dst == nullptr && bytes > 0) {
    record.dst_size = bytes;
    record.event = nullptr;
    return;
  }
  require<InputError>(record.dst_size >= bytes, "{} bytes do not fit in {}", bytes, record.dst_size);
  require_row_major(record.host_layout, record.src->shape());
  const auto copy = [array = view_of(*record.src), destination = std::span(record.dst, bytes)] {
    if (array) array->copy_to(array->dtype(), destination);
  };
  record.event = bytes <= kShortCopyBytes && !has_pending_events() ? event_now(std::cref(copy)) : event_later(copy);
}

// JAX aborts if this call fails, so a deleted buffer's error goes into the event.
Event* ready_event(const Buffer& buffer) {
  if (buffer.is_deleted()) return event_now([&] { view_of(buffer); });
  return event_of(buffer.array() ? execute::storage_of(*buffer.array()).completion : nullptr);
}

}  // namespace

api::ElementType element_type_of(DType dtype, bool is_complex) {
  if (is_complex) return dtype == DType::kF32 ? kC64 : kC128;
  return std::ranges::find(kKnownTypes, dtype, &KnownType::dtype)->type;
}

Buffer::Buffer(Client& client, api::ElementType type, std::optional<Array> array)
    : client_(client), type_(type), array_(std::move(array)) {}

std::span<const int64_t> Buffer::shape() const {
  if (!array_) return {};
  return std::span(array_->shape()).first(array_->shape().size() - (is_complex(type_) ? 1 : 0));
}

void Buffer::release() const {
  if (array_) execute::storage_of(*array_).donate();
}

void offer_buffers(api::Table& table) {
  offer(table.client_buffer_from_host_buffer, [](auto& record) { buffer_from_host(record); });
  offer(table.buffer_to_host_buffer, [](auto& record) { buffer_to_host(record); });
  offer(table.buffer_delete, [](const api::Action<Buffer>& action) { action.object->release(); });
  offer_to_destroy(table.buffer_destroy);
  // Arrays never change, so a copy may share their memory.
  for (auto* entry : {&table.buffer_copy_to_device, &table.buffer_copy_to_memory}) {
    offer(*entry, [](api::BufferCopy& record) {
      record.dst_buffer = new Buffer(record.buffer->client(), record.buffer->type(), view_of(*record.buffer));
    });
  }

  answer(table.buffer_element_type, [](const Buffer& buffer) { return buffer.type(); });
  answer(table.buffer_dynamic_dimension_indices, [](const Buffer&) { return api::List<size_t>(); });
  answer(table.buffer_on_device_size_in_bytes, [](const Buffer& buffer) { return buffer.size_bytes(); });
  answer(table.buffer_is_deleted, [](const Buffer& buffer) { return buffer.is_deleted(); });
  answer(table.buffer_is_on_cpu, [](const Buffer&) { return false; });
  answer(table.buffer_ready_event, [](const Buffer& buffer) { return ready_event(buffer); });
  for (auto* entry : {&table.buffer_dimensions, &table.buffer_unpadded_dimensions})
    answer(*entry, [](const Buffer& buffer) { return api::list_of(buffer.shape()); });
  for (auto* entry : {&table.buffer_device, &table.buffer_memory})
    answer(*entry, [](const Buffer& buffer) { return &buffer.client(); });
}

}  // namespace pumice::pjrt
