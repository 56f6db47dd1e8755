// Copying a block of elements from any strides to any others.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/axis_map.hpp"
#include "cpu/simd/simd.hpp"

namespace pumice::cpu {

/// Element [line, column] lies `line * stride + column * step` elements from `data`.
template <typename Void>
struct Strided {
  Void* data = nullptr;
  int64_t stride = 0;
  int64_t step = 1;
};

void copy_block(const Simd& simd, size_t element_bytes, int64_t lines, int64_t width, Strided<const void> from,
                Strided<void> to);

/// A rectangle of indices.
struct Block {
  Range lines;
  Range columns;
};

/// Cuts `block` where either axis leaves a run. `visit(part, offset)` gets each part, counted from the block's
/// corner, and the offset of the part's own corner.
template <typename Visit>
void for_each_strided_part(const AxisMap& outer, const AxisMap& inner, const Block& block, const Visit& visit) {
  outer.for_each_run(block.lines, [&](Range lines) {
    const int64_t line_offset = outer.offset(lines.begin);
    inner.for_each_run(block.columns, [&](Range columns) {
      visit(Block{{lines.begin - block.lines.begin, lines.count}, {columns.begin - block.columns.begin, columns.count}},
            line_offset + inner.offset(columns.begin));
    });
  });
}

/// Copies the block of a matrix that starts at `origin` to lines that are `stride` apart.
void gather_block(const Simd& simd, size_t element_bytes, const void* origin, const AxisMap& outer,
                  const AxisMap& inner, const Block& block, void* to, int64_t stride);

}  // namespace pumice::cpu
