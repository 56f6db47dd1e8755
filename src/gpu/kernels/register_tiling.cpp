// How the register product is cut up, and the choice of that from its sizes and the device's.
#include "gpu/kernels/register_tiling.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace pumice::gpu {
namespace {

constexpr std::array kNeither{false, false};
constexpr std::array kLeft{true, false};
constexpr std::array kRight{false, true};
constexpr std::array kBoth{true, true};

// {units down, across; workers down, across, deep}, what is staged, steps, ahead.
constexpr auto kStagedTilings = std::to_array<RegisterTiling>({
    {{4, 3, 2, 4, 1}, kBoth, 1, 1},
    {{4, 3, 1, 4, 1}, kLeft, 2, 2},
    {{4, 2, 1, 4, 1}, kLeft, 4, 4},
    {{4, 2, 1, 4, 1}, kLeft, 2, 2},
    {{3, 2, 1, 4, 1}, kLeft, 4, 4},
    {{2, 4, 4, 1, 1}, kRight, 2, 2},
    {{4, 4, 1, 4, 1}, kLeft, 2, 1},
});

// Their workers along the depth and their steps are fitted to the product.
constexpr auto kDirectShapes = std::to_array<ProductShape>({
    {1, 1, 1, 1},
    {1, 2, 1, 1},
    {2, 2, 1, 1},
    {2, 3, 1, 1},
    {2, 3, 2, 1},
    {2, 2, 2, 2},
});

int epilogue_cost(const plan::Step& step) {
  int cost = 0;
  for (const plan::Instruction& instruction : step.body) {
    const auto* apply = instruction.as<plan::body::Apply>();
    cost += apply ? info(apply->op).cost : 1;
  }
  return cost;
}

class Ranking {
 public:
  Ranking(const Job& job, const GemmSizes& sizes) : job_(job), sizes_(sizes) {}

  std::vector<RegisterTiling> run() && {
    for (RegisterTiling tiling : kStagedTilings) {
      if (count_steps(1) < tiling.steps) tiling.steps = tiling.ahead = 1;
      consider(tiling);
    }
    for (ProductShape shape : kDirectShapes) {
      for (shape.workers_deep = 1; shape.workers_deep <= count_steps(1); shape.workers_deep *= 2) {
        // As few rounds as the registers allow, and no more steps than those need.
        const int64_t steps = count_steps(shape.workers_deep);
        const int units = shape.units_down * shape.units_across;
        const int most = job_.target.is_emulated ? 1 : (20 - units) / (shape.units_down + shape.units_across);
        const auto each = static_cast<int>(ceil_div(steps, ceil_div(steps, most)));
        consider({shape, kNeither, each, each});
      }
    }
    return best_first(std::move(ranked_));
  }

 private:
  int64_t count_steps(int workers) const {
    return std::max<int64_t>(1, ceil_div(sizes_.depth, layout_.members * chunk_size(true) * workers));
  }

  void consider(RegisterTiling tiling) {
    const Target& target = job_.target;
    const ProductShape& product = tiling.product;
    const int units = product.units_down * product.units_across;
    const int threads = product.workers() * target.subgroup_size;
    if (threads > std::min(512, target.max_group_threads) ||
        16 * tiling.shared_length(layout_, true) > target.shared_memory_bytes) {
      return;
    }
    if (target.is_emulated && units * tiling.steps > 1) return;  // which would take seconds to build
    constexpr int kMaxUnrolledCost = 1000;
    tiling.rolls_epilogue = product.workers_deep == 1 && product.units_down > 1 &&
                            units * layout_.lines() * layout_.items() * epilogue_cost_ > kMaxUnrolledCost &&
                            units * layout_.lines() * layout_.items() > 16;
    ranked_.emplace_back(estimate_cycles(tiling), tiling);
  }

