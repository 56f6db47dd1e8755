// A step's space as the interpreter walks it: lines, each of which is worked on as vectors.
#pragma once

#include <optional>
#include <vector>

#include "cpu/routine.hpp"

namespace pumice::cpu {

/// Every view has two axes: from line to line, and along a line.
struct Space {
  int64_t lines = 0;
  int64_t width = 0;
  /// The way that the step's columns run, which is the way that it reduces.
  Direction direction = Direction::kAlongLines;

  std::vector<std::optional<View>> reads;  ///< For each instruction.
  std::vector<View> writes;                ///< For each store.

  /// With a line for each of the step's rows.
  Space(const plan::Step& step, Specializer& specializer);

  /// For a step with no anchor, turns the space so that lines lie along memory. A map's is factored anew.
  void arrange(const plan::Step& step);

  std::vector<View*> views();
  /// Whether some view lies across the lines, so that blocks should be squarish and be transposed.
  bool has_transposes();

 private:
  void swap_axes();
  bool refactor();
};

}  // namespace pumice::cpu
