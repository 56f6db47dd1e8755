// How the flash attention kernel for any device is cut up, from its sizes and the device's.
#include "gpu/kernels/flash_blocking.hpp"

#include <algorithm>
#include <cmath>

#include "base/check.hpp"

namespace pumice::gpu {
namespace {

constexpr int kUnit = FlashBlocking::kUnit;
constexpr int kMostThreads = 512;

// Registers for indices, and what compilers keep beyond the least that they could. Those that have few registers to
// give are also the ones that waste most.
constexpr int kOtherRegisters = 28;
constexpr int kOtherScarceRegisters = 40;
constexpr int kUnpackedRegisters = 24;

// The cost model's constants, fitted to timings of about 130 blockings on a Hopper GPU. Costs are in multiply-adds of
// one thread.
constexpr double kChunkCost = 3;    // reading a chunk of shared memory
constexpr double kStashCost = 52;   // bringing one there
constexpr double kSliceCost = 47;   // a slice's barriers and loop
constexpr double kScoreCost = 22;   // making a score a weight
constexpr double kRowCost = 82;     // a row's maximum and total
constexpr double kResultCost = 64;  // taking a result through the epilogue

int sums_of(const TilePartition& partition) { return partition.units_down * partition.units_across * kUnit * kUnit; }

// Fits blockings to a device, for one engine.
class BlockingFitter {
 public:
  /// Unless it `is_choosy`, it takes any blocking that the device can run, however badly.
  BlockingFitter(const Job& job, const AttentionCostModel& model, const Engine& engine, bool is_choosy)
      : job_(job), model_(model), engine_(engine), is_choosy_(is_choosy) {}

  /// The cycles and the best blocking for this partition of the scores. The cycles are infinite if none fits.
  std::pair<double, FlashBlocking> fit(const TilePartition& scores) const {
    const int step = engine_.unit.k;
    const int padded = round_up(head_size_, step);
    FlashBlocking blocking{engine_, scores, partition_results(scores), head_size_};
    blocking.starts_early =
        architecture_.has_spare_registers() && sums_of(scores) == kUnit * kUnit && most_keys_ <= blocking.keys();
    std::pair<double, FlashBlocking> best{INFINITY, blocking};
    for (blocking.head_slice = padded; blocking.head_slice >= step; blocking.head_slice -= step) {
      if (padded % blocking.head_slice != 0) continue;
      for (blocking.key_slice = blocking.keys(); blocking.key_slice >= step; blocking.key_slice /= 2) {
        if (!fits(blocking)) continue;
        const double cycles = model_.estimate(blocking.size(), cost(blocking)).overlapped();
        if (cycles < best.first) best = {cycles, blocking};
      }
    }
    return best;
  }

 private:
  BlockCost cost(const FlashBlocking& blocking) const {
    const int head_steps = blocking.head_slices() * blocking.head_slice / engine_.unit.k;
    const int key_steps = blocking.keys() / engine_.unit.k;
    const int chunks = blocking.head_slices() * key_chunks(blocking) + blocking.key_slices() * value_chunks(blocking);
    // A spilled register is stored and loaded in every step.
    const int spills = std::max(0, registers(blocking) - architecture_.registers_per_thread);
    const int slices = blocking.head_slices() + blocking.key_slices();
    const double softmax = kScoreCost * sums_of(blocking.scores) + kRowCost * kUnit * blocking.scores.units_down;
    const double instructions = head_steps * (step_cost(blocking.scores) + 2 * kChunkCost * spills) +
                                key_steps * step_cost(blocking.results) + kStashCost * chunks + kSliceCost * slices +
                                softmax + sums_of(blocking.results);
    return {instructions * lanes(blocking) / architecture_.multiply_adds_per_cycle, instructions,
            std::max(1, resident(blocking)), kResultCost * sums_of(blocking.results)};
  }

  // A step of a matmul, for one thread.
  double step_cost(const TilePartition& partition) const {
    const double rate = engine_.multiply_adds_per_cycle(target_);
    return sums_of(partition) * engine_.unit.k * architecture_.multiply_adds_per_cycle / rate +
           kChunkCost * kUnit * (partition.units_down + partition.units_across);
  }

  TilePartition partition_results(const TilePartition& scores) const {
    const auto with_units_down = [&](int down) -> TilePartition {
      const int rows = scores.units_down * scores.subtiles_down / down;
      const int across = ceil_div(value_units_, scores.subtiles() / rows);
      return {down, across, rows, ceil_div(value_units_, across), 1, rows % 2 == 0};
    };
    return std::ranges::min(with_units_down(1), with_units_down(2), {},
                            [&](const TilePartition& partition) { return step_cost(partition); });
  }

  // What one thread loads of a slice.
  int chunks(const FlashBlocking& blocking, int outer, int depth) const {
    return ceil_div(outer * depth, engine_.format.per_chunk() * blocking.threads());
  }
  int key_chunks(const FlashBlocking& blocking) const {
    return chunks(blocking, blocking.queries(), blocking.head_slice) +
           chunks(blocking, blocking.keys(), blocking.head_slice);
  }
  int value_chunks(const FlashBlocking& blocking) const {
    return chunks(blocking, blocking.columns(), blocking.key_slice);
  }

  // A chunk in flight has its words as stored, and an address. Where a thread's chunks do not all lie in one column,
  // each has a place of its own to keep too.
  int chunk_registers(const FlashBlocking& blocking, int chunks_per_line) const {
    return engine_.format.per_chunk() * element_bytes_ / 4 + (blocking.threads() % chunks_per_line == 0 ? 1 : 3);
  }