  // A core's time blends the work of all its groups with the latency of each round of as many as fit on it at once. The
  // constants are cycles, fitted to timings of whole networks on Hopper GPUs.
  double estimate_cycles(const RegisterTiling& tiling) const {
    const ProductShape& product = tiling.product;
    const double rows = tiling.tile(layout_, 0).outer;
    const double columns = tiling.tile(layout_, 1).outer;
    const double depth = tiling.depth(layout_);
    const double workers = product.workers();
    const auto parts = [](int64_t size, double part) { return std::ceil(static_cast<double>(size) / part); };
    const double tiles = static_cast<double>(sizes_.batch) * parts(sizes_.rows, rows) * parts(sizes_.columns, columns);
    const double groups_per_core = std::ceil(tiles / job_.target.cores);
    const double slabs = parts(sizes_.depth, depth);

    double step = 4.0 * product.units_down * product.units_across;  // in instructions of one worker
    double registers = 60 + 2 * step;
    double bytes_per_slab = 0;  // through the first-level cache
    for (const int side : {0, 1}) {
      const double lines = side == 0 ? rows : columns;
      const int readers = side == 0 ? product.workers_across : product.workers_down;
      const bool is_staged = tiling.is_staged.at(side);
      const double loads = lines * product.workers_deep * (is_staged ? 1 : readers) / (8 * workers);
      step += loads * (side == 0 && sizes_.gathers ? 42 : 16);
      registers += 4 * loads * (is_staged ? tiling.steps : tiling.ahead);
      bytes_per_slab += 2 * lines * depth * (readers + (is_staged ? 2 : 0));
    }
    const double epilogue = rows * columns / (32 * workers) * (0.6 * epilogue_cost_ + 0.5 * product.workers_deep);
    const double instructions = slabs * tiling.steps * step + epilogue;
    const double work = slabs * (rows * columns * depth / 1500 + (rows + columns) * depth / 84 + bytes_per_slab / 246) +
                        instructions * workers / 30 + rows * columns / 2.5;
    const double latency = 2.2 * instructions + slabs * 675 * tiling.steps / tiling.ahead;
    const double resident = std::max(1.0, std::floor(2048 / std::min(255.0, registers) / workers));
    return 2.4 * (tiling.steps * step + epilogue) +
           std::hypot(groups_per_core * work, std::ceil(groups_per_core / resident) * latency);
  }

  const Job& job_;
  const GemmSizes& sizes_;
  const FragmentLayout& layout_ = *job_.fragment_layout;
  const int epilogue_cost_ = epilogue_cost(job_.step);
  std::vector<std::pair<double, RegisterTiling>> ranked_;
};

}  // namespace

TileShape RegisterTiling::tile(const FragmentLayout& layout, int side) const {
  const int units =
      side == 0 ? product.units_down * product.workers_down : product.units_across * product.workers_across;
  return {units * layout.size, depth(layout), true, true, layout.members};
}

int RegisterTiling::run(const FragmentLayout& layout) const {
  return longest_run(product.units_across * layout.items(), product.workers_deep > 1 ? 4 : 8);
}

int RegisterTiling::shared_length(const FragmentLayout& layout, bool has_several_slabs) const {
  const int sums = tile(layout, 0).outer * tile(layout, 1).outer * product.workers_deep;
  return std::max(stage_length(layout) * (has_several_slabs ? 2 : 1),
                  product.workers_deep > 1 ? sums / run(layout) : 0);
}

std::string RegisterTiling::describe(const FragmentLayout& layout) const {
  return fmt::format("registers {}x{}x{} by {}x{}x{} {}{} a{}", tile(layout, 0).outer, tile(layout, 1).outer,
                     depth(layout), product.workers_down, product.workers_across, product.workers_deep,
                     is_staged[0] ? 's' : 'd', is_staged[1] ? 's' : 'd', ahead);
}

std::vector<RegisterTiling> rank_register_tilings(const Job& job, const GemmSizes& sizes) {
  return Ranking(job, sizes).run();
}

}  // namespace pumice::gpu
