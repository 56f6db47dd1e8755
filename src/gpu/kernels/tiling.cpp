// Choosing how a GEMM is cut up, from its sizes and the device's.
#include "gpu/kernels/tiling.hpp"

#include <algorithm>
#include <cmath>

#include "base/check.hpp"

namespace pumice::gpu {
namespace {

// {units down, across; subtiles down, across; K slices}, K units, stages, in flight. They are the best few of some 60
// that were timed on Hopper GPUs, over the GEMMs of common networks. `TilingFitter` adapts them to other GPUs.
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

// A unit of these is two chunks deep.
constexpr auto kScaledTilings = std::to_array<Tiling>({
    {{2, 2, 8, 16, 1}, 2, 2, 1},
    {{4, 1, 8, 16, 1}, 4, 1, 1},
    {{2, 1, 8, 16, 1}, 4, 1, 1},
    {{1, 1, 16, 16, 1}, 4, 2, 1},
    {{1, 1, 8, 8, 4}, 8, 1, 2},
    {{1, 1, 8, 8, 1}, 2, 1, 1},
    {{1, 1, 4, 4, 4}, 4, 1, 2},
});

// What a tiling takes of a core.
class Footprint {
 public:
  Footprint(const Tiling& tiling, const GemmSizes& sizes, const Engine& engine, const Target& target)
      : tiling_(tiling), sizes_(sizes), engine_(engine), architecture_(target.architecture) {}

  // A device that stands in for another has subgroups of its own size, but gets the other's tiles.
  int subtile_threads() const { return engine_.cooperative() ? architecture_.subgroup_size : 1; }
  int threads() const { return partition_.subtiles() * subtile_threads(); }

  int shared_bytes() const {
    const auto longest = [&](int outer) { return longest_tile(outer, tiling_.tile_k(engine_), engine_.format); };
    const int operands = tiling_.stages * (longest(partition_.rows(engine_)) + longest(partition_.columns(engine_)));
    return 16 * std::max(operands, tiling_.spill_length(engine_, sizes_.is_exact && !engine_.sums_integers())) +
           4 * tiling_.stages * tiling_.scales(engine_);
  }

  // Of a thread. Those for its loads in flight come with an address for each chunk, or several for a window.
  int loading_registers() const {
    const auto chunks = [&](int outer) {
      return ceil_div(outer * tiling_.tile_k(engine_), engine_.format.per_chunk() * threads());
    };
    const int left = chunks(partition_.rows(engine_));
    const int right = chunks(partition_.columns(engine_));
    const int left_loads = sizes_.gathers_singly ? engine_.format.per_chunk() : 1;
    return (left + right) * (4 * tiling_.in_flight + 1) + (sizes_.gathers ? 3 * left + 2 * (left_loads - 1) : 0);
  }

  int multiplying_registers() const {
    const auto [m, n, k] = engine_.unit;
    const int bands = partition_.units_down + (engine_.cooperative() && engine_.sums_columns() ? 1 : 0);
    const int sums = bands * partition_.units_across * m * n / subtile_threads();
    // A plain thread holds all its columns, and takes its rows one by one.
    const int lines = partition_.units_across * n + (engine_.cooperative() ? m : 1);
    int copies = engine_.cooperative() ? architecture_.fragment_operand_copies : 1;
    if (!engine_.cooperative() && engine_.format.dtype == DType::kF16) copies = 3;  // a compiler may also widen them
    const int operands = lines * k * copies / engine_.format.per_word() / subtile_threads();
    // Exact sums of floats are also kept as integers. Intel's compiler holds a sum before and after
    // each step, and needs room to put an operand together.
    const bool has_totals = sizes_.is_exact && !engine_.sums_integers();
    const bool copies_sums = engine_.cooperative() && !architecture_.has_spare_registers();
    // Minima also take registers on their way to the tile.
    const int scales = engine_.format.has_scales() ? (lines + n) * (engine_.format.has_minima ? 3 : 1) : 0;
    return sums * (has_totals ? 2 : 1) + (copies_sums ? sums + operands / 2 : 0) + operands + scales;
  }

  int registers() const { return kOtherRegisters + loading_registers() + multiplying_registers(); }

  // Whether shared memory leaves room for two subgroups on each SIMD unit.
  bool fills_core() const {
    const int subgroups = ceil_div(threads(), architecture_.subgroup_size);
    return architecture_.shared_bytes_per_core / shared_bytes() * subgroups >= 2 * architecture_.simd_units_per_core;
  }

 private:
  static constexpr int kOtherRegisters = 24;  // for indices, and what compilers keep beyond the least that they could

