// The weights of one model on its device, which all its compilations share by content.
#include "compile/weight_store.hpp"

#include <algorithm>
#include <cstring>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/machine.hpp"
#include "base/parallel.hpp"
#include "base/timed_phase.hpp"
#include "plan/relayout.hpp"

namespace pumice::compile {
namespace {

// Weights lie together in buffers of this size, and up to twice it for the last. A driver takes long over each
// allocation, and an allocator's blocks would end in slack.
constexpr uint64_t kBufferBytes = uint64_t{64} << 20;
// Rows that are aligned within a weight are then aligned to the memory system's transactions too.
constexpr uint64_t kAlignment = 256;
// From this size, a weight that needs no packing goes from the file to the device with no copy in between.
constexpr uint64_t kWorthSkippingCopy = uint64_t{1} << 20;

uint64_t bytes_of(const plan::Tensor& weight) { return plan::reserved_bytes(weight, {}); }

void fill(const plan::Tensor& weight, std::span<std::byte> bytes) {
  const size_t used = weight.elements.constant() * size_of(weight.dtype);
  if (weight.pack) {
    std::memset(bytes.data(), 0, bytes.size());
    weight.pack(bytes.first(used));
  } else if (weight.literal) {
    const plan::Layout flat = plan::Layout::dense({weight.elements});
    plan::relayout(*weight.literal, flat, bytes, weight.dtype, flat);
    std::ranges::fill(bytes.subspan(used), std::byte{0});
    weight.literal->release_pages();
  }
}

std::optional<plan::Origin> origin_of(const plan::Tensor& weight) {
  std::optional<plan::Origin> origin = weight.origin;
  if (!weight.pack && weight.literal) origin = plan::Origin::of(*weight.literal, "flat");
  if (origin) origin->recipe += fmt::format(" as {} {}", weight.elements, weight.dtype);
  return origin;
}

// In parts, after each of which a mapped file's pages are released.
void read_through(const Literal& literal, const std::function<void(uint64_t, std::span<const std::byte>)>& visit) {
  const std::span<const std::byte> bytes = literal.bytes();
  for (uint64_t offset = 0; offset < bytes.size(); offset += plan::kResidentBytes) {
    check_cancelled();
    visit(offset, bytes.subspan(offset, std::min<uint64_t>(plan::kResidentBytes, bytes.size() - offset)));
    if (bytes.size() > plan::kResidentBytes) literal.release_pages();
  }
}

}  // namespace

/// The memory for one upload, whose weights come largest first.
class WeightStore::Batch {
 public:
  /// Without `is_first`, most weights are on the device already, so no memory is set aside for any.
  Batch(hal::Device& device, const std::map<plan::TensorId, plan::Tensor>& weights, bool is_first)
      : device_(device), alignment_(std::max(kAlignment, device.target().binding_alignment)) {
    for (const auto& [id, weight] : weights) unplaced_ += is_first ? round_up(bytes_of(weight), alignment_) : 0;
  }

  hal::BufferRange place(uint64_t size) {
    const uint64_t padded = round_up(size, alignment_);
    const std::scoped_lock lock(mutex_);
    auto free = std::ranges::find_if(free_, [&](const hal::BufferRange& range) { return range.size >= padded; });
    if (free == free_.end()) {
      const uint64_t wanted = unplaced_ > 2 * kBufferBytes ? kBufferBytes : unplaced_;
      const uint64_t bytes = std::max(size, std::min(wanted, device_.target().max_buffer_bytes));
      free = free_.insert(free_.end(), {device_.allocate(bytes, hal::Memory::kDevice), 0, bytes});
    }
    hal::BufferRange range{free->buffer, free->offset, size};
    free->offset += padded;
    free->size -= std::min(padded, free->size);
    unplaced_ -= std::min(padded, unplaced_);
    return range;
  }

  /// Lends host memory. It is kept for the next weight, since fresh pages cost more than the packing does.
  void with_scratch(uint64_t size, const std::function<void(std::span<std::byte>)>& use) {
    Scratch scratch;
    if (const std::scoped_lock lock(mutex_); !scratch_.empty()) {
      scratch = std::move(scratch_.back());
      scratch_.pop_back();
    }
    if (scratch.size < size) scratch = {allocate_host_memory(size), size};
    use({scratch.memory.get(), size});
    if (scratch.size > plan::kResidentBytes) return;
    const std::scoped_lock lock(mutex_);
    scratch_.push_back(std::move(scratch));
  }

 private:
  struct Scratch {
    HostMemory memory;
    uint64_t size = 0;
  };

