// The matrix product for devices whose fragment layout is known.
//
// The order in which a product walks its depth is free, and so is the order of a tile's columns. Both are chosen here
// to suit memory: a thread loads a chunk of a line and uses it as its items of several fragments, and its sums are runs
// of a row, which it stores itself. An operand passes through shared memory only where that saves loading it twice.
#include <algorithm>

#include "gpu/kernels/gemm_tile.hpp"
#include "gpu/kernels/register_tiling.hpp"

namespace pumice::gpu {
namespace {

constexpr int kChunk = chunk_size(true);

// A thread's chunk of each of its lines of a unit, as f16 pairs.
using UnitWords = std::vector<std::vector<Expr>>;

// The same words, dealt out in turn from each line. That is their order in the registers of a left fragment on NVIDIA's
// GPUs, so a chunk that is staged this way is one fragment, and none of its readers moves a register.
UnitWords interleaved(const UnitWords& lines) {
  UnitWords chunks(lines.size());
  for (size_t i = 0; i < 4 * lines.size(); ++i) chunks[i / 4].push_back(lines[i % lines.size()][i / lines.size()]);
  return chunks;
}

UnitWords deinterleaved(const UnitWords& chunks) {
  UnitWords lines(chunks.size());
  for (size_t i = 0; i < 4 * chunks.size(); ++i) lines[i % chunks.size()].push_back(chunks[i / 4][i % 4]);
  return lines;
}

// Brings one operand to a worker's registers, step by step.
class Feed {
 public:
  struct Staging {
    Memory memory;
    int base = 0;
    int stage_length = 0;
    bool interleaves = false;
  };

  // `lines` are this thread's within the tile, by unit. `chunk` is its first within a slab.
  Feed(Context& context, const MatrixSource& source, const TileShape& shape, Expr first_outer, std::vector<Lanes> lines,
       Expr chunk, int ahead, std::optional<Staging> staging)
      : k_(context.k), shape_(shape), used_{std::move(lines), chunk}, staging_(staging), slabs_(staging ? 1 : ahead) {
    loaded_ = staging ? share_of_slab(*context.job.fragment_layout) : used_;
    for (const Lanes& unit : loaded_.lines)
      loaders_.emplace_back(context, source, shape, first_outer, unit, loaded_.chunk);
    for (std::vector<TileLoader::Slab>& slabs : slabs_) {
      for (const TileLoader& loader : loaders_) slabs.push_back(loader.make_slab());
    }
  }

  void fetch_slab(Expr first_depth) const {
    for (size_t unit = 0; staging_ && unit < loaders_.size(); ++unit)
      loaders_[unit].fetch(slabs_[0][unit], first_depth);
  }

  void stash_slab(Expr slab) const {
    if (!staging_) return;
    const SharedTile tile = tile_of(*staging_, slab);
    for (size_t unit = 0; unit < loaders_.size(); ++unit) {
      const UnitWords chunks = staging_->interleaves ? interleaved(fetched(unit, 0)) : fetched(unit, 0);
      for (size_t i = 0; i < chunks.size(); ++i)
        tile.memory.store(tile.at(loaded_.lines[unit][i], loaded_.chunk),
                          k_.add(Op::kCompose, Type::kU32x4, chunks[i]));
    }
  }

  void fetch_step(size_t unit, int step, Expr first_depth) const {
    if (!staging_) loaders_[unit].fetch(slabs_[step % slabs_.size()][unit], first_depth + step * shape_.team * kChunk);
  }

  UnitWords read(size_t unit, Expr slab, int step) const {
    if (!staging_) return fetched(unit, step);
    const SharedTile tile = tile_of(*staging_, slab);
    UnitWords chunks;
    for (const Expr line : used_.lines[unit]) {
      const Expr chunk = tile.memory[tile.at(line, used_.chunk + step * shape_.team)];
      chunks.push_back({extract(chunk, 0), extract(chunk, 1), extract(chunk, 2), extract(chunk, 3)});
    }
    return staging_->interleaves ? deinterleaved(chunks) : chunks;
  }

 private:
  // One chunk of a team's lines, in each of some units.
  struct Share {
    std::vector<Lanes> lines;
    Expr chunk = 0;
  };

  // Neighbouring threads load a whole line.
  Share share_of_slab(const FragmentLayout& layout) const {
    const int per_line = shape_.chunks_per_line();
    Share share{{}, k_.thread() % per_line};
    for (int first = 0; first < shape_.outer / layout.lines(); first += k_.threads() / per_line) {
      const Expr team = first + k_.thread() / per_line;
      Lanes& unit = share.lines.emplace_back();
      for (int line = 0; line < layout.lines(); ++line)
        unit.push_back(team / layout.teams * layout.size + layout.across(team % layout.teams, line));
    }
    return share;
  }

  UnitWords fetched(size_t unit, int step) const {
    UnitWords words;
    for (size_t line = 0; line < loaded_.lines[unit].size(); ++line)
      words.push_back(loaders_[unit].words(slabs_[step % slabs_.size()][unit], line));
    return words;
  }

