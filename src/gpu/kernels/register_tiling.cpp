// How the register GEMM is cut up, and the choice of that from its sizes and the device's.
#include "gpu/kernels/register_tiling.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <span>

namespace pumice::gpu {
namespace {

constexpr std::array kNeither{false, false};
constexpr std::array kLeft{true, false};
constexpr std::array kRight{false, true};

// {units down, across; subtiles down, across; K slices}, what is staged, steps. They are the best few of some 300 that
// were timed on Hopper GPUs, over the GEMMs of common networks.
constexpr auto kStagedTilings = std::to_array<RegisterTiling>({
    {{4, 4, 1, 4, 1}, kLeft, 1},
    {{4, 3, 1, 4, 1}, kLeft, 2},
    {{6, 2, 1, 4, 1}, kLeft, 2},
    {{4, 2, 1, 4, 1}, kLeft, 2},
    {{3, 2, 1, 4, 1}, kLeft, 4},
    {{2, 2, 1, 4, 1}, kLeft, 2},
    {{3, 3, 1, 2, 2}, kLeft, 2},
    // These two fill a core with one workgroup.
    {{4, 2, 1, 8, 1}, kLeft, 4},
    {{3, 2, 1, 4, 2}, kLeft, 4},
    // These two are for few columns.
    {{3, 4, 4, 1, 1}, kRight, 1},
    {{2, 4, 4, 1, 1}, kRight, 2},
});

// For quantised weights, which each subgroup decodes for itself. So subtiles are tall, and only ever side by side. Few
// rows leave the time to reading the weights, which takes many subgroups with four steps' worth in flight each.
constexpr auto kQuantizedTilings = std::to_array<RegisterTiling>({
    {{1, 1, 1, 4, 2}, kLeft, 4, /*k_tiles_per_iteration=*/1},
    {{1, 1, 1, 2, 4}, kLeft, 4, /*k_tiles_per_iteration=*/1},
    {{2, 1, 1, 4, 1}, kLeft, 4, /*k_tiles_per_iteration=*/1},
    {{2, 1, 1, 4, 2}, kLeft, 4, /*k_tiles_per_iteration=*/1},
    {{4, 1, 1, 4, 1}, kLeft, 4},
    {{4, 1, 1, 8, 1}, kLeft, 4},
    {{4, 2, 1, 4, 1}, kLeft, 4},
    {{4, 2, 1, 8, 1}, kLeft, 4},
    {{8, 2, 1, 4, 1}, kLeft, 2},
    {{8, 2, 1, 8, 1}, kLeft, 2},
});

// An emulator takes minutes to build those, and seconds for any tiling of more than two units, so it gets these.
constexpr auto kSmallStagedTilings = std::to_array<RegisterTiling>({
    {{2, 1, 1, 2, 1}, kLeft},
    {{1, 2, 2, 1, 1}, kRight, 1, /*k_tiles_per_iteration=*/1},
});

// These stage nothing. Their K slices and steps are chosen for each GEMM.
constexpr int64_t kMostKSlices = 16;
constexpr auto kDirectShapes = std::to_array<TilePartition>({
    {1, 1, 1, 1},
    {1, 2, 1, 1},
    {2, 2, 1, 1},
    {2, 3, 1, 1},
    {2, 3, 2, 1},
    {2, 2, 2, 2},
});

// A core's time blends the work of all its workgroups with the latency of each round of as many as fit on it at once.
// The constants are cycles, fitted to timings on Hopper GPUs.
double estimate_cycles(const RegisterTiling& tiling, const GemmSizes& sizes, const Job& job) {
  const FragmentLayout& layout = *job.fragment_layout;
  const TilePartition& partition = tiling.partition;
  const double rows = tiling.tile(layout, 0).outer;
  const double columns = tiling.tile(layout, 1).outer;
  const double tile_k = tiling.tile_k(layout);
  const double subgroups = partition.subtiles();
  const auto parts = [](int64_t size, double part) { return std::ceil(static_cast<double>(size) / part); };
  const double tiles = static_cast<double>(sizes.batch * sizes.siblings * tiling.splits) * parts(sizes.rows, rows) *
                       parts(sizes.columns, columns);
  const double workgroups_per_core = std::ceil(tiles / job.target.cores);
  const double k_tiles = parts(sizes.k_extent, tile_k * tiling.splits);

  double step = 4.0 * partition.units_down * partition.units_across;  // in instructions of one subgroup
  double registers = 60 + 2 * step;
  double bytes_per_k_tile = 0;  // through the first-level cache
  for (const int side : {0, 1}) {
    const double lines = side == 0 ? rows : columns;
    const int readers = side == 0 ? partition.subtiles_across : partition.subtiles_down;
    const bool is_staged = tiling.is_staged.at(side);
    const double loads = lines * partition.k_slices * (is_staged ? 1 : readers) / (8 * subgroups);
    step += loads * (side == 0 && sizes.has_taps ? 40 : 11);
    registers += 4 * loads * tiling.steps;
    bytes_per_k_tile += 2 * lines * tile_k * (readers + (is_staged ? 3.1 : 0));
  }
  const int epilogue_cost = tiling.splits > 1 ? 1 : sizes.epilogue_cost;
  const double epilogue = rows * columns / (32 * subgroups) * (0.12 * epilogue_cost + 0.16 * partition.k_slices);
  const double instructions = k_tiles * tiling.steps * step + epilogue;
  const double work =
      k_tiles * (rows * columns * tile_k / 6500 + (rows + columns) * tile_k / 54 + bytes_per_k_tile / 100) +
      instructions * subgroups / 54 + rows * columns / 15 + 180 * subgroups;
  const double latency = 3.1 * instructions + k_tiles * 410 + 250 * partition.units_down;
  const GpuArchitecture& architecture = job.target.architecture;
  const double held = std::min<double>(architecture.registers_per_thread, registers) * architecture.subgroup_size;
  const double resident = std::max(1.0, std::floor(architecture.registers_per_core / held / subgroups));
  const double second_launch = tiling.splits > 1 ? 5700 + tiles * rows * columns / 190 : 0;
  return second_launch + 2.1 * (tiling.steps * step + epilogue) +
         std::hypot(workgroups_per_core * work, std::ceil(workgroups_per_core / resident) * latency);
}

// The same blend for quantised weights, where decoding counts and the caches do not. It is fitted to 350 timings of
// 8 to 2,048 rows, and is within 9% of most.
double estimate_quantized_cycles(const RegisterTiling& tiling, const GemmSizes& sizes, const Job& job) {
  const FragmentLayout& layout = *job.fragment_layout;
  const TilePartition& partition = tiling.partition;
  const int rows = tiling.tile(layout, 0).outer;
  const int columns = tiling.tile(layout, 1).outer;
  const double subgroups = partition.subtiles();
  const auto tiles = static_cast<double>(sizes.batch * sizes.siblings * tiling.splits * ceil_div(sizes.rows, rows) *
                                         ceil_div(sizes.columns, columns));
  const double workgroups_per_core = std::ceil(tiles / job.target.cores);
  const auto k_tiles = static_cast<double>(ceil_div(sizes.k_extent, tiling.tile_k(layout) * tiling.splits));

  const double units = partition.units_down * partition.units_across;
  const double staged = static_cast<double>(partition.units_down) / partition.subtiles_across;  // by each subgroup
  const double k_tile = tiling.steps * (5.2 * units + 16.4 * partition.units_across + 19.5 * staged);
  const double work = (k_tiles * k_tile + 30) * subgroups;
  const double latency = k_tiles * (740 + 3.3 * k_tile);
  const GpuArchitecture& architecture = job.target.architecture;
  const double registers = std::min<double>(architecture.registers_per_thread,
                                            40 + 8 * (units + tiling.steps * (partition.units_across + staged)));
  const double resident =
      std::max(1.0, std::floor(architecture.registers_per_core / (registers * architecture.subgroup_size * subgroups)));
  const double second_launch = tiling.splits > 1 ? 4200 + tiles * rows * columns / 196 : 0;
  return second_launch + std::hypot(workgroups_per_core * work, std::ceil(workgroups_per_core / resident) * latency);
}

class Ranking {
 public:
  Ranking(const Job& job, const GemmSizes& sizes) : job_(job), sizes_(sizes) {}

