// Index arithmetic on known sizes: ranges, the offsets along an axis, and even cuts.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/integers.hpp"

namespace pumice::cpu {

struct Range {
  int64_t begin = 0;
  int64_t count = 0;

  int64_t end() const { return begin + count; }
};

/// `extent` indices in parts of `size`, of which the last may be shorter.
struct Cuts {
  int64_t extent = 0;
  int64_t size = 1;

  /// As few parts of at most about `limit` as can be, as equal as can be while their size is a multiple of `unit`.
  static Cuts even(int64_t extent, int64_t limit, int64_t unit = 1) {
    const int64_t units = std::max<int64_t>(1, ceil_div(extent, unit));
    const int64_t parts = ceil_div(units, std::max<int64_t>(1, limit / unit));
    return {extent, std::clamp<int64_t>(extent, 1, ceil_div(units, parts) * unit)};
  }

  /// An empty extent is one empty part.
  int64_t count() const { return std::max<int64_t>(1, ceil_div(extent, size)); }
  Range operator[](int64_t part) const { return {part * size, std::min(size, extent - part * size)}; }
};

/// From an index to an offset: a plan::AxisLayout whose sizes are known.
class AxisMap {
 public:
  struct Digit {
    int64_t extent = 1;
    int64_t stride = 0;
  };

  AxisMap() = default;
  AxisMap(int64_t extent, int64_t stride) { append(extent, stride); }

  /// Adds less significant digits, merging them with the last where they can be one.
  void append(int64_t extent, int64_t stride);
  void append(const AxisMap& inner);

  const std::vector<Digit>& digits() const { return digits_; }
  int64_t extent() const { return extent_; }
  bool is_strided() const { return run() == extent_; }
  bool is_uniform() const { return is_strided() && stride() == 0; }
  /// Within a run, each index is one stride further than the last.
  int64_t run() const { return last_.extent; }
  int64_t stride() const { return last_.stride; }

  int64_t offset(int64_t index) const { return is_strided() ? index * stride() : offset_by_digits(index); }
  void write_offsets(Range range, int64_t* offsets) const;

  /// The part of `range` that lies in the run where it begins.
  Range first_run(Range range) const {
    return is_strided() ? range : Range{range.begin, std::min(range.count, run() - range.begin % run())};
  }

  template <typename Visit>
  void for_each_run(Range range, const Visit& visit) const {
    while (range.count > 0) {
      const Range part = first_run(range);
      visit(part);
      range = {part.end(), range.count - part.count};
    }
  }

 private:
  int64_t offset_by_digits(int64_t index) const;

  std::vector<Digit> digits_;
  Digit last_;  // A copy, since a routine that runs once for each token would find `digits_` in no cache.
  int64_t extent_ = 1;
};

}  // namespace pumice::cpu
