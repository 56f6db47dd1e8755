// What drivers share in binding recorded commands to a table.
#include "hal/binding_table.hpp"

#include <algorithm>

#include "base/check.hpp"

namespace pumice::hal {
namespace {

void for_each_slot(const Command& command, const auto& visit) {
  const auto visit_range = [&](const BufferRange& range) {
    if (range.slot) visit(*range.slot);
  };
  if (const auto* dispatch = std::get_if<Dispatch>(&command)) {
    std::ranges::for_each(dispatch->bindings, visit_range);
  } else if (const auto* copy = std::get_if<Copy>(&command)) {
    visit_range(copy->from);
    visit_range(copy->to);
  }
}

}  // namespace

BufferRange resolve(const BufferRange& range, BindingTable table) {
  if (!range.slot) return range;
  const BufferRange& entry = entry_of(table, *range.slot);
  const uint64_t start = range.offset < entry.size ? range.offset : 0;
  return {entry.buffer, entry.offset + start, std::min(range.size, entry.size - start)};
}

Dispatch resolve(const Dispatch& dispatch, BindingTable table) {
  Dispatch resolved{dispatch.program, {}, dispatch.workgroups, dispatch.first_workgroup};
  resolved.bindings.reserve(dispatch.bindings.size());
  for (const BufferRange& binding : dispatch.bindings) resolved.bindings.push_back(resolve(binding, table));
  return resolved;
}

Copy resolve(const Copy& copy, BindingTable table) { return {resolve(copy.from, table), resolve(copy.to, table)}; }

const BufferRange& entry_of(BindingTable table, uint32_t slot) {
  ensure(slot < table.size(), "a command names a slot that the binding table lacks");
  return table[slot];
}

bool names_any(const Command& command, const std::vector<bool>& slots) {
  bool is_found = false;
  for_each_slot(command, [&](uint32_t slot) { is_found = is_found || slots[slot]; });
  return is_found;
}

BoundTable::BoundTable(std::span<const Command> commands) {
  std::vector<bool> is_named;
  for (const Command& command : commands) {
    for_each_slot(command, [&](uint32_t slot) {
      if (slot >= is_named.size()) is_named.resize(slot + 1);
      if (!is_named[slot]) entries_.push_back({slot});
      is_named[slot] = true;
    });
  }
}

bool BoundTable::Entry::matches(const BufferRange& range) const {
  return is_bound && address == range.buffer.get() && offset == range.offset && size == range.size && !is_stale();
}

bool BoundTable::matches(BindingTable table) const {
  return std::ranges::all_of(entries_, [&](const Entry& entry) { return entry.matches(entry_of(table, entry.slot)); });
}

bool BoundTable::is_stale() const { return std::ranges::any_of(entries_, &Entry::is_stale); }

std::vector<bool> BoundTable::update(BindingTable table) {
  std::vector<bool> changed(table.size());
  for (Entry& entry : entries_) {
    const BufferRange& range = entry_of(table, entry.slot);
    if (entry.matches(range)) continue;
    changed[entry.slot] = true;
    entry = {entry.slot, true, range.buffer.get(), range.buffer, range.offset, range.size};
  }
  return changed;
}

}  // namespace pumice::hal
