// The keys or values of attention, read where they lie: in any float type, and perhaps in pages.
#include "cpu/anchors/key_rows.hpp"

#include <numeric>

#include "cpu/body/loops.hpp"
#include "cpu/copy.hpp"

namespace pumice::cpu {

KeyRows::KeyRows(const plan::Anchor& anchor, size_t operand, int64_t most_keys, Specializer& specializer,
                 WorkspaceLayout& workspace)
    : simd_(specializer.simd()),
      view_(specializer.view(anchor.operands[operand])),
      pages_(Lookup::of(anchor, operand, specializer)),
      element_bytes_(static_cast<int64_t>(size_of(view_.dtype))) {
  if (!is_half(view_.dtype)) return;
  widen_ = find_conversion(simd_, view_.dtype, DType::kF32);
  if (view_.axes[2].stride() != 1) halves_ = workspace.reserve<uint16_t>(most_keys * width());
}

int64_t KeyRows::shared_batches() const {
  return std::gcd(uniform_run(view_.axes[0]), pages_ ? uniform_run(pages_->indices.axes[0]) : 0);
}

template <typename Visit>
void KeyRows::for_each_run(int64_t batch, Range keys, Bindings bindings, const Visit& visit) const {
  const AxisMap& axis = view_.axes[1];
  const int64_t origin = view_.offset + view_.axes[0].offset(batch);
  while (keys.count > 0) {
    Range part = axis.first_run(keys);
    int64_t offset = origin + axis.offset(part.begin);
    if (pages_) {
      const int64_t page = uniform_run(pages_->indices.axes[1]);
      part.count = std::min(part.count, page - part.begin % page);
      offset += pages_->index(batch, part.begin, bindings) * pages_->stride;
    }
    visit(part, bindings[view_.binding] + offset * element_bytes_);
    keys = {part.end(), keys.count - part.count};
  }
}

void KeyRows::copy(int64_t batch, Range keys, Bindings bindings, std::byte* workspace, float* to) const {
  const int64_t stride = view_.axes[1].stride(), step = view_.axes[2].stride();
  for_each_run(batch, keys, bindings, [&](Range part, const std::byte* from) {
    float* rows = to + (part.begin - keys.begin) * width();
    if (widen_ == nullptr)
      return copy_block(simd_, sizeof(float), part.count, width(), {from, stride, step}, {rows, width()});
    Operand halves = {from, stride};
    if (step != 1) {
      copy_block(simd_, sizeof(uint16_t), part.count, width(), {from, stride, step}, {halves_.in(workspace), width()});
      halves = {halves_.in(workspace), width()};
    }
    widen_({part.count, width(), {halves, halves, halves}, rows, width()});
  });
}

void KeyRows::prefetch(int64_t batch, Range keys, Bindings bindings) const {
  if (view_.axes[2].stride() != 1) return;
  const int64_t stride = view_.axes[1].stride() * element_bytes_, bytes = width() * element_bytes_;
  for_each_run(batch, keys, bindings, [&](Range part, const std::byte* from) {
    for (int64_t key = 0; key < part.count; ++key) {
      for (int64_t line = 0; line < bytes; line += 64) __builtin_prefetch(from + key * stride + line, 0, 2);
      asm volatile("");  // or g++ removes the whole function, as having no effect
    }
  });
}

}  // namespace pumice::cpu
