// The right operand of a GEMM, as panels that its kernels can read.
#include "cpu/anchors/panels.hpp"

#include <cstdlib>
#include <numeric>

namespace pumice::cpu {
namespace {

/// Finds the parts of a packed constant whose elements are floats or words.
class PackedWords {
 public:
  PackedWords(const View& b, int64_t k, const Simd& simd)
      : binding_(b.binding),
        lanes_(simd.lanes),
        k_(k),
        matrix_(k * round_up(b.axes[2].extent(), simd.lanes)),
        end_(b.axes[0].extent() * matrix_) {}

  void point(int64_t batch, const Block& part, Bindings bindings, PanelGemm& gemm) const {
    const int64_t width = round_up(part.columns.count, lanes_), count = part.lines.count * width;
    const int64_t start = batch * matrix_ + part.columns.begin * k_ + part.lines.begin * width;
    gemm.b = reinterpret_cast<const float*>(bindings[binding_]) + start;
    gemm.b_stride = width;
    gemm.upcoming = gemm.b + count;
    gemm.upcoming_bytes = std::min(count, end_ - start - count) * int64_t{sizeof(float)};
  }

  const std::byte* end(Bindings bindings) const { return bindings[binding_] + end_ * sizeof(float); }

 private:
  size_t binding_;
  int64_t lanes_;
  int64_t k_;
  int64_t matrix_;
  int64_t end_;
};

class PackedPanels final : public PanelSource {
 public:
  PackedPanels(const PackedWords& words, Multiply kernel) : words_(words), kernel_(kernel) {}

  void multiply(int64_t batch, const Block& part, Bindings bindings, std::byte* /*workspace*/,
                PanelGemm gemm) const override {
    words_.point(batch, part, bindings, gemm);
    kernel_(gemm);
  }

 private:
  PackedWords words_;
  Multiply kernel_;
};

class PackedBytePanels final : public PanelSource {
 public:
  PackedBytePanels(const View& b, const Simd& simd)
      : simd_(simd),
        words_(b, b.axes[1].extent() / kBytesPerWord, simd),
        panels_(ceil_div(b.axes[2].extent(), simd.panel_width)) {}

  void multiply(int64_t batch, const Block& part, Bindings bindings, std::byte* /*workspace*/,
                PanelGemm gemm) const override {
    words_.point(batch, part, bindings, gemm);
    const std::byte is_small = words_.end(bindings)[batch * panels_ + part.columns.begin / simd_.panel_width];
    (is_small != std::byte{0} ? simd_.multiply_small_bytes : simd_.multiply_bytes)(gemm);
  }

 private:
  const Simd& simd_;
  PackedWords words_;
  int64_t panels_;
};

/// A B that is not a constant.
class GatheredPanels final : public PanelSource {
 public:
  GatheredPanels(View b, const Simd& simd) : simd_(simd), b_(std::move(b)) {}

  bool packs() const override { return true; }
  void reserve(int64_t k, WorkspaceLayout& workspace) override {
    panel_ = workspace.reserve<float>(k * simd_.panel_width);
  }

  void multiply(int64_t batch, const Block& part, Bindings bindings, std::byte* workspace,
                PanelGemm gemm) const override {
    const AxisMap &k_axis = b_.axes[1], &columns = b_.axes[2];
    const int64_t width = round_up(part.columns.count, simd_.lanes);
    float* panel = panel_.in(workspace);
    gemm.b = panel;
    gemm.b_stride = width;
    if (b_.dtype == DType::kI8) {
      const bool is_small =
          pack_bytes(b_.at<int8_t>(batch, bindings), k_axis, columns, part, width, reinterpret_cast<int8_t*>(panel));
      (is_small ? simd_.multiply_small_bytes : simd_.multiply_bytes)(gemm);
      return;
    }
    const float* origin = b_.at<float>(batch, bindings);
    // What is read only once or twice is not worth a copy.
    if (gemm.rows <= 2 * kTileRows && columns.stride() == 1 && k_axis.is_strided() && width == part.columns.count) {
      gemm.b = origin + k_axis.offset(part.lines.begin) + part.columns.begin;
      gemm.b_stride = k_axis.stride();
    } else {
      if (width > part.columns.count) std::fill_n(panel, part.lines.count * width, 0.0f);
      gather_block(simd_, sizeof(float), origin, k_axis, columns, part, panel, width);
    }
    simd_.multiply(gemm);
  }

 private:
  const Simd& simd_;
  View b_;
  Place<float> panel_;
};

/// Widens each part into the cache, which costs about as much as three more rows of A.
class WidenedPanels final : public PanelSource {
 public:
  WidenedPanels(const NarrowWeights& weights, const Simd& simd) : simd_(simd), weights_(weights) {}

