// What drivers share in binding recorded commands to a table.
#pragma once

#include <memory>
#include <vector>

#include "hal/hal.hpp"

namespace pumice::hal {

const BufferRange& entry_of(BindingTable table, uint32_t slot);

/// The memory that a range stands for under `table`. One that names its buffer stays as it is.
BufferRange resolve(const BufferRange& range, BindingTable table);
Dispatch resolve(const Dispatch& dispatch, BindingTable table);
Copy resolve(const Copy& copy, BindingTable table);

/// Whether the command names a slot that is set in `slots`.
bool names_any(const Command& command, const std::vector<bool>& slots);

/// The table that some commands were last bound to, as far as they name its slots. It keeps no buffer alive.
class BoundTable {
 public:
  /// Bound to nothing yet.
  explicit BoundTable(std::span<const Command> commands);

  bool names_slots() const { return !entries_.empty(); }
  bool matches(BindingTable table) const;
  /// Whether one of its buffers is gone, so that it can never match again.
  bool is_stale() const;

  /// Takes on `table`, and says for each of its slots whether that has changed.
  std::vector<bool> update(BindingTable table);

 private:
  struct Entry {
    uint32_t slot = 0;
    bool is_bound = false;
    const Buffer* address = nullptr;
    std::weak_ptr<const Buffer> buffer = {};  // tells it from a later buffer at the same address
    uint64_t offset = 0;
    uint64_t size = 0;

    bool is_stale() const { return address != nullptr && buffer.expired(); }
    bool matches(const BufferRange& range) const;
  };

  std::vector<Entry> entries_;
};

}  // namespace pumice::hal