  const Tiling& tiling_;
  const TilePartition& partition_ = tiling_.partition;
  const GemmSizes& sizes_;
  const Engine& engine_;
  const GpuArchitecture& architecture_;
};

// Shrinks a tiling until it fits the architecture, giving up first what costs the least.
class TilingFitter {
 public:
  TilingFitter(const GemmSizes& sizes, const Engine& engine, const Target& target)
      : sizes_(sizes), engine_(engine), target_(target) {}

  std::optional<Tiling> fit(Tiling tiling) const {
    if (engine_.cooperative()) tiling.partition.units_down *= std::max(1, engine_.unit.n / engine_.unit.m);
    while (footprint(tiling).registers() > target_.architecture.registers_per_thread) {
      if (!save_registers(tiling)) return std::nullopt;
    }
    tiling.keeps_results = can_keep_results(tiling);
    while (!footprint(tiling).fills_core() && !target_.is_emulated) {
      if (!save_shared_memory(tiling)) return std::nullopt;
    }
    tiling.partition.pairs_rows =
        !engine_.cooperative() && tiling.partition.k_slices == 1 && tiling.partition.subtiles_down % 2 == 0;
    return is_usable(tiling) ? std::optional(tiling) : std::nullopt;
  }

 private:
  Footprint footprint(const Tiling& tiling) const { return {tiling, sizes_, engine_, target_}; }

  // A core should have room for two workgroups, so that one works while the other waits at a barrier.
  int most_threads() const {
    const GpuArchitecture& architecture = target_.architecture;
    return std::min(std::max(256, architecture.registers_per_core / (2 * architecture.registers_per_thread)),
                    target_.max_workgroup_threads);
  }

  bool can_keep_results(const Tiling& tiling) const {
    const TilePartition& partition = tiling.partition;
    if (engine_.cooperative() || partition.k_slices > 1) return false;
    const int results = partition.rows(engine_) * partition.columns(engine_) / partition.subtiles();
    return results <= kMaxUnrolledResults || results * sizes_.epilogue_cost <= kMaxUnrolledCost;
  }

  // A line of a K tile keeps at least 32 bytes, the least that memory moves.
  bool halve_k(Tiling& tiling) const {
    const bool can = tiling.k_units % (2 * tiling.partition.k_slices) == 0 &&
                     tiling.tile_k(engine_) >= 4 * engine_.format.per_chunk();
    if (can) tiling.k_units /= 2;
    return can;
  }

  // Halves each subtile. The tile keeps its size if it can have twice the subtiles.
  bool halve_subtiles(Tiling& tiling) const {
    TilePartition& partition = tiling.partition;
    const bool is_tall = partition.units_down * engine_.unit.m > partition.units_across * engine_.unit.n;
    const bool cuts_down = partition.units_down % 2 == 0 && (is_tall || partition.units_across % 2 != 0);
    int& units = cuts_down ? partition.units_down : partition.units_across;
    if (units % 2 != 0) return false;
    units /= 2;
    if (2 * footprint(tiling).threads() <= most_threads())
      (cuts_down ? partition.subtiles_down : partition.subtiles_across) *= 2;
    return true;
  }

  bool save_registers(Tiling& tiling) const {
    const Footprint used = footprint(tiling);
    if (2 * used.loading_registers() <= used.multiplying_registers() && halve_subtiles(tiling)) return true;
    if (tiling.in_flight == 1) return halve_k(tiling) || halve_subtiles(tiling);
    --tiling.in_flight;
    return true;
  }

  bool save_shared_memory(Tiling& tiling) const { return std::exchange(tiling.stages, 1) > 1 || halve_k(tiling); }

  bool is_usable(const Tiling& tiling) const {
    // More fragments than this leave no registers for a window's addresses, and take an emulator seconds to build.
    constexpr int kFewUnits = 4;
    const int units = tiling.partition.units_down * tiling.partition.units_across * engine_.unit.m / engine_.unit.n;
    if (sizes_.gathers && units > kFewUnits) return false;
    if (sizes_.is_exact && !engine_.sums_integers() && units > (engine_.cooperative() ? kFewUnits : 1)) return false;
    if (target_.is_emulated && engine_.cooperative() && units * tiling.in_flight > kFewUnits) return false;
    return tiling.threads(engine_) <= target_.max_workgroup_threads &&
           footprint(tiling).shared_bytes() <= target_.shared_memory_bytes;
  }

