// The one container for what is kept only while it is recently used.
#pragma once

#include <algorithm>
#include <cstddef>
#include <list>
#include <optional>
#include <utility>

namespace pumice {

/// Items in order of their last use, the latest first. A search is linear, which suits the dozens of items that a cache
/// here holds, and lets an item match by any rule. An item stays at its address. The owner does the locking.
template <typename Item>
class LruList {
 public:
  explicit LruList(size_t capacity) : capacity_(capacity) {}

  /// The latest item that `matches`, which this counts as a use of, or null.
  Item* find(const auto& matches) {
    const auto found = std::ranges::find_if(items_, matches);
    if (found == items_.end()) return nullptr;
    items_.splice(items_.begin(), items_, found);
    return &items_.front();
  }

  /// Removes and gives the latest item that `matches`.
  std::optional<Item> take(const auto& matches) {
    if (find(matches) == nullptr) return std::nullopt;
    std::optional<Item> item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

  /// Removes and gives the item that has been unused the longest, if another would not fit.
  std::optional<Item> take_oldest_if_full() {
    if (items_.size() < capacity_) return std::nullopt;
    std::optional<Item> item = std::move(items_.back());
    items_.pop_back();
    return item;
  }

  /// Drops the items beyond the capacity. Those for which `is_pinned` holds neither count nor go.
  Item& insert(Item item, const auto& is_pinned) {
    items_.push_front(std::move(item));
    size_t count = 0;
    erase_if([&](const Item& kept) { return !is_pinned(kept) && ++count > capacity_; });
    return items_.front();
  }
  Item& insert(Item item) {
    return insert(std::move(item), [](const Item&) { return false; });
  }

  /// Asks about each item once, from the latest on.
  void erase_if(const auto& is_dropped) { items_.remove_if(is_dropped); }
  void clear() { items_.clear(); }

  bool empty() const { return items_.empty(); }
  const Item& latest() const { return items_.front(); }
  auto begin() const { return items_.begin(); }
  auto end() const { return items_.end(); }

 private:
  size_t capacity_;
  std::list<Item> items_;
};

}  // namespace pumice
