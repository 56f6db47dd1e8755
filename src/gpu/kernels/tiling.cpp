// Choosing how a matrix product is cut up, from its sizes and the device's.
#include "gpu/kernels/tiling.hpp"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "base/check.hpp"

namespace pumice::gpu {
namespace {

// {units down, across; workers down, across, deep}, units deep, stages, in flight
constexpr auto kCooperativeTilings = std::to_array<Tiling>({
    {{4, 4, 2, 2, 1}, 4, 1, 1},
{{2, 2, 2, 2, 1}, 4, 1, 1},
{{1, 2, 2, 2, 1}, 4, 2, 2},
    {{2, 2, 4, 2, 1}, 4, 1, 1},
    {{2, 2, 2, 2, 1}, 4, 2, 2},
    {{2, 2, 2, 2, 1}, 2, 2, 2},
    {{2, 1, 2, 2, 1}, 2, 2, 2},
    {{2, 2, 2, 1, 4}, 8, 1, 2},
    {{1, 2, 2, 1, 4}, 8, 2, 3},
    {{1, 1, 2, 2, 1}, 2, 2, 2},
    {{1, 1, 1, 1, 8}, 16, 2, 3},
    {{1, 1, 1, 1, 1}, 2, 1, 1},
});

constexpr auto kPlainTilings = std::to_array<Tiling>({
    {{2, 2, 16, 16, 1}, 4, 2, 1},
    {{2, 2, 8, 8, 1}, 4, 1, 1},
    {{1, 1, 16, 16, 1}, 8, 2, 1},
    {{1, 1, 8, 8, 4}, 16, 1, 2},
    {{1, 1, 8, 8, 1}, 4, 1, 1},
    {{1, 1, 1, 8, 16}, 32, 1, 2},
    {{1, 1, 4, 4, 4}, 8, 1, 2},
});

int shared_bytes(const Tiling& tiling, const Engine& engine) {
  const auto either_way = [&](int outer) {
    return std::max(TileShape{outer, tiling.depth(engine), true, engine.cooperative}.length(),
                    TileShape{outer, tiling.depth(engine), false, engine.cooperative}.length());
  };
  const int operands =
      tiling.stages * (either_way(tiling.product.rows(engine)) + either_way(tiling.product.columns(engine)));
  return 16 * std::max(operands, tiling.product.spill_length(engine, 1));
}

double estimate_cycles(const Tiling& tiling, const GemmSizes& sizes, const Engine& engine, const Target& target) {
  const ProductShape& product = tiling.product;
  const double rows = product.rows(engine);
  const double columns = product.columns(engine);
  const double depth = tiling.depth(engine);
  const auto parts = [](int64_t size, double part) { return std::ceil(static_cast<double>(size) / part); };
  const double groups =
      static_cast<double>(sizes.batch) * parts(sizes.rows, rows) * parts(sizes.columns, columns) * tiling.splits;
  const double slabs = parts(sizes.depth, depth * tiling.splits);
  const double bytes = engine.cooperative ? 2 : 4;
  const double loaded = (rows + columns) * depth * bytes;
  const double reread =
      (rows * product.workers_across + columns * product.workers_down) * depth * bytes / (engine.cooperative ? 1 : 4);
  const double busy =
      std::max({rows * columns * depth / (engine.cooperative ? 1300 : 100), (loaded + reread) / 100, loaded / 40});
  const double spill = rows * columns * (product.workers_deep + 2) / 16;
  const double per_core = std::ceil(groups / target.cores);
  const double alone = 1500 + slabs * (std::max(busy, 800.0 / tiling.in_flight) + 60) + spill;
  return alone + (per_core - 1) * (slabs * busy + spill) + (tiling.splits > 1 ? 6000 : 0);
}

}  // namespace

Tiling choose_tiling(const GemmSizes& sizes, const Engine& engine, const Target& target) {
  if (const char* forced = std::getenv("SWEEP_GEMM")) {
    Tiling t;
    ProductShape& p = t.product;
    std::sscanf(forced, "%d %d %d %d %d %d %d %d %d", &p.units_down, &p.units_across, &p.workers_down,
                &p.workers_across, &p.workers_deep, &t.units_deep, &t.stages, &t.in_flight, &t.splits);
    if (shared_bytes(t, engine) <= target.shared_memory_bytes &&
        (t.splits == 1 || sizes.batch * sizes.rows * sizes.columns < 1000000))
      return t;
  }
  std::optional<Tiling> best;
  double best_cycles = INFINITY;
  for (Tiling tiling : engine.cooperative ? std::span<const Tiling>(kCooperativeTilings) : kPlainTilings) {
    if (tiling.threads(engine) > target.max_group_threads || shared_bytes(tiling, engine) > target.shared_memory_bytes)
      continue;
    for (; tiling.splits <= 64; tiling.splits *= 2) {
      const double cycles = estimate_cycles(tiling, sizes, engine, target);
      if (cycles >= best_cycles) continue;
      best = tiling;
      best_cycles = cycles;
    }
  }
  if (!best) fail<UnsupportedError>("the device's groups are too small for a matrix product");
  return *best;
}

std::string describe(const Tiling& tiling, const Engine& engine) {
  const ProductShape& product = tiling.product;
  return fmt::format("{} {}x{}x{} by {}x{}x{} s{} f{} /{}", engine.cooperative ? "cooperative" : "plain",
                     product.rows(engine), product.columns(engine), tiling.depth(engine), product.workers_down,
                     product.workers_across, product.workers_deep, tiling.stages, tiling.in_flight, tiling.splits);
}

}  // namespace pumice::gpu