  SharedTile tile_of(const Staging& staging, Expr slab) const {
    return {shape_, staging.memory, staging.base + slab % 2 * staging.stage_length};
  }

  Kernel& k_;
  TileShape shape_;
  Share used_;
  Share loaded_;
  std::optional<Staging> staging_;
  std::vector<TileLoader> loaders_;                   // by unit
  std::vector<std::vector<TileLoader::Slab>> slabs_;  // by step ahead, and by unit
};

// One group's work.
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
    start_feeds(feeds);

    // Making an exit starts the epilogue's loads. A small tile has the registers to do that before the product.
    constexpr int kMaxEarlyElements = 16;
    const int turns = ceil_div(runs_per_band_ * shape_.units_down, shape_.workers_deep);
    std::vector<TilePlace::Exit> exits;
    const auto make_exits = [&](int count) {
      while (std::ssize(exits) < std::min(count, turns)) exits.push_back(exit_of_turn(static_cast<int>(exits.size())));
    };
    if (turns * run_ <= kMaxEarlyElements) make_exits(turns);

    if (is_staged_) {
      k_.when(0 < share_.count, [&] { stage(feeds, 0); });
      k_.barrier();
    }
    k_.loop(0, share_.count, 1, [&](Expr slab) { multiply_slab(feeds, slab); });

    if (tiling_.rolls_epilogue) return finish_by_bands();
    const int turns_ahead = count_turns_ahead();
    make_exits(turns_ahead);
    const bool is_spilled = shared && shape_.workers_deep > 1;
    if (is_spilled) {
      if (is_staged_) k_.barrier();
      spill(*shared);
    }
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
    return (unit * shape_.workers_down + down_) * layout_.size + layout_.across(team_, line);
  }
  // The column of a member's `index`th result in a row, counted over all its units.
  Expr column_of(Expr member, Expr index) const {
    return across_ * shape_.units_across * layout_.size + (index / run_ * layout_.members + member) * run_ +
           index % run_;
  }
  // The column that a line of a right fragment must hold for that to be so.
  Expr column_to_load(int unit, int line) const {
    const Expr along = layout_.across(team_, line);
    const Expr item = along % layout_.run + along / (layout_.run * layout_.members) * layout_.run;
    return column_of(along / layout_.run % layout_.members, unit * layout_.items() + item);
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
    return {context_,
            (side == 0 ? problem_.left : problem_.right)(context_, place_.batch, true),
            tiling_.tile(layout_, side),
            side == 0 ? place_.first_row : place_.first_column,
            std::move(lines),
            deep_ * tiling_.steps * layout_.members + member_,
            tiling_.ahead,
            staging};
  }

  Expr depth_of(Expr slab) const { return (share_.first + slab) * tiling_.depth(layout_); }

  void start_feeds(const std::array<Feed, 2>& feeds) const {
    k_.when(0 < share_.count, [&] {
      for (const Feed& feed : feeds) feed.fetch_slab(depth_of(0));
      for (int step = 0; step < tiling_.ahead; ++step) {
        for (int unit = 0; unit < shape_.units_across; ++unit) feeds[1].fetch_step(unit, step, depth_of(0));
        for (int unit = 0; unit < shape_.units_down; ++unit) feeds[0].fetch_step(unit, step, depth_of(0));
      }
    });
  }

  // Past the end, the last slab is loaded again. A branch would cost more, as no product can move across it.
  Expr depth_after(Expr slab) const { return depth_of(min(slab + 1, share_.count - 1)); }

  void stage(const std::array<Feed, 2>& feeds, Expr slab) const {
    for (const Feed& feed : feeds) feed.stash_slab(slab);
    if (share_.most == 1 || (share_.most == 2 && !slab.known())) return;
    for (const Feed& feed : feeds) feed.fetch_slab(depth_after(slab));
  }

  // The barrier comes before the last step's products, which then cover the wait for the next slab's first reads.
  void multiply_slab(const std::array<Feed, 2>& feeds, Expr slab) const {
    const bool has_more = share_.most != 1;
    const Expr next_depth = depth_after(slab);
    for (int step = 0; step < tiling_.steps; ++step) {
      const bool is_last = step == tiling_.steps - 1;
      if (is_staged_ && has_more && (tiling_.stages_late ? is_last : step == 0)) stage(feeds, slab + 1);
      std::vector<UnitWords> left;
      std::vector<UnitWords> right;
      for (int unit = 0; unit < shape_.units_down; ++unit) left.push_back(feeds[0].read(unit, slab, step));
      for (int unit = 0; unit < shape_.units_across; ++unit) right.push_back(feeds[1].read(unit, slab, step));
      if (is_staged_ && has_more && is_last) k_.barrier();

      const auto refill = [&, later = step + tiling_.ahead](const Feed& feed, int unit) {
        if (later < tiling_.steps) {
          feed.fetch_step(unit, later, depth_of(slab));
        } else if (has_more) {
          feed.fetch_step(unit, later - tiling_.steps, next_depth);
        }
      };
      const std::vector<Lanes> rows = fragments(Type::kLeftFragment, left);
      const std::vector<Lanes> columns = fragments(Type::kRightFragment, right);
      for (size_t deep = 0; deep < columns[0].size(); ++deep) {
        for (int across = 0; across < shape_.units_across; ++across) {
          for (int down = 0; down < shape_.units_down; ++down) {
            const Var& total = sum(down, across);
            total =
                k_.add(Op::kMultiplyFragments, Type::kSumFragment, {rows[down][deep], columns[across][deep], total});
          }
          if (deep + 1 == columns[0].size()) refill(feeds[1], across);
        }
      }
      for (int down = 0; down < shape_.units_down; ++down) refill(feeds[0], down);
    }
  }

