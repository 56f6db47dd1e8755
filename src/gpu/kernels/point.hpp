// A step's body at one place in its space. This is how fused work gets into every kind of kernel.
#pragma once

#include <optional>
#include <vector>

#include "gpu/kernels/context.hpp"

namespace pumice::gpu {

/// Covers `width` columns, which must divide both the step's columns and `column`, and must exist. Instructions are
/// emitted when they are first asked for, so that must happen in a block that all later uses can see.
class Point {
 public:
  Point(Context& context, const plan::Step& step, Expr row, Expr column, int width);
  Point(Context& context, Expr row, Expr column, int width) : Point(context, context.job.step, row, column, width) {}

  /// One component if all would be the same, and else `width`.
  const Exprs& operator[](plan::InstructionId id);
  /// Supplies what only the kernel can: the result of a reduction.
  void set(plan::InstructionId id, Exprs components) { values_[id] = std::move(components); }
  void set_anchor(Exprs components);
  Expr offset(const plan::Layout& layout, int component = 0);

  /// Starts the body's loads, so that their latency passes while the kernel does something else.
  void prefetch();
  /// Does those of the step's stores that are, or are not, once per row.
  void store(Expr is_wanted, bool once_per_row = false);
  /// Runs the epilogue on the anchor's results.
  void finish(Exprs anchored, Expr is_wanted);

 private:
  bool is_uniform(const plan::Layout& layout) const;
  Exprs compute(const plan::Instruction& instruction);
  Exprs load(const plan::Access& from, const Exprs& shifts, bool shifts_keep_runs);
  Exprs look_up(const plan::body::Lookup& lookup);
  void scatter(const plan::Access& to, const plan::Store::Index& index, const Exprs& value, Expr is_wanted);

  Context* context_;
  const plan::Step* step_;
  Expr row_;
  Expr column_;
  int width_;
  std::vector<std::optional<Exprs>> values_;
};

/// The width that moves 16 bytes of the step's narrowest float tensor, if its columns allow.
int natural_width(const Job& job);

/// A part of a row of the anchor's results, which may hang over the edge of the matrix, on its way to the epilogue.
class Outlet {
 public:
  /// Covers `count` columns from `column`, counted from `first_column` in the step's space, of which those below `end`
  /// exist. `row` must exist. `count` is a power of two that divides `column`.
  Outlet(Context& context, Expr row, Expr is_wanted, Expr first_column, Expr column, int count, const Size& end,
         bool may_overhang = true);

  void finish(const Exprs& results);

 private:
  int width_;
  std::vector<std::pair<Point, Expr>> points_;
};

}  // namespace pumice::gpu
