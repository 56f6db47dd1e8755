// Index arithmetic on known sizes: ranges, the offsets along an axis, and even cuts.
#include "cpu/axis_map.hpp"

namespace pumice::cpu {

void AxisMap::append(int64_t extent, int64_t stride) {
  if (extent == 1) return;
  extent_ = std::max<int64_t>(0, extent_ * extent);
  if (extent_ == 0) {
    digits_ = {{0, 0}};
  } else if (!digits_.empty() && digits_.back().stride == extent * stride) {
    digits_.back() = {run() * extent, stride};
  } else {
    digits_.push_back({extent, stride});
  }
  last_ = digits_.back();
}

void AxisMap::append(const AxisMap& inner) {
  for (const Digit& digit : inner.digits_) append(digit.extent, digit.stride);
}

int64_t AxisMap::offset_by_digits(int64_t index) const {
  int64_t offset = 0;
  for (size_t digit = digits_.size() - 1; digit > 0; --digit) {
    offset += index % digits_[digit].extent * digits_[digit].stride;
    index /= digits_[digit].extent;
  }
  return offset + index * digits_.front().stride;
}

void AxisMap::write_offsets(Range range, int64_t* offsets) const {
  for_each_run(range, [&](Range part) {
    const int64_t first = offset(part.begin), step = stride();
    for (int64_t index = 0; index < part.count; ++index) *offsets++ = first + index * step;
  });
}

}  // namespace pumice::cpu
