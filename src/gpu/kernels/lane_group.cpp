// Reducing across the threads that share a row.
#include "gpu/kernels/lane_group.hpp"

#include <algorithm>

namespace pumice::gpu {
namespace {

// Each round through shared memory combines this many values, which is cheaper than more barriers.
constexpr int kFanIn = 16;

}  // namespace

int most_registers(const Target& target, int threads) {
  const GpuArchitecture& architecture = target.architecture;
  return std::min({architecture.registers_per_thread, architecture.registers_per_subgroup / architecture.subgroup_size,
                   architecture.registers_per_core / threads});
}

Expr reduce_across(Context& context, LaneGroup lane_group, Expr value, const std::function<Expr(Expr, Expr)>& combine) {
  Kernel& k = context.k;
  const int end = lane_group.stride * lane_group.size;
  const int subgroup = context.job.target.subgroup_size;
  int distance = lane_group.stride;
  if (!is_64_bit(value.type()) && k.threads() % subgroup == 0) {  // shuffling wider values is a feature of its own
    for (; distance < std::min(end, subgroup); distance *= 2) value = combine(value, shuffle_xor(value, distance));
  }
  while (distance < end) {
    const int count = std::min(kFanIn, end / distance);
    const Memory exchange = context.exchange(value.type());
    exchange.store(k.thread(), value);
    k.barrier();
    const Expr first = k.thread() & ~((count - 1) * distance);
    value = exchange[first];
    for (int i = 1; i < count; ++i) value = combine(value, exchange[first + i * distance]);
    k.barrier();
    distance *= count;
  }
  return value;
}

}  // namespace pumice::gpu
