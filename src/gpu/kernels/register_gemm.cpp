// GEMM with register-resident fragments, for devices whose fragment layout is known. It is a software-pipelined GEMM
// whose operands are permuted, so that a plain 16-byte load gives a thread its own items of a fragment.
//
//                                     B, loaded straight into fragments
//                                   +------+------+------+------+
//                                   |      |      |      |      |  K tile
//       A, staged in shared memory  +------+------+------+------+
//                       +--------+  +------+------+------+------+
//                       |        |  |      |      |      |      |
//                  rows |        |  |  0   |  1   |  2   |  3   |  subgroups, each with a grid of sum fragments
//                       |        |  |      |      |      |      |
//                       +--------+  +------+------+------+------+
//                         K tile
//
// The order in which a GEMM walks K is free, and so is the order of a tile's columns. Both are chosen here to suit
// memory: a thread loads a chunk of a line and uses it as its items of several fragments, and its sums are runs of a
// row, which it stores itself. An operand is staged, in two buffers, only where several subgroups read it: A as drawn,
// or B, or neither. Where B is quantised, a thread loads its codes of a whole K tile at once, and decodes them in f16.
#include <algorithm>

#include "gpu/kernels/gemm_tile.hpp"
#include "gpu/kernels/register_feed.hpp"
#include "gpu/kernels/register_tiling.hpp"

namespace pumice::gpu {
namespace {

constexpr int kChunk = kFragmentTiles.per_chunk();

using StepWords = std::array<std::vector<UnitWords>, 2>;  // by side and unit

// One workgroup's work.
class RegisterTile {
 public:
  RegisterTile(Context& context, const GemmProblem& problem, const RegisterTiling& tiling, const TilePlace& place)
      : context_(context), k_(context.k), problem_(problem), tiling_(tiling), place_(place) {
    while (std::ssize(sums_) < int64_t{shape_.units_down} * shape_.units_across)
      sums_.push_back(k_.var(k_.constant(Type::kSumFragment, 0)));
  }

  void run() {
    const int length = tiling_.shared_length(layout_, share_.most != 1);
    const std::optional<Memory> shared = length > 0 ? std::optional(k_.shared(Type::kU32x4, length)) : std::nullopt;
    const std::array feeds{make_feed(0, shared), make_feed(1, shared)};
    k_.when(0 < share_.count, [&] {
      for (const Feed& feed : feeds) {
        if (feed.is_staged() || feed.has_codes()) feed.fetch_k_tile(start_of(0));
      }
      for (int step = 0; step < tiling_.steps; ++step) {
        for (const int side : {1, 0}) {  // weights are least likely to be cached, so they go first
          if (!feeds.at(side).is_staged() && !feeds.at(side).has_codes()) feeds.at(side).fetch_step(step, start_of(0));
        }
      }
    });

    // Making an exit starts the epilogue's loads. A small tile has the registers to do that before the K loop.
    constexpr int kMaxEarlyElements = 16;
    const int turns = ceil_div(runs_per_band_ * shape_.units_down, shape_.k_slices);
    std::vector<TilePlace::Exit> exits;
    const auto make_exits = [&](int count) {
      while (std::ssize(exits) < std::min(count, turns)) exits.push_back(exit_of_turn(static_cast<int>(exits.size())));
    };
    if (turns * run_ <= kMaxEarlyElements) make_exits(turns);

    if (is_staged_) {
      walk_staged(feeds);
    } else {
      k_.loop(0, share_.count, 1, [&](Expr k_tile) { multiply_direct(feeds, k_tile); });
    }

    if (tiling_.rolls_epilogue) return finish_by_bands();
    const int turns_ahead = count_turns_ahead();
    make_exits(turns_ahead);
    const bool is_spilled = shared && shape_.k_slices > 1;
    if (is_spilled) spill(*shared);
    for (int turn = 0; turn < turns; ++turn) {
      make_exits(turn + turns_ahead);
      exits[turn](is_spilled ? sum_spilled(*shared, run_of_turn(turn)) : results(turn));
    }
  }

