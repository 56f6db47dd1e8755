// Spreading slow, one-off work such as building pipelines or packing weights over short-lived threads.
#pragma once

#include <cstddef>
#include <functional>

namespace pumice {

/// The cores that this process may use, by its affinity and its container's quota.
int available_cores();

/// Calls `task` for each index below `count`, and rethrows the first exception once all threads have stopped.
void run_in_parallel(size_t count, const std::function<void(size_t)>& task);

/// Runs `own` on this thread and `beside` on another. If `own` throws, `beside` is cancelled and waited for.
void run_side_by_side(const std::function<void()>& own, const std::function<void()>& beside);

}  // namespace pumice