  // Of a thread, in the neediest phase.
  int registers(const FlashBlocking& blocking) const {
    const TilePartition& scores = blocking.scores;
    const int keys = key_chunks(blocking) * chunk_registers(blocking, blocking.head_slice / engine_.unit.k);
    const int values = value_chunks(blocking) * chunk_registers(blocking, blocking.columns() / kUnit);
    const int unpacked = engine_.format.per_word() > 1 && !target_.dots.halves ? kUnpackedRegisters : 0;
    const int fetched = values + (has_bias_or_mask_ ? sums_of(scores) : 0);
    const int scoring = sums_of(scores) + (scores.units_across + 1) * kUnit * kUnit + unpacked +
                        (blocking.head_slices() > 1 ? keys : 0) + (blocking.starts_early ? fetched : 0);
    const int weighing = sums_of(scores) + fetched;
    const int adding = 2 * kUnit * (blocking.results.units_down + blocking.results.units_across) + unpacked +
                       (architecture_.has_spare_registers() ? keys : 0) + (blocking.key_slices() > 1 ? values : 0);
    return (architecture_.has_spare_registers() ? kOtherRegisters : kOtherScarceRegisters) + sums_of(blocking.results) +
           std::max({sums_of(scores) + keys, scoring, weighing, adding});
  }

  int lanes(const FlashBlocking& blocking) const { return round_up(blocking.threads(), architecture_.subgroup_size); }

  int resident(const FlashBlocking& blocking) const {
    return std::min({architecture_.shared_bytes_per_core / blocking.shared_bytes(),
                     architecture_.registers_per_core / (registers(blocking) * lanes(blocking)),
                     architecture_.threads_per_core / lanes(blocking)});
  }

  bool fits(const FlashBlocking& blocking) const {
    const int bytes = blocking.shared_bytes();
    if (bytes > target_.shared_memory_bytes) return false;
    const int subgroups = architecture_.shared_bytes_per_core / bytes * lanes(blocking) / architecture_.subgroup_size;
    // With more sums than this, compilers spill whatever the estimate says.
    const bool has_few_sums =
        2 * (sums_of(blocking.scores) + sums_of(blocking.results)) <= architecture_.registers_per_thread + 1;
    return !is_choosy_ || (has_few_sums && subgroups >= 2 * architecture_.simd_units_per_core &&
                           registers(blocking) <= architecture_.registers_per_thread && resident(blocking) > 0);
  }

  const Job& job_;
  const AttentionCostModel& model_;
  const Engine engine_;
  const bool is_choosy_;
  const Target& target_ = job_.target;
  const GpuArchitecture& architecture_ = target_.architecture;
  const int head_size_ = static_cast<int>(job_.operand(0).layout.extent(2).constant());
  const int64_t most_keys_ = job_.typical(job_.operand(1).layout.extent(1));
  const int value_units_ = ceil_div(static_cast<int>(job_.step.columns.constant()), kUnit);
  const bool has_bias_or_mask_ = job_.step.anchor->attention_extras().bias || job_.step.anchor->attention_extras().mask;
  const int element_bytes_ = static_cast<int>(size_of(job_.dtype(job_.operand(1).tensor)));
};

std::vector<Engine> engines_for(const Job& job) {
  const auto is_f16 = [&](const plan::Access& operand) { return job.dtype(operand.tensor) == DType::kF16; };
  const bool may_gain = job.target.dots.halves || job.target.architecture.reads_halves;
  if (!may_gain || !std::ranges::all_of(job.operands().first(3), is_f16)) return {Engine::plain(DType::kF32)};
  return {Engine::plain(DType::kF16), Engine::plain(DType::kF32)};
}

// A row of scores has at least as many threads as a thread has rows, so there is a thread to own each row.
std::vector<TilePartition> score_partitions(const Target& target) {
  std::vector<TilePartition> partitions;
  for (const auto& [down, across] : {std::pair{1, 1}, {2, 1}, {2, 2}}) {
    if (target.is_emulated && down > 1) continue;  // long code is slow to build there
    // A larger tile only spares the bandwidth of shared memory, of which a core with few multipliers has enough.
    if (2 * down * across * kUnit * kUnit > target.architecture.multiply_adds_per_cycle) continue;
    for (const int lanes : {8, 16, 32, 64}) {
      for (int rows = 2; rows * lanes <= std::min(kMostThreads, target.max_workgroup_threads); rows *= 2) {
        partitions.push_back({down, across, rows, lanes, 1, true});
      }
    }
  }
  return partitions;
}

}  // namespace

int FlashBlocking::right_start() const {
  return std::max(longest_tile(queries(), head_slice, engine.format), weights(keys()).length());
}

int FlashBlocking::length() const {
  const int right =
      std::max(longest_tile(keys(), head_slice, engine.format), longest_tile(columns(), key_slice, engine.format));
  return std::max(right_start() + right, results.spill_length(engine, 1));
}

std::vector<FlashBlocking> rank_flash_blockings(const Job& job, const op::Attention& attention) {
  const AttentionCostModel model(job, attention);
  for (const bool is_choosy : {true, false}) {
    std::vector<std::pair<double, FlashBlocking>> costed;
    for (const Engine& engine : engines_for(job)) {
      const BlockingFitter fitter(job, model, engine, is_choosy);
      for (const TilePartition& scores : score_partitions(job.target)) costed.push_back(fitter.fit(scores));
    }
    if (std::vector<FlashBlocking> ranked = best_first(std::move(costed)); !ranked.empty()) return ranked;
  }
  fail<UnsupportedError>("the device's workgroups are too small for attention of this head size");
}

}  // namespace pumice::gpu