 private:
  // A residual is seldom in the cache, so as much of it is loaded at once as the operands have left registers for.
  int count_turns_ahead() const {
    constexpr int kMaxElementsAhead = 96;
    const int residuals = count_residuals(context_.job.step);
    return std::max(runs_per_band_, residuals == 0 ? 0 : kMaxElementsAhead / residuals / run_);
  }

  Expr row_of(Expr unit, Expr line) const {
    return (unit * shape_.subtiles_down + down_) * layout_.size + layout_.across(lane_group_, line);
  }
  // The column of a lane's `index`th result in a row, counted over all its units.
  Expr column_of(Expr lane, Expr index) const {
    return across_ * shape_.units_across * layout_.size + (index / run_ * layout_.lanes + lane) * run_ + index % run_;
  }
  // The column of B that a line of a right fragment must hold, so that the results come out in that order.
  Expr column_to_load(int unit, int line) const {
    const Expr along = layout_.across(lane_group_, line);
    const Expr item = along % layout_.run + along / (layout_.run * layout_.lanes) * layout_.run;
    return column_of(along / layout_.run % layout_.lanes, unit * layout_.items() + item);
  }

  Feed make_feed(int side, const std::optional<Memory>& shared) const {
    std::vector<std::vector<Expr>> lines(side == 0 ? shape_.units_down : shape_.units_across);
    for (int unit = 0; unit < std::ssize(lines); ++unit) {
      for (int line = 0; line < layout_.lines(); ++line)
        lines[unit].push_back(side == 0 ? row_of(unit, line) : column_to_load(unit, line));
    }
    std::optional<Feed::Staging> staging;
    if (shared && tiling_.is_staged.at(side))
      staging = {*shared, side == 0 ? 0 : tiling_.staged_length(layout_, 0), tiling_.stage_length(layout_), side == 0};
    TileShape tile = tiling_.tile(layout_, side);
    tile.format = fragment_tiles(context_.job.target);
    return {context_,
            (side == 0 ? problem_.left : problem_.right)(context_, place_.batch),
            tile,
            side == 0 ? place_.first_row : place_.first_column,
            std::move(lines),
            k_slice_ * tiling_.steps * layout_.lanes + lane_,
            {tiling_.steps, tiling_.joined_steps},
            staging};
  }

  Expr start_of(Expr k_tile) const { return (share_.first + k_tile) * tiling_.tile_k(layout_); }

  // Past the end, the last K tile is loaded again. A branch would cost more, as no multiply can move across it.
  Expr start_after(Expr k_tile) const { return start_of(min(k_tile + 1, share_.count - 1)); }
  bool may_follow(Expr k_tile) const { return share_.most != 1 && (k_tile + 1 < share_.count).known() != 0; }

  // Each unit's registers are loaded again as soon as their last multiply has read them.
  void multiply_direct(const std::array<Feed, 2>& feeds, Expr k_tile) const {
    const Expr next_k = start_after(k_tile);
    for (int step = 0; step < tiling_.steps; ++step) {
      const auto [rows, columns] = fragments({feeds[0].read(k_tile, step), feeds[1].read(k_tile, step)});
      for (size_t k_unit = 0; k_unit < columns[0].size(); ++k_unit) {
        for (int across = 0; across < shape_.units_across; ++across) {
          for (int down = 0; down < shape_.units_down; ++down)
            add(down, across, rows[down][k_unit], columns[across][k_unit]);
          if (k_unit + 1 == columns[0].size() && may_follow(k_tile)) feeds[1].fetch(across, step, next_k);
        }
      }
      for (int down = 0; down < shape_.units_down && may_follow(k_tile); ++down) feeds[0].fetch(down, step, next_k);
    }
  }

  void walk_staged(const std::array<Feed, 2>& feeds) const {
    k_.when(0 < share_.count, [&] {
      for (const Feed& feed : feeds) feed.stash_k_tile(0);
      for (const Feed& feed : feeds) {
        if (feed.is_staged() && may_follow(0)) feed.fetch_k_tile(start_after(0));
      }
    });
    k_.barrier();
    const int each = tiling_.k_tiles_per_iteration;
    const auto iteration = [&](Expr index) {
      for (int i = 0; i < each; ++i) multiply_staged(feeds, each * index + i, may_follow(each * index + i));
    };
    k_.loop(0, share_.count / each, 1, iteration, Unrolling::kNone);
    k_.when(share_.count % each == 1, [&] { multiply_staged(feeds, share_.count - 1, false); });
  }

