// A device with the one pool from which all its models take their working memory, and its arrays their buffers.
//
// A device runs its work in order. So a buffer that only the device touches can serve the next call as soon as the last
// one is submitted, and one arena serves any number of calls in a row. A mapped buffer must wait for the work to end.
#pragma once

#include <compare>
#include <map>
#include <memory>

#include "base/thread_pool.hpp"
#include "hal/forwarding_device.hpp"

namespace pumice::execute {

/// Memory with undefined contents, in whole padding units. It goes back to the pool with the last copy of this.
using Lease = std::shared_ptr<const hal::BufferRange>;

/// Dropping the copy also orders the caller after the threads that have dropped theirs, which a plain count would not.
template <typename Object>
bool is_sole_owner(const std::shared_ptr<Object>& pointer) {
  return std::shared_ptr<Object>(pointer).use_count() == 2;
}

/// Every Device is one of these. Idle buffers count as reserved and not as live, and `trim` frees them, as does any
/// allocation that would otherwise fail.
class PooledDevice final : public hal::ForwardingDevice, public std::enable_shared_from_this<PooledDevice> {
 public:
  explicit PooledDevice(std::shared_ptr<hal::Device> inner);

  /// For the length of a call: any idle buffer that is large enough, or else a new one in place of those that are not.
  /// So the pool has as many as were ever in use at once, whatever their sizes. A new one is kept while `client` lives.
  Lease lease_for_call(uint64_t size, hal::Memory memory, const std::shared_ptr<const void>& client);
  /// For as long as its holder likes, and so hardly larger than `size`.
  Lease lease_for_array(uint64_t size, hal::Memory memory = hal::Memory::kDevice);

  /// The arrays that are now on lease will be needed again, as a training step's activations are. Until `free_idle`,
  /// the pool may keep that much.
  void expect_peak_again();

  /// Frees the idle buffers whose clients are gone.
  void free_orphans();
  /// Frees all idle buffers, and says whether there were any.
  bool free_idle();

  /// The threads that copy between the host's memory and mapped buffers.
  ThreadPool& copiers() { return copiers_; }

  std::shared_ptr<hal::Buffer> allocate(uint64_t size, hal::Memory memory) override;
  MemoryStats memory_stats() const override;
  void trim() override;

 private:
  enum class Use : uint8_t { kCall, kArray };

  /// Of equal buffers the oldest is taken, so a loop of calls soon comes round to binding tables that it has had.
  struct Key {
    Use use = Use::kCall;
    hal::Memory memory = hal::Memory::kDevice;
    uint64_t size = 0;
    uint64_t serial = 0;

    auto operator<=>(const Key&) const = default;
  };
  struct Block {
    hal::BufferRange range;
    std::weak_ptr<const void> client;
    uint64_t idle_since = 0;
  };
  using Blocks = std::map<Key, Block>;
  class Holder;

  Lease take_idle(const Key& least, uint64_t most_bytes);
  Lease lease_new(Key key, const std::shared_ptr<const void>& client);
  void give_back(Blocks::node_type block) noexcept;
  /// Moves idle blocks to `removed`, so that they are freed once the lock is released.
  void remove_if(Blocks& removed, const auto& condition);
  void count_idle(const Key& key, const Block& block, int64_t sign);

  bool keeps_idle_;
  ThreadPool copiers_;
  // The rest is guarded by `hal::lock_process_tables`, which a forked child is sure to find free.
  Blocks idle_;
  uint64_t idle_bytes_ = 0;
  uint64_t idle_array_bytes_ = 0;
  uint64_t array_bytes_ = 0;  // on lease or idle
  uint64_t recurring_array_bytes_ = 0;
  uint64_t clock_ = 0;
};

inline PooledDevice& pool_of(const Device& device) { return static_cast<PooledDevice&>(*hal_of(device)); }

}  // namespace pumice::execute
