// GEMM for any device and operands: the classic shared-memory tiling, with register prefetch, optional double
// buffering, and split-K. A workgroup takes one tile of the result, and loops over the K tiles.
//
//                            B  +---------+
//                               |#########|  K tile
//                               |         |
//                               +---------+
//          A                       columns
//          +---+-----------+    +---------+
//     rows |###|  -->      |    |  sums   |  in registers: see tile_accumulator.hpp
//          +---+-----------+    +---------+
//          K tile
//
// Each K tile (#) goes from device memory to registers, some iterations ahead, and from there to shared memory.
#include <algorithm>

#include "gpu/kernels/gemm_tile.hpp"
#include "gpu/kernels/tiling.hpp"

namespace pumice::gpu {
namespace {

// One workgroup's work.
class GemmTile {
 public:
  GemmTile(Context& context, const GemmProblem& problem, const Engine& engine, const Tiling& tiling,
           const TilePlace& place)
      : context_(context), k_(context.k), problem_(problem), engine_(engine), tiling_(tiling), place_(place) {}

  void run() {
    if (sums_in_parts_) {
      sum_in_parts();
    } else if (tiling_.keeps_results) {
      sum_in_threads();
    } else {
      sum_through_shared_memory();
    }
  }

 private:
  // A tile with this few results for each thread has registers to spare, and latency to hide: its epilogue's loads
  // start before all else.
  static constexpr int kMaxEarlyElements = 16;

  // A run of results that this thread takes out of shared memory.
  struct Exit {
    Expr row;
    Expr column;
    TilePlace::Exit finish;
  };

  void sum_in_threads() {
    TileAccumulator accumulator(context_, engine_, partition_);
    const int rows = engine_.unit.m;
    const int runs = rows * partition_.units_across;
    const auto prepare = [&](int band) {
      std::vector<TilePlace::Exit> exits;
      exits.reserve(runs);
      for (int run = 0; run < runs; ++run) {
        exits.push_back(place_.exit(accumulator.unit_row(band) + run % rows, accumulator.unit_column(run / rows),
                                    engine_.unit.n, true));
      }
      return exits;
    };
    const bool is_small = starts_epilogue_early();
    std::vector<TilePlace::Exit> exits = is_small ? prepare(0) : std::vector<TilePlace::Exit>();
    walk_k(accumulator, place_.split, tiling_.splits);
    for (int band = 0; band < partition_.units_down; ++band) {
      if (!is_small) exits = prepare(band);
      for (int run = 0; run < runs; ++run) exits[run](accumulator.own_row(band, run / rows, run % rows));
    }
  }

  // The results reuse the shared memory of the operands, in as few rounds as its size allows.
  void sum_through_shared_memory() {
    int bands = elements_each_ > kMaxUnrolledResults ? 1 : partition_.units_down;
    while (partition_.units_down % bands != 0 || partition_.spill_length(engine_, bands) > shared_length_) --bands;
    TileAccumulator accumulator(context_, engine_, partition_);
    const bool is_small = bands == partition_.units_down && starts_epilogue_early();
    std::vector<Exit> exits = is_small ? prepare_exits(0, bands) : std::vector<Exit>();
    walk_k(accumulator, place_.split, tiling_.splits);

    k_.loop(0, partition_.units_down, bands, [&](Expr band) {
      if (!is_small) exits = prepare_exits(band, bands);
      if (bands < partition_.units_down || tiling_.stages > 1) k_.barrier();
      for (int first = 0; first < partition_.units_down; first += bands) {  // registers cannot be indexed at run time
        k_.when(band == first, [&] { accumulator.spill(shared_, 0, first, bands); });
      }
      k_.barrier();
      for (const Exit& exit : exits) exit.finish(accumulator.read(exit.row, exit.column, run_));
    });
  }

  bool starts_epilogue_early() const {
    const bool is_roomy = context_.job.target.architecture.has_spare_registers();
    return elements_each_ <= (is_roomy ? kMaxEarlyElements : kMaxEarlyElements / 4);
  }

  // Bytes are exact in f16, and sums of this many of their products are exact in f32: 512 * 255 * 128 is below 2^24.
  static constexpr int kExactK = 512;

  // For bytes on an engine of floats: each part of K is a GEMM of its own, and the parts are added as integers.
  void sum_in_parts() {
    const int bands = partition_.units_down;
    const std::vector<Exit> exits = prepare_exits(0, bands);
    std::vector<Var> totals;
    while (totals.size() < exits.size() * run_) totals.push_back(k_.var(k_.constant(Type::kI32, 0)));
    const Size parts = ceil_div(ceil_div(problem_.k_extent, tile_k_), kExactK / tile_k_);
    k_.loop(0, context_.size(parts), 1, [&](Expr part) {
      TileAccumulator accumulator(context_, engine_, partition_);
      walk_k(accumulator, part, parts);
      k_.barrier();
      accumulator.spill(shared_, 0, 0, bands);
      k_.barrier();
      auto total = totals.begin();
      for (const Exit& exit : exits) {
        for (const Expr sum : accumulator.read(exit.row, exit.column, run_))
          *total++ += convert(round(sum), Type::kI32);
      }
      if (parts != 1) k_.barrier();
    });
    for (auto first = totals.begin(); const Exit& exit : exits) {
      exit.finish({first, first + run_});
      first += run_;
    }
  }

  std::array<SharedTile, 2> tiles_at(Expr stage) const {
    const Expr base = stage * stage_length_;
    std::array tiles{SharedTile{shapes_[0], shared_, base},
                     SharedTile{shapes_[1], shared_, base + shapes_[0].length()}};
    if (scales_) {
      const Expr first = stage * tiling_.scales(engine_);
      tiles[0].scales = {*scales_, first};
      tiles[1].scales = {*scales_, first + shapes_[0].scales()};
    }
    return tiles;
  }