  // By unit, and along the depth.
  std::vector<Lanes> fragments(Type type, const std::vector<UnitWords>& units) const {
    std::vector<Lanes> all;
    for (const UnitWords& words : units) {
      Lanes& unit = all.emplace_back();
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
  Lanes results(int index) const {
    const int line = index / runs_per_line_ % layout_.lines();
    Lanes lanes;
    for (int i = index % runs_per_line_ * run_; std::ssize(lanes) < run_; ++i)
      lanes.push_back(layout_.element(sum(index / runs_per_band_, i / layout_.items()), {line, i % layout_.items()}));
    return lanes;
  }

  TilePlace::Exit exit_of(Expr band, Expr index, Expr is_wanted) const {
    return place_.exit(row_of(band, index / runs_per_line_), column_of(member_, index % runs_per_line_ * run_), run_,
                       is_wanted);
  }

  // Workers that share the depth share the runs too.
  Expr run_of_turn(int turn) const {
    const int runs = runs_per_band_ * shape_.units_down;
    const Expr index = turn * shape_.workers_deep + deep_;
    return (turn + 1) * shape_.workers_deep <= runs ? index : min(index, runs - 1);
  }
  TilePlace::Exit exit_of_turn(int turn) const {
    const Expr index = run_of_turn(turn);
    const bool is_whole = (turn + 1) * shape_.workers_deep <= runs_per_band_ * shape_.units_down;
    return exit_of(index / runs_per_band_, index % runs_per_band_,
                   is_whole ? Expr(true) : index == turn * shape_.workers_deep + deep_);
  }

  void spill(Memory shared) const {
    for (int index = 0; index < runs_per_band_ * shape_.units_down; ++index) {
      Lanes words = results(index);
      for (Expr& word : words) word = bitcast(word, Type::kU32);
      words.resize(4, 0);
      shared.store(index * k_.threads() + k_.thread(), k_.add(Op::kCompose, Type::kU32x4, words));
    }
    k_.barrier();
  }

  Lanes sum_spilled(Memory shared, Expr index) const {
    const int layer = k_.threads() / shape_.workers_deep;
    Lanes totals(run_, 0);
    for (int deep = 0; deep < shape_.workers_deep; ++deep) {
      const Expr chunk = shared[index * k_.threads() + k_.thread() % layer + deep * layer];
      for (int i = 0; i < run_; ++i) {
        const Expr part = bitcast(extract(chunk, i), Type::kF32);
        totals[i] = deep == 0 ? part : totals[i] + part;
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
      for (int down = 0; down < shape_.units_down; ++down) {  // registers have no index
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
  const ProductShape& shape_ = tiling_.product;
  const bool is_staged_ = tiling_.is_staged[0] || tiling_.is_staged[1];
  const DepthShare share_{context_, problem_.depth, tiling_.depth(layout_), 0, 1};
  const int run_ = tiling_.run(layout_);
  const int runs_per_line_ = shape_.units_across * layout_.items() / run_;
  const int runs_per_band_ = layout_.lines() * runs_per_line_;
  const Expr member_ = k_.thread() % layout_.members;
  const Expr team_ = k_.thread() / layout_.members % layout_.teams;
  const Expr worker_ = k_.thread() / (layout_.members * layout_.teams);
  const Expr across_ = worker_ % shape_.workers_across;
  const Expr down_ = worker_ / shape_.workers_across % shape_.workers_down;
  const Expr deep_ = worker_ / (shape_.workers_across * shape_.workers_down) % shape_.workers_deep;
  std::vector<Var> sums_;
};

}  // namespace

plan::Kernel generate_register_gemm(const Job& job, const GemmProblem& problem, const RegisterTiling& tiling) {
  const FragmentLayout& layout = *job.fragment_layout;
  return launch_tiles(
      job, problem, {tiling.tile(layout, 0).outer, tiling.tile(layout, 1).outer},
      tiling.product.workers() * job.target.subgroup_size, tiling.describe(layout),
      [&](Context& context, const TilePlace& place) { RegisterTile(context, problem, tiling, place).run(); });
}

}  // namespace pumice::gpu
