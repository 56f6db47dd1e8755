// Reducing across the threads that share a row.
#pragma once

#include "gpu/kernels/context.hpp"

namespace pumice::gpu {

/// The threads that share a row: `size` lanes, `stride` threads apart in their workgroup. Both are powers of two.
struct LaneGroup {
  int size = 1;
  int stride = 1;
};

/// The most that each of a workgroup's `threads` can hold, in a kernel whose lanes meet in subgroups.
int most_registers(const Target& target, int threads);

/// Combines a value from each lane of a lane group, and gives all of them the total, with the same bits unless
/// `combine` is relaxed. It may hold barriers, so every thread of the workgroup must call it.
Expr reduce_across(Context& context, LaneGroup lane_group, Expr value, const std::function<Expr(Expr, Expr)>& combine);
/// The same for several values of one type, which share the barriers.
Exprs reduce_each_across(Context& context, LaneGroup lane_group, Exprs values,
                         const std::function<Expr(Expr, Expr)>& combine);

}  // namespace pumice::gpu