  std::vector<RegisterTiling> run() && {
    const bool is_emulated = job_.target.is_emulated;
    for (RegisterTiling tiling : staged_tilings()) {
      while (tiling.steps > count_steps(tiling.partition.k_slices)) tiling.steps /= 2;
      for (const int splits : {1, 2, 3, 4, 6, 8, 12, 16}) {
        tiling.splits = splits;
        if (splits == 1 || may_split(tiling)) consider(tiling);
      }
    }
    for (TilePartition shape : kDirectShapes) {
      if (format_) break;
      for (shape.k_slices = 1; shape.k_slices <= std::min(kMostKSlices, count_steps(1)); shape.k_slices *= 2) {
        // As few rounds as the registers allow, and no more steps than those need.
        const int64_t steps = count_steps(shape.k_slices);
        const int units = shape.units_down * shape.units_across;
        if (is_emulated && units > 1) break;
        const int most = is_emulated ? 1 : (20 - units) / (shape.units_down + shape.units_across);
        const auto each = static_cast<int>(ceil_div(steps, ceil_div(steps, most)));
        consider({shape, kNeither, each});
      }
    }
    return best_first(std::move(ranked_));
  }

 private:
  using Rated = std::pair<double, RegisterTiling>;

  std::span<const RegisterTiling> staged_tilings() const {
    if (job_.target.is_emulated) return kSmallStagedTilings;
    return format_ ? std::span<const RegisterTiling>(kQuantizedTilings) : kStagedTilings;
  }

  int64_t count_steps(int subgroups) const {
    return std::max<int64_t>(1, ceil_div(sizes_.k_extent, layout_.lanes * kFragmentTiles.per_chunk() * subgroups));
  }

