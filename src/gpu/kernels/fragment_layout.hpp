// Which thread of a subgroup holds which element of a cooperative-matrix fragment.
//
// Vulkan leaves that to the driver, so a kernel asks the device. Where the answer has the form below, kernels build
// fragments from what each thread loaded, and use sums where they lie, with no detour through shared memory.
//
// A fragment has *lines*: the rows of a left one and of a sum, and the columns of a right one. A *lane group*, some
// neighbouring threads of the subgroup, shares some lines, and each of its lanes holds some *items* of each. NVIDIA's
// 16 x 16 fragments have 8 lane groups of 4 lanes, and runs of 2. The lane that holds each element is:
//
//    column   0 1 2 3 4 5 6 7 8 9 ...
//    line 0   0 0 1 1 2 2 3 3 0 0 ...   of lane group 0, which has line 8 too
//    line 1   0 0 1 1 2 2 3 3 0 0 ...   of lane group 1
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
  int lane_groups = 0;
  int lanes = 0;
  int run = 0;              ///< How many of a lane's items lie side by side.
  std::vector<Place> left;  ///< The place of each of a thread's elements, in the driver's order.
  std::vector<Place> right;
  std::vector<Place> sum;

  int lines() const { return size / lane_groups; }
  int items() const { return size / lanes; }

  /// Which line of the fragment a lane group's own `line` is.
  Expr across(Expr lane_group, Expr line) const { return lane_group + lane_groups * line; }
  /// How far along its line a lane's item lies.
  Expr along(Expr lane, Expr item) const { return item % run + run * (lane + lanes * (item / run)); }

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