  // NVIDIA's compiler tracks all of a loop's loads with one counter, so waiting for one waits for all. So each
  // iteration waits once, and then starts all the loads of the next K tile, which arrive while this one is multiplied.
  void multiply_staged(const std::array<Feed, 2>& feeds, Expr k_tile, bool has_more) const {
    const std::array readers{feeds[0].take(k_tile), feeds[1].take(k_tile)};
    for (const Feed& feed : feeds) {
      if (has_more) feed.stash_k_tile(k_tile + 1);
    }
    StepWords first;
    const auto read_first = [&](bool is_staged) {
      for (const int side : {0, 1}) {
        if (feeds.at(side).is_staged() == is_staged) first.at(side) = readers.at(side)(0);
      }
    };
    read_first(true);
    for (const Feed& feed : feeds) {
      const Expr held = feed.is_staged() ? k_tile + 1 : k_tile;
      if (has_more && may_follow(held)) feed.fetch_k_tile(start_after(held));
    }
    read_first(false);
    multiply(first);
    for (int step = 1; step < tiling_.steps; ++step) multiply({readers[0](step), readers[1](step)});
    if (has_more || shape_.k_slices > 1) k_.barrier();
  }

  void multiply(const StepWords& words) const {
    const auto [rows, columns] = fragments(words);
    for (size_t k_unit = 0; k_unit < columns[0].size(); ++k_unit) {
      for (int down = 0; down < shape_.units_down; ++down) {
        for (int across = 0; across < shape_.units_across; ++across)
          add(down, across, rows[down][k_unit], columns[across][k_unit]);
      }
    }
  }

  void add(int down, int across, Expr left, Expr right) const {
    const Var& total = sum(down, across);
    total = k_.add(Op::kMultiplyFragments, Type::kSumFragment, {left, right, total});
  }

  std::array<std::vector<Exprs>, 2> fragments(const StepWords& words) const {
    return {fragments(Type::kLeftFragment, words[0]), fragments(Type::kRightFragment, words[1])};
  }

  // By unit, and along K.
  std::vector<Exprs> fragments(Type type, const std::vector<UnitWords>& units) const {
    std::vector<Exprs> all;
    for (const UnitWords& words : units) {
      Exprs& unit = all.emplace_back();
      for (int first = 0; first < kChunk; first += layout_.items()) {
        std::vector<Half> elements;
        for (const auto [line, item] : type == Type::kLeftFragment ? layout_.left : layout_.right)
          elements.push_back({words[line][(first + item) / 2], (first + item) % 2});
        unit.push_back(compose_fragment(type, elements));
      }
    }
    return all;
  }

  const Var& sum(int down, int across) const { return sums_[down * shape_.units_across + across]; }

  // A thread's runs are numbered by band, line and column.
  Exprs results(int index) const {
    const int line = index / runs_per_line_ % layout_.lines();
    Exprs components;
    for (int i = index % runs_per_line_ * run_; std::ssize(components) < run_; ++i)
      components.push_back(
          layout_.element(sum(index / runs_per_band_, i / layout_.items()), {line, i % layout_.items()}));
    return components;
  }

  TilePlace::Exit exit_of(Expr band, Expr index, Expr is_wanted) const {
    return place_.exit(row_of(band, index / runs_per_line_), column_of(lane_, index % runs_per_line_ * run_), run_,
                       is_wanted);
  }

  // Subgroups that hold slices of K for the same results take turns with the epilogue.
  Expr run_of_turn(int turn) const {
    const int runs = runs_per_band_ * shape_.units_down;
    const Expr index = turn * shape_.k_slices + k_slice_;
    return (turn + 1) * shape_.k_slices <= runs ? index : min(index, runs - 1);
  }
  TilePlace::Exit exit_of_turn(int turn) const {
    const Expr index = run_of_turn(turn);
    const bool is_whole = (turn + 1) * shape_.k_slices <= runs_per_band_ * shape_.units_down;
    return exit_of(index / runs_per_band_, index % runs_per_band_,
                   is_whole ? Expr(true) : index == turn * shape_.k_slices + k_slice_);
  }

