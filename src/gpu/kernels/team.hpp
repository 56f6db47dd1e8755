// Reducing across the threads that share a row.
#pragma once

#include "gpu/kernels/context.hpp"

namespace pumice::gpu {

/// `size` threads of a group, `stride` apart. Both are powers of two.
struct Team {
  int size = 1;
  int stride = 1;
};

/// Combines a value from each thread of a team, and gives all of them the same total. The whole group must get here.
Expr reduce_across(Context& context, Team team, Expr value, const std::function<Expr(Expr, Expr)>& combine);

}  // namespace pumice::gpu
