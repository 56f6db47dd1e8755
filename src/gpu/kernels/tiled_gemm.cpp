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
    const MatrixSource left = problem_.left(context_, place_.batch, engine_.cooperative);
    const MatrixSource right = problem_.right(context_, place_.batch, engine_.cooperative);
    const TileShape left_shape{rows_, tile_k_, left.along_k, engine_.cooperative};
    const TileShape right_shape{columns_, tile_k_, right.along_k, engine_.cooperative};
    const int stage_length = left_shape.length() + right_shape.length();

    // The results reuse the shared memory of the operands, in as few rounds as its size allows. The largest
    // tiles go band by band, since an epilogue for all their elements would not fit the instruction cache.
    const TilePartition& shape = tiling_.partition;
    const bool is_exact = multiplies_bytes(context_.job);
    const int length =
        std::max(tiling_.stages * stage_length, shape.spill_length(engine_, is_exact ? shape.units_down : 1));
    const int elements_each = rows_ * columns_ / k_.threads();
    int bands = elements_each > kMaxUnrolledElements ? 1 : shape.units_down;
    while (shape.units_down % bands != 0 || shape.spill_length(engine_, bands) > length) --bands;
    const Memory shared = k_.shared(Type::kU32x4, length);

    const std::array loaders{TileLoader(context_, left, left_shape, place_.first_row),
                             TileLoader(context_, right, right_shape, place_.first_column)};
    const auto tiles_at = [&](Expr stage) {
      const Expr base = stage * stage_length;
      return std::array{SharedTile{left_shape, shared, base},
                        SharedTile{right_shape, shared, base + left_shape.length()}};
    };
    if (is_exact) {
      sum_exactly(loaders, tiles_at, shared);
      return;
    }
    TileAccumulator accumulator(context_, engine_, shape);
    // A small tile has registers to spare, and latency to hide: its epilogue's loads start before all else.
    const bool is_small = bands == shape.units_down && elements_each <= kMaxEarlyElements;
    std::vector<Exit> exits = is_small ? prepare_exits(0, bands) : std::vector<Exit>();
    walk_k(loaders, tiles_at, accumulator, place_.split, tiling_.splits);

    k_.loop(0, shape.units_down, bands, [&](Expr band) {
      if (!is_small) exits = prepare_exits(band, bands);
      if (bands < shape.units_down || tiling_.stages > 1) k_.barrier();
      for (int first = 0; first < shape.units_down; first += bands) {  // registers cannot be indexed at run time
        k_.when(band == first, [&] { accumulator.spill(shared, 0, first, bands); });
      }
      k_.barrier();
      for (const Exit& exit : exits) exit.finish(accumulator.read(exit.row, exit.column, run_));
    });
  }

 private:
  static constexpr int kMaxEarlyElements = 16;
  static constexpr int kMaxUnrolledElements = 32;

  // A run of results that this thread takes out of shared memory.
  struct Exit {
    Expr row;
    Expr column;
    TilePlace::Exit finish;
  };

  using TilesAt = std::function<std::array<SharedTile, 2>(Expr stage)>;

  // Bytes are exact in f16, and sums of this many of their products are exact in f32: 512 * 255 * 128 is below 2^24.
  static constexpr int kExactK = 512;

  // Each part of K is a GEMM of floats, and the parts are added as integers.
  void sum_exactly(const std::array<TileLoader, 2>& loaders, const TilesAt& tiles_at, Memory shared) {
    const int bands = tiling_.partition.units_down;
    const std::vector<Exit> exits = prepare_exits(0, bands);
    std::vector<Var> totals;
    while (totals.size() < exits.size() * run_) totals.push_back(k_.var(k_.constant(Type::kI32, 0)));
    const Size parts = ceil_div(ceil_div(problem_.k_extent, tile_k_), kExactK / tile_k_);
    k_.loop(0, context_.size(parts), 1, [&](Expr part) {
      TileAccumulator accumulator(context_, engine_, tiling_.partition);
      walk_k(loaders, tiles_at, accumulator, part, parts);
      k_.barrier();
      accumulator.spill(shared, 0, 0, bands);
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

  // Takes one of `parts` even shares of K.
  void walk_k(const std::array<TileLoader, 2>& loaders, const TilesAt& tiles_at, TileAccumulator& accumulator,
              Expr part, const Size& parts) {
    const KShare share(context_, problem_.k_extent, tile_k_, part, parts);
    const Expr first = share.first;
    const Expr count = share.count;
    const int in_flight = tiling_.in_flight;
    std::vector<std::array<TileLoader::Registers, 2>> registers;
    const auto fetch = [&](int buffer, Expr k_tile) {
      k_.when(k_tile < count, [&] {
        for (size_t side = 0; side < 2; ++side)
          loaders.at(side).fetch(registers[buffer].at(side), (first + k_tile) * tile_k_);
      });
    };
    const auto multiply = [&](int buffer, Expr k_tile) {
      const std::array<SharedTile, 2> tiles =
          tiles_at(in_flight % tiling_.stages == 0 ? buffer % tiling_.stages : k_tile % tiling_.stages);
      for (size_t side = 0; side < 2; ++side) loaders.at(side).stash(registers[buffer].at(side), tiles.at(side));
      fetch(buffer, k_tile + in_flight);
      k_.barrier();
      accumulator.accumulate(tiles[0], tiles[1]);
      if (tiling_.stages == 1) k_.barrier();
    };
    for (int buffer = 0; buffer < in_flight; ++buffer) {
      registers.push_back({loaders[0].make_registers(), loaders[1].make_registers()});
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
    const bool is_long = problem_.gathers_singly && in_flight == 1;
    k_.loop(0, count, in_flight, walk_round, is_long ? Unrolling::kNone : Unrolling::kAny);
  }

  std::vector<Exit> prepare_exits(Expr first_band, int bands) {
    const int band_rows = tiling_.partition.band_rows(engine_);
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
  const int rows_ = tiling_.partition.rows(engine_);
  const int columns_ = tiling_.partition.columns(engine_);
  const int tile_k_ = tiling_.tile_k(engine_);
  // Results a thread takes at once: 16 bytes of f16 where every thread gets some.
  const int run_ = engine_.cooperative && rows_ * columns_ >= 8 * k_.threads() ? 8 : 4;
};

}  // namespace

plan::Kernel generate_tiled_gemm(const Job& job, const GemmProblem& problem, const Engine& engine,
                                 const Tiling& tiling) {
  return launch_tiles(job, problem, {tiling.partition.rows(engine), tiling.partition.columns(engine), tiling.splits},
                      tiling.threads(engine), describe(tiling, engine), [&](Context& context, const TilePlace& place) {
                        GemmTile(context, problem, engine, tiling, place).run();
                      });
}

}  // namespace pumice::gpu