  // Takes one of `parts` even shares of K.
  void walk_k(TileAccumulator& accumulator, Expr part, const Size& parts) {
    const KShare share(context_, problem_.k_extent, tile_k_, part, parts);
    const Expr first = share.first;
    const Expr count = share.count;
    const int in_flight = tiling_.in_flight;
    std::vector<std::array<TileLoader::Registers, 2>> registers;
    const auto fetch = [&](int buffer, Expr k_tile) {
      k_.when(k_tile < count, [&] {
        for (size_t side = 0; side < 2; ++side)
          loaders_.at(side).fetch(registers[buffer].at(side), (first + k_tile) * tile_k_);
      });
    };
    const auto multiply = [&](int buffer, Expr k_tile) {
      const std::array<SharedTile, 2> tiles =
          tiles_at(in_flight % tiling_.stages == 0 ? buffer % tiling_.stages : k_tile % tiling_.stages);
      for (size_t side = 0; side < 2; ++side) loaders_.at(side).stash(registers[buffer].at(side), tiles.at(side));
      fetch(buffer, k_tile + in_flight);
      k_.barrier();
      accumulator.accumulate(tiles[0], tiles[1]);
      if (tiling_.stages == 1) k_.barrier();
    };
    for (int buffer = 0; buffer < in_flight; ++buffer) {
      registers.push_back({loaders_[0].make_registers(), loaders_[1].make_registers()});
      fetch(buffer, buffer);
    }
    const bool has_whole_rounds = share.is_even && share.most.is_multiple_of(in_flight);
    const auto walk_round = [&](Expr round) {
      for (int buffer = 0; buffer < in_flight; ++buffer) {
        k_.when(buffer == 0 || has_whole_rounds ? Expr(true) : round + buffer < count,
                [&] { multiply(buffer, round + buffer); });
      }
    };
    // Gathering single elements makes the loop so long that fetching unrolled code would cost more than it saves.
    const bool is_long = problem_.gathers_singly() && in_flight == 1;
    k_.loop(0, count, in_flight, walk_round, is_long ? Unrolling::kNone : Unrolling::kAny);
  }

  std::vector<Exit> prepare_exits(Expr first_band, int bands) {
    const int band_rows = partition_.band_rows(engine_);
    const int runs_per_row = columns_ / run_;
    const int runs = bands * band_rows * runs_per_row;
    std::vector<Exit> exits;
    for (int first = 0; first < runs; first += k_.threads()) {
      const bool is_partial = first + k_.threads() > runs;
      const Expr index = is_partial ? min(first + k_.thread(), runs - 1) : first + k_.thread();
      const Expr local_row = index / runs_per_row;
      const Expr local_column =
          (!is_partial && k_.threads() % runs_per_row == 0 ? k_.thread() : index) % runs_per_row * run_;
      const Expr is_wanted = is_partial ? first + k_.thread() < runs : true;
      exits.push_back(
          {local_row, local_column, place_.exit(first_band * band_rows + local_row, local_column, run_, is_wanted)});
    }
    return exits;
  }

  Context& context_;
  Kernel& k_;
  const GemmProblem& problem_;
  const Engine& engine_;
  const Tiling& tiling_;
  const TilePlace& place_;
  const TilePartition& partition_ = tiling_.partition;
  const int rows_ = partition_.rows(engine_);
  const int columns_ = partition_.columns(engine_);
  const int elements_each_ = rows_ * columns_ / k_.threads();
  const int tile_k_ = tiling_.tile_k(engine_);
  // Results a thread takes at once: 16 bytes of f16 where every thread gets some.
  const int run_ = engine_.cooperative() && elements_each_ >= 8 ? 8 : 4;
  const bool sums_in_parts_ = multiplies_bytes(context_.job) && !engine_.sums_integers();

  const std::array<MatrixSource, 2> sources_{problem_.left(context_, place_.batch),
                                             problem_.right(context_, place_.batch)};
  const std::array<TileShape, 2> shapes_{TileShape{rows_, tile_k_, sources_[0].along_k, engine_.format},
                                         TileShape{columns_, tile_k_, sources_[1].along_k, engine_.format}};
  const std::array<TileLoader, 2> loaders_{TileLoader(context_, sources_[0], shapes_[0], place_.first_row),
                                           TileLoader(context_, sources_[1], shapes_[1], place_.first_column)};
  const int stage_length_ = shapes_[0].length() + shapes_[1].length();
  const int shared_length_ = std::max(tiling_.stages * stage_length_, tiling_.spill_length(engine_, sums_in_parts_));
  const Memory shared_ = k_.shared(Type::kU32x4, shared_length_);
  const std::optional<Memory> scales_ =
      engine_.format.has_scales() ? std::optional(k_.shared(Type::kF32, tiling_.stages* tiling_.scales(engine_)))
                                  : std::nullopt;
};

}  // namespace

plan::Kernel generate_tiled_gemm(const Job& job, const GemmProblem& problem, const Engine& engine,
                                 const Tiling& tiling) {
  return launch_tiles(
      job, problem,
      {tiling.partition.rows(engine), tiling.partition.columns(engine), tiling.splits, engine.has_column_sums},
      tiling.threads(engine), describe(tiling, engine),
      [&](Context& context, const TilePlace& place) { GemmTile(context, problem, engine, tiling, place).run(); });
}

}  // namespace pumice::gpu
