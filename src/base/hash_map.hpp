// Hash tables for what has an entry for each node of a graph. They are flat: with an allocation for each entry, a long
// graph spends its load waiting for memory.
#pragma once

#include <ankerl/unordered_dense.h>

namespace pumice {

/// References to entries survive the adding of more.
template <typename Key, typename Mapped>
using HashMap = ankerl::unordered_dense::segmented_map<Key, Mapped>;

template <typename Key>
using HashSet = ankerl::unordered_dense::set<Key>;

}  // namespace pumice
