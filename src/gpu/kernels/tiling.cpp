// Choosing how a GEMM is cut up, from its sizes and the device's.
#include "gpu/kernels/tiling.hpp"

#include <algorithm>
#include <cmath>

#include "base/check.hpp"

namespace pumice::gpu {
namespace {

// {units down, across; subtiles down, across; K slices}, K units, stages, in flight. They are the best few of some 60
// that were timed on Hopper GPUs, over the GEMMs of common networks.
constexpr auto kCooperativeTilings = std::to_array<Tiling>({
    {{4, 4, 2, 2, 1}, 4, 1, 1},
    {{4, 3, 2, 2, 1}, 4, 1, 1},
    {{4, 3, 2, 4, 1}, 4, 1, 1},
    {{2, 3, 2, 2, 1}, 4, 1, 1},
    {{2, 2, 4, 2, 1}, 4, 1, 1},
    {{2, 2, 2, 2, 1}, 4, 1, 1},
    {{2, 2, 2, 2, 1}, 2, 2, 2},
    {{1, 2, 2, 1, 4}, 8, 2, 4},
    {{2, 2, 1, 1, 4}, 8, 2, 4},
    {{1, 1, 2, 2, 1}, 4, 2, 2},
    {{1, 1, 2, 2, 1}, 2, 2, 1},
    {{1, 2, 1, 1, 8}, 16, 1, 3},
    {{1, 1, 1, 1, 8}, 16, 2, 3},
    {{1, 1, 1, 1, 1}, 2, 1, 1},
});

constexpr auto kPlainTilings = std::to_array<Tiling>({
    {{2, 2, 16, 16, 1}, 8, 1, 1},
    {{4, 2, 8, 16, 1}, 4, 2, 1},
    {{2, 2, 8, 16, 1}, 4, 2, 1},
    {{2, 2, 8, 8, 1}, 4, 1, 1},
    {{1, 1, 16, 16, 1}, 8, 2, 1},
    {{1, 1, 8, 8, 4}, 16, 1, 2},
    {{1, 1, 8, 8, 1}, 4, 1, 1},
    {{1, 1, 1, 8, 16}, 32, 1, 2},
    {{1, 1, 4, 4, 4}, 8, 1, 2},
});

int shared_bytes(const Tiling& tiling, const Engine& engine, int bands) {
  const auto longest = [&](int outer) { return longest_tile(outer, tiling.tile_k(engine), engine.cooperative); };
  const int operands =
      tiling.stages * (longest(tiling.partition.rows(engine)) + longest(tiling.partition.columns(engine)));
  return 16 * std::max(operands, tiling.partition.spill_length(engine, bands));
}

bool is_usable(const Tiling& tiling, const GemmSizes& sizes, const Engine& engine, const Target& target) {
  // More fragments than this leave no registers for a window's addresses, and take an emulator seconds to build.
  constexpr int kFewUnits = 4;
  const int units = tiling.partition.units_down * tiling.partition.units_across;
  if (sizes.gathers && units > kFewUnits) return false;
  if (sizes.is_exact && units > (engine.cooperative ? kFewUnits : 1)) return false;
  if (target.is_emulated && engine.cooperative && units * tiling.in_flight > kFewUnits) return false;
  return tiling.threads(engine) <= target.max_workgroup_threads &&
         shared_bytes(tiling, engine, sizes.is_exact ? tiling.partition.units_down : 1) <= target.shared_memory_bytes;
}

}  // namespace

// A core's time is the work of all its workgroups, plus the latency of each round of as many as fit on it at once. The
// constants are cycles and rates per cycle, fitted to the same timings as the table.
double estimate_cycles(const Tiling& tiling, const GemmSizes& sizes, const Engine& engine, const Target& target) {
  const TilePartition& partition = tiling.partition;
  const double rows = partition.rows(engine);
  const double columns = partition.columns(engine);
  const double tile_k = tiling.tile_k(engine);
  const double threads = tiling.threads(engine);
  const auto parts = [](int64_t size, double part) { return std::ceil(static_cast<double>(size) / part); };
  const double tiles = static_cast<double>(sizes.batch) * parts(sizes.rows, rows) * parts(sizes.columns, columns);
  const double workgroups_per_core = std::ceil(tiles * tiling.splits / target.cores);
  if (tiling.splits > 1 && 3 * tiles > 2 * target.cores) return INFINITY;  // the cores are busy enough
  const double k_tiles = parts(sizes.k_extent, tile_k * tiling.splits);

  const double loaded_bytes = (rows + columns) * tile_k * (engine.cooperative ? 2 : 4);
  const double reread_bytes = (rows * partition.subtiles_across + columns * partition.subtiles_down) * tile_k * 2;
  const double sums = rows * columns * partition.k_slices;
  const double multiply_adds_per_cycle = engine.cooperative ? 1200 : 100;
  const double work =
      k_tiles * (rows * columns * tile_k / multiply_adds_per_cycle + reread_bytes / 355 + loaded_bytes / 59) +
      sums / 6.2;
  const double latency =
      320 + k_tiles * (265.0 / tiling.in_flight + 63 * (3 - tiling.stages)) + 75 * rows * columns / threads;

  const double registers = 56 * threads + sums + loaded_bytes * tiling.in_flight / 4;
  const double resident =
      std::max(1.0, std::floor(std::min(65536 / registers, 180e3 / (loaded_bytes * tiling.stages))));
  const double second_launch = 6400 + workgroups_per_core * rows * columns / 2.5;
  return workgroups_per_core * work + std::ceil(workgroups_per_core / resident) * latency +
         (tiling.splits > 1 ? second_launch : 0);
}

std::vector<Tiling> rank_tilings(const GemmSizes& sizes, const Engine& engine, const Target& target) {
  std::vector<std::pair<double, Tiling>> ranked;
  for (Tiling tiling : engine.cooperative ? std::span<const Tiling>(kCooperativeTilings) : kPlainTilings) {
    for (; is_usable(tiling, sizes, engine, target) && tiling.splits <= sizes.max_splits; tiling.splits *= 2)
      ranked.emplace_back(estimate_cycles(tiling, sizes, engine, target), tiling);
  }
  require<UnsupportedError>(!ranked.empty(), "the device's workgroups are too small for a matmul");
  return best_first(std::move(ranked));
}

std::string describe(const Tiling& tiling, const Engine& engine) {
  const TilePartition& partition = tiling.partition;
  return fmt::format("{} {}x{}x{} by {}x{}x{} s{} f{} /{}", engine.cooperative ? "cooperative" : "plain",
                     partition.rows(engine), partition.columns(engine), tiling.tile_k(engine), partition.subtiles_down,
                     partition.subtiles_across, partition.k_slices, tiling.stages, tiling.in_flight, tiling.splits);
}

}  // namespace pumice::gpu
