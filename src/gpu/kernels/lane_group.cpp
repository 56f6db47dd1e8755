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
  return reduce_each_across(context, lane_group, {value}, combine)[0];
}

Exprs reduce_each_across(Context& context, LaneGroup lane_group, Exprs values,
                         const std::function<Expr(Expr, Expr)>& combine) {
  Kernel& k = context.k;
  const Type type = values[0].type();
  const int end = lane_group.stride * lane_group.size;
  const int subgroup = context.job.target.subgroup_size;
  int distance = lane_group.stride;
  if (!is_64_bit(type) && k.threads() % subgroup == 0) {  // shuffling wider values is a feature of its own
    for (; distance < std::min(end, subgroup); distance *= 2) {
      for (Expr& value : values) value = combine(value, shuffle_xor(value, distance));
    }
  }
  while (distance < end) {
    const int count = std::min(kFanIn / static_cast<int>(std::min<size_t>(values.size(), 4)), end / distance);
    const Memory exchange = context.exchange(type, static_cast<int>(values.size()));
    for (int place = 0; const Expr value : values) exchange.store(place++ * k.threads() + k.thread(), value);
    k.barrier();
    for (Expr first = k.thread() & ~((count - 1) * distance); Expr& value : values) {
      value = exchange[first];
      for (int i = 1; i < count; ++i) value = combine(value, exchange[first + i * distance]);
      first = first + k.threads();
    }
    k.barrier();
    distance *= count;
  }
  return values;
}

}  // namespace pumice::gpu
