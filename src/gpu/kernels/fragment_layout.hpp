// Which thread of a subgroup holds which element of a cooperative-matrix fragment.
//
// Vulkan leaves that to the driver, so a kernel asks the device. Where the answer has the form below, kernels build
// fragments from what each thread loaded, and use sums where they lie, with no trip through shared memory.
//
// A fragment has *lines*: the rows of a left one and of a sum, and the columns of a right one. A *team* of neighbouring
// threads shares some lines, and each of its *members* has some *items* of each.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "gpu/lang/kernel.hpp"
#include "hal/hal.hpp"

namespace pumice::gpu {

struct FragmentLayout {
  /// One of a thread's elements.
  struct Place {
    int line = 0;
    int item = 0;
  };

  int size = 0;  ///< Of each side of every fragment.
  int teams = 0;
  int members = 0;
  int run = 0;              ///< So many items lie side by side.
  std::vector<Place> left;  ///< By element.
  std::vector<Place> right;
  std::vector<Place> sum;

  int lines() const { return size / teams; }
  int items() const { return size / members; }

  /// Which line of the fragment a team's own `line` is.
  Expr across(Expr team, Expr line) const { return team + teams * line; }
  /// How far along its line a member's item lies.
  Expr along(Expr member, Expr item) const { return item % run + run * (member + members * (item / run)); }

  /// This thread's element of a sum.
  Expr element(Expr fragment, Place place) const;
};

/// An f16, as one half of a word.
struct Half {
  Expr word;
  int which = 0;
};

/// A left or right fragment, from this thread's elements in their order.
Expr compose_fragment(Type type, std::span<const Half> elements);

/// Runs a small kernel to find out. Gives nothing if the device's layout has another form.
std::optional<FragmentLayout> find_fragment_layout(hal::Device& device);

}  // namespace pumice::gpu
