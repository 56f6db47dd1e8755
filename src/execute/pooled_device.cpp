// A device with the one pool from which all its models take their working memory, and its arrays their buffers.
#include "execute/pooled_device.hpp"

#include <algorithm>
#include <utility>

#include "base/parallel.hpp"
#include "hal/leak_report.hpp"
#include "hal/process_gate.hpp"
#include "pumice/errors.hpp"

namespace pumice::execute {
namespace {

// Idle arrays may take this much more than those on lease, which lets a training step put its results in the buffers
// of the step before last. They never take more than a small share of the device.
constexpr uint64_t kSpareArrayBytes = uint64_t{64} << 20;
constexpr uint64_t kDeviceShares = 8;
constexpr size_t kMaxIdleBlocks = 4096;

// The C library may keep freed memory from the system. For this much, asking it to let go is worth the time.
constexpr uint64_t kWorthTrimming = uint64_t{4} << 20;

// With host memory, more threads would only contend with the device's own.
int count_copiers(const Target& target) { return target.has_host_memory ? 1 : std::min(available_cores(), 8); }

}  // namespace

class PooledDevice::Holder {
 public:
  Holder(std::shared_ptr<PooledDevice> pool, Blocks::node_type block)
      : pool_(std::move(pool)), block_(std::move(block)) {}
  ~Holder() { pool_->give_back(std::move(block_)); }
  Holder(const Holder&) = delete;
  Holder& operator=(const Holder&) = delete;

  static Lease lease(PooledDevice& pool, Blocks::node_type block) {
    const auto holder = std::make_shared<Holder>(pool.shared_from_this(), std::move(block));
    return {holder, &holder->block_.mapped().range};
  }