  hal::Device& device_;
  uint64_t alignment_;
  std::mutex mutex_;
  uint64_t unplaced_ = 0;
  std::vector<hal::BufferRange> free_;  // the end of each buffer
  std::vector<Scratch> scratch_;
};

std::map<plan::TensorId, plan::Tensor> take_weights(plan::Plan& plan) {
  std::map<plan::TensorId, plan::Tensor> weights;
  for (const plan::Segment& segment : plan.segments) {
    for (const plan::Step& step : segment) {
      for (const plan::TensorId id : step.reads()) {
        if (plan.tensors[id].role == plan::Tensor::Role::kWeight) weights.try_emplace(id, plan.tensors[id]);
      }
    }
  }
  for (plan::Tensor& tensor : plan.tensors) {
    tensor.literal.reset();
    if (tensor.pack) tensor.pack = [](std::span<std::byte>) { internal_error("a weight is packed twice"); };
  }
  return weights;
}

hal::BufferRange WeightStore::share(ContentHash contents, const std::function<hal::BufferRange()>& add) {
  {
    const std::scoped_lock lock(mutex_);
    const Place& known = places_[contents];
    if (auto buffer = known.buffer.lock()) return {std::move(buffer), known.offset, known.size};
  }
  hal::BufferRange range = add();
  const std::scoped_lock lock(mutex_);
  places_[contents] = {range.buffer, range.offset, range.size};
  return range;
}

hal::BufferRange WeightStore::fill_in_place(const plan::Tensor& weight) {
  hal::BufferRange range{device_.allocate(bytes_of(weight), hal::Memory::kDevice), 0, bytes_of(weight)};
  const std::span bytes(range.mapped(), range.size);
  fill(weight, bytes);
  return share(hash_of(bytes), [&] { return range; });
}

hal::BufferRange WeightStore::pack_and_copy(const plan::Tensor& weight, Batch& batch) {
  hal::BufferRange place;
  batch.with_scratch(bytes_of(weight), [&](std::span<std::byte> bytes) {
    fill(weight, bytes);
    place = share(hash_of(bytes), [&] {
      hal::BufferRange range = batch.place(bytes.size());
      device_.write(range, bytes);
      return range;
    });
  });
  return place;
}

hal::BufferRange WeightStore::copy(const Literal& literal, uint64_t size, Batch& batch) {
  std::vector<ContentHash> hashes;
  read_through(literal, [&](uint64_t, std::span<const std::byte> part) { hashes.push_back(hash_of(part)); });
  hal::BufferRange place = share(hash_of(std::as_bytes(std::span(hashes))), [&] {
    hal::BufferRange range = batch.place(size);
    const auto write = [&](uint64_t offset, std::span<const std::byte> part) {
      device_.write({range.buffer, range.offset + offset, part.size()}, part);
    };
    read_through(literal, write);
    if (const size_t used = literal.bytes().size(); used < size) write(used, std::vector<std::byte>(size - used));
    return range;
  });
  literal.release_pages();
  return place;
}

hal::BufferRange WeightStore::find(const plan::Origin& origin) const {
  const std::scoped_lock lock(mutex_);
  const auto known = packed_.find(origin.recipe);
  if (known == packed_.end() || known->second.source.expired()) return {};
  const Place& place = known->second.place;
  return {place.buffer.lock(), place.offset, place.size};
}

hal::BufferRange WeightStore::add(const plan::Tensor& weight, Batch& batch) {
  if (device_.target().has_host_memory) return fill_in_place(weight);
  const uint64_t size = bytes_of(weight);
  if (!weight.pack && weight.literal && weight.literal->dtype() == weight.dtype && size >= kWorthSkippingCopy)
    return copy(*weight.literal, size, batch);
  return pack_and_copy(weight, batch);
}

void WeightStore::upload(const std::map<plan::TensorId, plan::Tensor>& weights, std::span<hal::BufferRange> places) {
  const Activity activity({.what = "weights"});
  const TimedPhase phase("packing and uploading weights");
  std::vector<std::pair<plan::TensorId, const plan::Tensor*>> order;
  order.reserve(weights.size());
  for (const auto& [id, weight] : weights) order.emplace_back(id, &weight);
  std::ranges::stable_sort(order, std::greater(), [](const auto& entry) { return bytes_of(*entry.second); });

  std::unique_lock lock(mutex_);
  std::erase_if(places_, [](const auto& entry) { return entry.second.buffer.expired(); });
  std::erase_if(packed_,
                [](const auto& entry) { return entry.second.source.expired() || entry.second.place.buffer.expired(); });
  Batch batch(device_, weights, places_.empty());
  lock.unlock();
  run_in_parallel(order.size(), [&](size_t i) {
    const auto& [id, weight] = order[i];
    const std::optional<plan::Origin> origin = origin_of(*weight);
    hal::BufferRange& place = places[id];
    if (origin) place = find(*origin);
    if (place.buffer) return;
    place = add(*weight, batch);
    const std::scoped_lock recording(mutex_);
    if (origin) packed_[origin->recipe] = {origin->owner, {place.buffer, place.offset, place.size}};
  });
}

uint64_t WeightStore::bytes() const {
  const std::scoped_lock lock(mutex_);
  uint64_t total = 0;
  for (const auto& [contents, place] : places_) total += place.buffer.expired() ? 0 : place.size;
  return total;
}

}  // namespace pumice::compile