  void reserve(int64_t k, WorkspaceLayout& workspace) override {
    panel_ = workspace.reserve<float>((k + 2 * kNarrowKUnit) * simd_.panel_width);
  }

  void multiply(int64_t batch, const Block& part, Bindings bindings, std::byte* workspace,
                PanelGemm gemm) const override {
    const NarrowPanel narrow = weights_.panel(batch, part.columns, bindings);
    const int64_t skipped = part.lines.begin % kNarrowKUnit;
    const int64_t begin = part.lines.begin - skipped, end = round_up(part.lines.end(), kNarrowKUnit);
    weights_.kernels().widen(narrow, begin, end, panel_.in(workspace));
    gemm.b = panel_.in(workspace) + skipped * narrow.width;
    gemm.b_stride = narrow.width;
    gemm.upcoming = narrow.words + weights_.words_above(end, narrow.width);
    gemm.upcoming_bytes = weights_.words_above(end - begin, narrow.width) * int64_t{sizeof(uint32_t)};
    simd_.multiply(gemm);
  }

 private:
  const Simd& simd_;
  NarrowWeights weights_;
  Place<float> panel_;
};

}  // namespace

std::unique_ptr<PanelSource> make_panels(const plan::Access& operand, View b, bool in_pairs, Specializer& specializer) {
  const Simd& simd = specializer.simd();
  const int64_t k = b.axes[1].extent();
  if (!specializer.is_packed(operand)) return std::make_unique<GatheredPanels>(std::move(b), simd);
  if (b.dtype == DType::kI8) return std::make_unique<PackedBytePanels>(b, simd);
  if (b.dtype == DType::kF32) return std::make_unique<PackedPanels>(PackedWords(b, k, simd), simd.multiply);
  if (!in_pairs) return std::make_unique<WidenedPanels>(NarrowWeights(operand, b, specializer), simd);
  return std::make_unique<PackedPanels>(PackedWords(b, round_up(k, kNarrowKUnit) / 2, simd), simd.multiply_bf16);
}

NarrowWeights::NarrowWeights(const plan::Access& operand, const View& b, Specializer& specializer)
    : binding_(b.binding),
      lanes_(specializer.simd().lanes),
      padded_columns_(round_up(b.axes[2].extent(), lanes_)),
      padded_k_(round_up(b.axes[1].extent(), kNarrowKUnit)) {
  const Simd& simd = specializer.simd();
  const std::optional<plan::BlockFormat>& format = specializer.tensor(operand.tensor).block_format;
  if (!format) {
    kernels_ = simd.find_half_kernels(b.dtype);
    return;
  }
  bits_ = format->bits;
  padded_k_ = round_up(padded_k_, std::lcm(format->block, kNarrowKUnit));
  codes_.emplace(*format, padded_k_);
  kernels_ = simd.find_code_kernels(codes_->format());
  if (format->allows_byte_products) rounded_kernels_ = simd.find_rounded_kernels(codes_->format());
}

NarrowPanel NarrowWeights::panel(int64_t batch, Range columns, Bindings bindings) const {
  const std::byte* tensor = bindings[binding_];
  const int64_t earlier_columns = batch * padded_columns_ + columns.begin, width = round_up(columns.count, lanes_);
  if (codes_) return codes_->panel(tensor, earlier_columns, width);
  return {reinterpret_cast<const uint32_t*>(tensor) + words_above(padded_k_, earlier_columns), width};
}

bool pack_bytes(const int8_t* origin, const AxisMap& k_axis, const AxisMap& columns, const Block& part, int64_t width,
                int8_t* panel) {
  const int64_t count = part.columns.count, step = columns.stride();
  origin += part.columns.begin * step;
  int largest_pair = 0;
  for (int64_t word = part.lines.begin; word < part.lines.end(); ++word, panel += width * kBytesPerWord) {
    std::array<int64_t, kBytesPerWord> offsets = {};
    k_axis.write_offsets({word * kBytesPerWord, kBytesPerWord}, offsets.data());
    for (int64_t column = 0; column < count; ++column) {
      const int8_t* from = origin + column * step;
      const std::array bytes = {from[offsets[0]], from[offsets[1]], from[offsets[2]], from[offsets[3]]};
      largest_pair = std::max({largest_pair, std::abs(bytes[0] + bytes[1]), std::abs(bytes[2] + bytes[3])});
      std::ranges::copy(bytes, panel + column * kBytesPerWord);
    }
    std::fill(panel + count * kBytesPerWord, panel + width * kBytesPerWord, 0);
  }
  return largest_pair * UINT8_MAX <= INT16_MAX;
}

}  // namespace pumice::cpu