  const GemmSizes& sizes_;
  const Engine& engine_;
  const Target& target_;
};

std::span<const Tiling> tilings_for(const Engine& engine) {
  if (engine.cooperative()) return kCooperativeTilings;
  return engine.format.has_scales() ? std::span<const Tiling>(kScaledTilings) : kPlainTilings;
}

// The cost model's constants, for one core, fitted to the same timings as the tables.
constexpr double kShareOfPeakRate = 0.78;
constexpr double kSharedBytesPerCycle = 355;  // most reads are broadcast to several threads
constexpr double kLoadedBytesPerCycle = 59;
constexpr double kResultsPerCycle = 6.2;
constexpr double kStartCycles = 320;
constexpr double kLoadCycles = 265;
constexpr double kBarrierCycles = 63;
constexpr double kCyclesPerOwnResult = 75;
constexpr double kSecondLaunchCycles = 6400;
constexpr double kSplitResultsPerCycle = 2.5;
constexpr double kRegistersBesideSums = 56;

}  // namespace

int Tiling::spill_length(const Engine& engine, bool at_once) const {
  if (at_once) return partition.spill_length(engine, partition.units_down);
  return keeps_results ? 0 : partition.spill_length(engine, 1);
}

int Tiling::scales(const Engine& engine) const {
  return TileShape{partition.rows(engine) + partition.columns(engine), tile_k(engine), true, engine.format}.scales();
}

// A core's time is the work of all its workgroups, plus the latency of each round of as many as fit on it at once.
double estimate_cycles(const Tiling& tiling, const GemmSizes& sizes, const Engine& engine, const Target& target) {
  const GpuArchitecture& architecture = target.architecture;
  const TilePartition& partition = tiling.partition;
  const double rows = partition.rows(engine);
  const double columns = partition.columns(engine);
  const double tile_k = tiling.tile_k(engine);
  const double threads = tiling.threads(engine);
  const auto parts = [](int64_t size, double part) { return std::ceil(static_cast<double>(size) / part); };
  const double tiles =
      static_cast<double>(sizes.batch * sizes.siblings) * parts(sizes.rows, rows) * parts(sizes.columns, columns);
  const double workgroups_per_core = std::ceil(tiles * tiling.splits / target.cores);
  if (tiling.splits > 1 && 3 * tiles > 2 * target.cores) return INFINITY;  // the cores are busy enough
  const double k_tiles = parts(sizes.k_extent, tile_k * tiling.splits);

  const double element_bytes = 4.0 / engine.format.per_word();
  const double loaded_bytes = (rows + columns) * tile_k * element_bytes;
  const double reread_bytes = (rows * partition.subtiles_across + columns * partition.subtiles_down) * tile_k *
                              (engine.cooperative() ? element_bytes : element_bytes / 2);
  const double sums = rows * columns * partition.k_slices;
  const double multiplying = rows * columns * tile_k / (kShareOfPeakRate * engine.multiply_adds_per_cycle(target));
  const double work =
      k_tiles * (multiplying + reread_bytes / kSharedBytesPerCycle + loaded_bytes / kLoadedBytesPerCycle) +
      sums / kResultsPerCycle;
  const double latency = kStartCycles +
                         k_tiles * (kLoadCycles / tiling.in_flight + kBarrierCycles * (3 - tiling.stages)) +
                         kCyclesPerOwnResult * rows * columns / threads;

  const double registers = kRegistersBesideSums * threads + sums + loaded_bytes * tiling.in_flight / 4;
  const double resident =
      std::max(1.0, std::floor(std::min(architecture.registers_per_core / registers,
                                        architecture.shared_bytes_per_core / (loaded_bytes * tiling.stages))));
  const double second_launch = kSecondLaunchCycles + workgroups_per_core * rows * columns / kSplitResultsPerCycle;
  return workgroups_per_core * work + std::ceil(workgroups_per_core / resident) * latency +
         (tiling.splits > 1 ? second_launch : 0);
}

std::vector<Tiling> rank_tilings(const GemmSizes& sizes, const Engine& engine, const Target& target) {
  const TilingFitter fitter(sizes, engine, target);
  std::vector<std::pair<double, Tiling>> ranked;
  for (const Tiling& ideal : tilings_for(engine)) {
    std::optional<Tiling> tiling = fitter.fit(ideal);
    if (!tiling || std::ranges::count(ranked, *tiling, &std::pair<double, Tiling>::second) > 0) continue;
    for (; tiling->splits <= sizes.max_splits; tiling->splits *= 2)
      ranked.emplace_back(estimate_cycles(*tiling, sizes, engine, target), *tiling);
  }
  require<UnsupportedError>(!ranked.empty(), "the device's workgroups are too small for a matmul");
  return best_first(std::move(ranked));
}

std::string describe(const Tiling& tiling, const Engine& engine) {
  const TilePartition& partition = tiling.partition;
  return fmt::format("{} {}x{}x{} by {}x{}x{} s{} f{} /{}", engine.name(), partition.rows(engine),
                     partition.columns(engine), tiling.tile_k(engine), partition.subtiles_down,
                     partition.subtiles_across, partition.k_slices, tiling.stages, tiling.in_flight, tiling.splits);
}

}  // namespace pumice::gpu
