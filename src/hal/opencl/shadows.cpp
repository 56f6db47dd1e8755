// Keeping mapped buffers in step with the device.
#include "hal/opencl/shadows.hpp"

#include <algorithm>

namespace pumice::hal::opencl {

void ShadowRanges::add(Range added) {
  std::erase_if(ranges_, [&](const Range& range) {
    if (range.block != added.block || range.end < added.begin || added.end < range.begin) return false;
    added = {added.block, std::min(range.begin, added.begin), std::max(range.end, added.end)};
    return true;
  });
  ranges_.push_back(added);
}

void ShadowRanges::add(const BufferRange& range, const Context& context) {
  const Block& block = Buffer::of(range, context).block();
  if (block.shadow() != nullptr && range.size > 0) add({&block, range.offset, range.offset + range.size});
}

void ShadowRanges::add(const ShadowRanges& other) {
  for (const Range& range : other.ranges_) add(range);
}

void ShadowRanges::remove(const ShadowRanges& other) {
  for (const Range& hole : other.ranges_) {
    std::vector<Range> kept;
    for (const Range& range : ranges_) {
      if (range.block != hole.block) {
        kept.push_back(range);
        continue;
      }
      if (range.begin < hole.begin) kept.push_back({range.block, range.begin, std::min(range.end, hole.begin)});
      if (hole.end < range.end) kept.push_back({range.block, std::max(range.begin, hole.end), range.end});
    }
    ranges_ = std::move(kept);
  }
}

void ShadowRanges::upload(Context& context, cl_command_queue queue) const {
  for (const auto& [block, begin, end] : ranges_) {
    context.check(context.api().enqueue_write(queue, block->handle(), CL_FALSE, begin, end - begin,
                                              block->shadow() + begin, 0, nullptr, nullptr),
                  "upload mapped memory");
  }
}

void ShadowRanges::download(Context& context, cl_command_queue queue) const {
  for (const auto& [block, begin, end] : ranges_) {
    context.check(context.api().enqueue_read(queue, block->handle(), CL_FALSE, begin, end - begin,
                                             block->shadow() + begin, 0, nullptr, nullptr),
                  "download mapped memory");
  }
}

}  // namespace pumice::hal::opencl