  // As many as are 16 bytes of 4-bit codes.
  int count_joined_steps(int steps) const {
    int joined = longest_run(steps, 4);
    while (!ChunkReader::has_chunks_of(*format_, joined * kFragmentTiles.per_chunk())) joined /= 2;
    return joined;
  }

  // Split-K is for a GEMM whose tiles leave cores idle, and whose K is long.
  bool may_split(const RegisterTiling& tiling) const {
    constexpr int kMinKTiles = 3;
    const int64_t tiles = sizes_.batch * sizes_.siblings * ceil_div(sizes_.rows, tiling.tile(layout_, 0).outer) *
                          ceil_div(sizes_.columns, tiling.tile(layout_, 1).outer);
    return tiling.splits <= sizes_.max_splits &&
           tiles * tiling.splits <= int64_t{format_ ? 4 : 3} * job_.target.cores &&
           count_steps(tiling.partition.k_slices) >= int64_t{kMinKTiles} * tiling.steps * tiling.splits;
  }

  void consider(RegisterTiling tiling) {
    const Target& target = job_.target;
    const TilePartition& partition = tiling.partition;
    const int units = partition.units_down * partition.units_across;
    if (format_ && tiling.is_staged == kLeft) tiling.joined_steps = count_joined_steps(tiling.steps);
    const int threads = partition.subtiles() * target.subgroup_size;
    if (threads > std::min(512, target.max_workgroup_threads) ||
        16 * tiling.shared_length(layout_, true) > target.shared_memory_bytes) {
      return;
    }
    for (const int side : {0, 1}) {  // threads share the staging evenly
      const TileShape tile = tiling.tile(layout_, side);
      if (tiling.is_staged.at(side) &&
          (threads % tile.chunks_per_line() != 0 || tile.length() % (threads * layout_.lines()) != 0)) {
        return;
      }
    }
    // A GEMM with a short K and a residual mostly moves memory, which takes many small workgroups on each core.
    const int results = units * layout_.lines() * layout_.items();  // of a thread
    if (results > 32 && sizes_.k_extent <= 256 && count_residuals(job_.step) > 0) return;
    tiling.rolls_epilogue = tiling.splits == 1 && partition.k_slices == 1 && partition.units_down > 1 && results > 16 &&
                            results * sizes_.epilogue_cost > kMaxUnrolledCost;
    const auto estimate = tiling.joined_steps > 0 ? estimate_quantized_cycles : estimate_cycles;
    if (std::ranges::count(ranked_, tiling, &Rated::second) == 0)
      ranked_.emplace_back(estimate(tiling, sizes_, job_), tiling);
  }

  const Job& job_;
  const GemmSizes& sizes_;
  const FragmentLayout& layout_ = *job_.fragment_layout;
  // Of a matmul's weights. Only those have a line that goes on for a whole K tile.
  const std::optional<plan::BlockFormat> format_ = sizes_.gathers || job_.target.fragment_dtype != DType::kF16
                                                       ? std::nullopt
                                                       : job_.plan.tensors[job_.operand(1).tensor].block_format;
  std::vector<Rated> ranked_;
};

}  // namespace

TileShape RegisterTiling::tile(const FragmentLayout& layout, int side) const {
  const int units =
      side == 0 ? partition.units_down * partition.subtiles_down : partition.units_across * partition.subtiles_across;
  return {units * layout.size, tile_k(layout), true, kFragmentTiles, layout.lanes};
}

int RegisterTiling::run(const FragmentLayout& layout) const {
  return longest_run(partition.units_across * layout.items(), partition.k_slices > 1 ? 4 : 8);
}

int RegisterTiling::shared_length(const FragmentLayout& layout, bool has_several_k_tiles) const {
  const int sums = tile(layout, 0).outer * tile(layout, 1).outer * partition.k_slices;
  return std::max(stage_length(layout) * (has_several_k_tiles ? 2 : 1),
                  partition.k_slices > 1 ? sums / run(layout) : 0);
}

std::string RegisterTiling::describe(const FragmentLayout& layout) const {
  return fmt::format("registers {}x{}x{} by {}x{}x{} {}{}{} /{}", tile(layout, 0).outer, tile(layout, 1).outer,
                     tile_k(layout), partition.subtiles_down, partition.subtiles_across, partition.k_slices,
                     is_staged[0] ? 's' : 'd', is_staged[1] ? 's' : 'd', rolls_epilogue ? " rolled" : "", splits);
}

int count_residuals(const plan::Step& step) {
  return static_cast<int>(std::ranges::count_if(step.body, [](const plan::Instruction& instruction) {
    const auto* load = instruction.as<plan::body::Load>();
    return load && !load->from.layout.is_uniform(0) && !load->from.layout.is_uniform(1);
  }));
}

std::vector<RegisterTiling> rank_register_tilings(const Job& job, const GemmSizes& sizes) {
  return Ranking(job, sizes).run();
}

}  // namespace pumice::gpu