  void spill(Memory shared) const {
    for (int index = 0; index < runs_per_band_ * shape_.units_down; ++index) {
      Exprs words = results(index);
      for (Expr& word : words) word = bitcast(word, Type::kU32);
      words.resize(4, 0);
      shared.store(index * k_.threads() + k_.thread(), k_.add(Op::kCompose, Type::kU32x4, words));
    }
    k_.barrier();
  }

  Exprs sum_spilled(Memory shared, Expr index) const {
    const int layer = k_.threads() / shape_.k_slices;
    Exprs totals(run_, 0);
    for (int k_slice = 0; k_slice < shape_.k_slices; ++k_slice) {
      const Expr chunk = shared[index * k_.threads() + k_.thread() % layer + k_slice * layer];
      for (int i = 0; i < run_; ++i) {
        const Expr part = bitcast(extract(chunk, i), Type::kF32);
        totals[i] = k_slice == 0 ? part : relaxed_add(totals[i], part);
      }
    }
    return totals;
  }

  void finish_by_bands() const {
    std::vector<Var> held;
    while (std::ssize(held) < int64_t{runs_per_band_} * run_) held.push_back(k_.var(Type::kF32));
    k_.loop(0, shape_.units_down, 1, [&](Expr band) {
      std::vector<TilePlace::Exit> exits;
      for (int index = 0; index < runs_per_band_; ++index) exits.push_back(exit_of(band, index, true));
      for (int down = 0; down < shape_.units_down; ++down) {  // registers cannot be indexed at run time
        k_.when(band == down, [&] {
          auto next = held.begin();
          for (int index = 0; index < runs_per_band_; ++index) {
            for (const Expr result : results(down * runs_per_band_ + index)) *next++ = result;
          }
        });
      }
      for (auto first = held.begin(); const TilePlace::Exit& exit : exits) {
        exit({first, first + run_});
        first += run_;
      }
    });
  }

  Context& context_;
  Kernel& k_;
  const GemmProblem& problem_;
  const RegisterTiling& tiling_;
  const TilePlace& place_;
  const FragmentLayout& layout_ = *context_.job.fragment_layout;
  const TilePartition& shape_ = tiling_.partition;
  const bool is_staged_ = tiling_.is_staged[0] || tiling_.is_staged[1];
  const KShare share_{context_, problem_.k_extent, tiling_.tile_k(layout_), place_.split, tiling_.splits};
  const int run_ = tiling_.run(layout_);
  const int runs_per_line_ = shape_.units_across * layout_.items() / run_;
  const int runs_per_band_ = layout_.lines() * runs_per_line_;
  const Expr lane_ = k_.thread() % layout_.lanes;
  const Expr lane_group_ = k_.thread() / layout_.lanes % layout_.lane_groups;
  const Expr subgroup_ = k_.thread() / (layout_.lanes * layout_.lane_groups);
  const Expr across_ = subgroup_ % shape_.subtiles_across;
  const Expr down_ = subgroup_ / shape_.subtiles_across % shape_.subtiles_down;
  const Expr k_slice_ = subgroup_ / (shape_.subtiles_across * shape_.subtiles_down) % shape_.k_slices;
  std::vector<Var> sums_;
};

}  // namespace

plan::Kernel generate_register_gemm(const Job& job, const GemmProblem& problem, const RegisterTiling& tiling) {
  const FragmentLayout& layout = *job.fragment_layout;
  return launch_tiles(
      job, problem, {tiling.tile(layout, 0).outer, tiling.tile(layout, 1).outer, tiling.splits},
      tiling.partition.subtiles() * job.target.subgroup_size, tiling.describe(layout),
      [&](Context& context, const TilePlace& place) { RegisterTile(context, problem, tiling, place).run(); });
}

}  // namespace pumice::gpu