 private:
  std::shared_ptr<PooledDevice> pool_;
  Blocks::node_type block_;
};

// The report of leaks names what made each buffer, which would be untrue of one that was used again.
PooledDevice::PooledDevice(std::shared_ptr<hal::Device> inner)
    : ForwardingDevice(std::move(inner)), keeps_idle_(!hal::is_reporting_leaks()), copiers_(count_copiers(target())) {}

void PooledDevice::count_idle(const Key& key, const Block& block, int64_t sign) {
  idle_bytes_ += sign * block.range.buffer->size();
  if (key.use == Use::kArray) idle_array_bytes_ += sign * key.size;
}

void PooledDevice::remove_if(Blocks& removed, const auto& condition) {
  for (auto next = idle_.begin(); next != idle_.end();) {
    const auto& [key, block] = *next;
    const auto place = next++;
    if (!condition(key, block)) continue;
    count_idle(key, block, -1);
    if (key.use == Use::kArray) array_bytes_ -= key.size;
    removed.insert(idle_.extract(place));
  }
}

Lease PooledDevice::take_idle(const Key& least, uint64_t most_bytes) {
  std::unique_lock lock = hal::lock_process_tables();
  for (auto place = idle_.lower_bound(least); place != idle_.end(); ++place) {
    const auto& [key, block] = *place;
    if (key.use != least.use || key.memory != least.memory || key.size > most_bytes) break;
    if (key.memory != hal::Memory::kDevice && !is_sole_owner(block.range.buffer)) continue;  // work still uses it
    count_idle(key, block, -1);
    Blocks::node_type taken = idle_.extract(place);
    lock.unlock();
    return Holder::lease(*this, std::move(taken));
  }
  return nullptr;
}

Lease PooledDevice::lease_new(Key key, const std::shared_ptr<const void>& client) {
  const Block block{{allocate(key.size, key.memory), 0, hal::padded_size(key.size)}, client};
  key.size = block.range.size;
  {
    const auto lock = hal::lock_process_tables();
    key.serial = ++clock_;
    if (key.use == Use::kArray) array_bytes_ += key.size;
  }
  Blocks one{{key, block}};
  return Holder::lease(*this, one.extract(one.begin()));
}

Lease PooledDevice::lease_for_call(uint64_t size, hal::Memory memory, const std::shared_ptr<const void>& client) {
  const Key wanted{Use::kCall, memory, size};
  if (Lease idle = take_idle(wanted, UINT64_MAX)) return idle;

  Blocks outgrown;
  {
    const auto lock = hal::lock_process_tables();
    remove_if(outgrown, [&](const Key& key, const Block&) {
      return key.use == Use::kCall && key.memory == memory && key.size < size;
    });
  }
  const bool was_large = !outgrown.empty() && outgrown.rbegin()->first.size >= kWorthTrimming;
  outgrown.clear();
  if (was_large && target().has_host_memory) ForwardingDevice::trim();
  return lease_new(wanted, client);
}

Lease PooledDevice::lease_for_array(uint64_t size, hal::Memory memory) {
  if (target().has_host_memory)  // whose allocator is as quick as the pool, and a new binding table costs nothing
    return std::make_shared<hal::BufferRange>(hal::BufferRange{allocate(size, memory), 0, hal::padded_size(size)});
  const Key wanted{Use::kArray, memory, size};
  Lease idle = take_idle(wanted, hal::padded_size(size + size / 8));
  return idle ? idle : lease_new(wanted, nullptr);
}

void PooledDevice::give_back(Blocks::node_type block) noexcept {
  Blocks removed;
  const uint64_t share = info().memory_bytes / kDeviceShares;
  const auto lock = hal::lock_process_tables();
  const Key key = block.key();
  const bool is_array = key.use == Use::kArray;
  const uint64_t leased = array_bytes_ - idle_array_bytes_ - (is_array ? key.size : 0);
  const uint64_t limit = std::min(std::max(leased, recurring_array_bytes_) + kSpareArrayBytes, share);
  if (keeps_idle_ && (is_array ? key.size <= limit : !block.mapped().client.expired())) {
    block.mapped().idle_since = ++clock_;
    count_idle(key, block.mapped(), 1);
    idle_.insert(std::move(block));
  } else {
    if (is_array) array_bytes_ -= key.size;
    removed.insert(std::move(block));
  }

  // Each round frees the arrays that came back in the older half of the time that is left.
  const auto has_too_many = [&] { return idle_array_bytes_ > (idle_.size() > kMaxIdleBlocks ? 0 : limit); };
  for (uint64_t age = clock_ / 2; has_too_many(); age /= 2) {
    remove_if(removed, [&](const Key& other, const Block& idle) {
      return other.use == Use::kArray && clock_ - idle.idle_since >= age;
    });
  }
}

void PooledDevice::expect_peak_again() {
  const auto lock = hal::lock_process_tables();
  recurring_array_bytes_ = std::max(recurring_array_bytes_, array_bytes_ - idle_array_bytes_);
}

void PooledDevice::free_orphans() {
  Blocks removed;
  const auto lock = hal::lock_process_tables();
  remove_if(removed,
            [](const Key& key, const Block& block) { return key.use == Use::kCall && block.client.expired(); });
}

bool PooledDevice::free_idle() {
  Blocks removed;
  const auto lock = hal::lock_process_tables();
  recurring_array_bytes_ = 0;
  remove_if(removed, [](const Key&, const Block&) { return true; });
  return !removed.empty();
}

std::shared_ptr<hal::Buffer> PooledDevice::allocate(uint64_t size, hal::Memory memory) {
  try {
    return ForwardingDevice::allocate(size, memory);
  } catch (const DeviceError& error) {
    if (error.reason() != DeviceError::Reason::kOutOfMemory || !free_idle()) throw;
  }
  return ForwardingDevice::allocate(size, memory);
}

MemoryStats PooledDevice::memory_stats() const {
  MemoryStats stats = ForwardingDevice::memory_stats();
  const auto lock = hal::lock_process_tables();
  stats.live_buffers -= std::min<uint64_t>(idle_.size(), stats.live_buffers);  // other threads may have moved on
  stats.live_bytes -= std::min(idle_bytes_, stats.live_bytes);
  return stats;
}

void PooledDevice::trim() {
  free_idle();
  ForwardingDevice::trim();
}

}  // namespace pumice::execute
