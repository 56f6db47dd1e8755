// A quantised constant seen as block-quantised rows, one for each output. Back ends pack their weights from these.
#include "plan/quantized_rows.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/check.hpp"
#include "base/integers.hpp"

namespace pumice::plan {
namespace {

// Shorter blocks would be mostly scales. At two bits, this is one word.
constexpr int64_t kBlockUnit = 16;
// A row that is one block is padded to a multiple of this many bits, the longest load of a GPU.
constexpr int64_t kRowBits = 128;

const QuantizedLiteral::Scaling& scaling_of(const QuantizedLiteral& source) {
  if (!source.scaling) internal_error("a weight has no scales");
  return *source.scaling;
}

// In magnitude. Scales are many, so f32 ones are read directly.
bool are_at_most(const Literal& scales, double limit) {
  const std::byte* bytes = scales.bytes().data();
  const bool is_f32 = scales.dtype() == DType::kF32;
  for (size_t i = 0, count = scales.size(); i < count; ++i) {
    float scale = 0;
    if (is_f32) std::memcpy(&scale, bytes + i * sizeof(float), sizeof(float));
    if (std::abs(is_f32 ? scale : scales[i].real()) > limit) return false;
  }
  return true;
}

// The offsets of all indices of an axis, if they are known and do not descend.
std::optional<std::vector<int64_t>> offsets_along(const AxisLayout& axis, int64_t first) {
  std::vector<int64_t> offsets{first};
  for (const auto& [extent, stride] : axis) {
    if (!extent.is_constant() || extent == 0 || !stride.is_constant() || stride.constant() < 0) return std::nullopt;
    std::vector<int64_t> finer;
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < extent.constant(); ++i) finer.push_back(offset + i * stride.constant());
    }
    offsets = std::move(finer);
  }
  return offsets;
}

// For [batch, K, outputs] or [window..., channels, outputs].
std::optional<QuantizedRows> rows_of(const Plan& plan, const Anchor& anchor) {
  const bool is_matmul = std::holds_alternative<op::MatMul>(anchor.op);
  if (!is_matmul && !std::holds_alternative<op::Convolution>(anchor.op)) return std::nullopt;
  const std::shared_ptr<const QuantizedLiteral>& source = plan.tensors[anchor.operands[1].tensor].quantized;
  Layout layout = anchor.operands[1].layout;
  if (!source || !source->scaling || (is_matmul && !layout.is_uniform(0))) return std::nullopt;
  if (is_matmul) layout.axes.erase(layout.axes.begin());
  return QuantizedRows::of(source, layout);
}

}  // namespace

QuantizedOffsets::QuantizedOffsets(const BlockFormat& format)
    : scales(format.blocks * format.block * format.bits / 8),
      zero_points(scales + round_up<int64_t>(format.blocks * static_cast<int64_t>(size_of(format.scales)), 4)),
      end(zero_points + (format.zero_points ? format.blocks * static_cast<int64_t>(size_of(*format.zero_points)) : 0)) {
}

std::optional<QuantizedRows> QuantizedRows::of(std::shared_ptr<const QuantizedLiteral> source, const Layout& layout) {
  if (!layout.offset.is_constant()) return std::nullopt;
  const Layout matrix = layout.merged(std::array{layout.axes.size() - 1, layout.axes.size()});
  const auto k_offsets = offsets_along(matrix.axes[0], 0);
  const auto outputs = offsets_along(matrix.axes[1], layout.offset.constant());
  if (!k_offsets || !outputs) return std::nullopt;

  // An element's code and scale are found by adding a move along K to a move along the outputs. That is right if no
  // sum of their coordinates carries into the source's next axis, and no axis that is cut into blocks varies with both.
  const std::vector<int64_t>& shape = source->shape;
  const std::vector<int64_t>& block = scaling_of(*source).block;
  const auto find_moves = [&](const std::vector<int64_t>& offsets, std::vector<Move>& moves) {
    std::vector<int64_t> reach(shape.size());
    for (int64_t offset : offsets) {
      Move& move = moves.emplace_back(offset);
      int64_t stride = 1;
      for (size_t axis = shape.size(); axis-- > 0; offset /= shape[axis]) {
        reach[axis] = std::max(reach[axis], offset % shape[axis]);
        move.box += offset % shape[axis] / block[axis] * stride;
        stride *= ceil_div(shape[axis], block[axis]);
      }
    }
    return reach;
  };
  QuantizedRows rows;
  const std::vector<int64_t> reach_of_k = find_moves(*k_offsets, rows.k_moves_);
  const std::vector<int64_t> reach_of_outputs = find_moves(*outputs, rows.outputs_);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const bool is_blocked = block[axis] > 1 && block[axis] < shape[axis];
    if (reach_of_k[axis] + reach_of_outputs[axis] >= shape[axis] ||
        (is_blocked && reach_of_k[axis] > 0 && reach_of_outputs[axis] > 0))
      return std::nullopt;
  }
  rows.is_contiguous_ = matrix.is_strided(0) && matrix.stride(0) == 1;
  rows.source_ = std::move(source);
  rows.choose_format();
  return rows.format_.block % kBlockUnit == 0 ? std::optional(std::move(rows)) : std::nullopt;
}

void QuantizedRows::choose_format() {
  const auto& [_, scales, zero_points, allows_byte_activations] = scaling_of(*source_);
  format_.bits = small_type(source_->code).bits;
  format_.block = 0;
  for (int64_t k = 1; k < std::ssize(k_moves_); ++k) {
    if (k_moves_[k].box != k_moves_[k - 1].box) format_.block = std::gcd(format_.block, k);
  }
  if (format_.block == 0) format_.block = round_up<int64_t>(std::ssize(k_moves_), kRowBits / format_.bits);
  format_.blocks = outputs() * ceil_div<int64_t>(std::ssize(k_moves_), format_.block);
  format_.scales = is_half(scales.dtype()) ? scales.dtype() : DType::kF32;

  const Scalar first = zero_points[0];
  format_.zero_point = static_cast<float>(first.real() + offset());
  for (size_t i = 1; i < zero_points.size() && !format_.zero_points; ++i) {
    if (zero_points[i] != first) format_.zero_points = size_of(first.dtype()) == 1 ? DType::kU8 : DType::kF32;
  }
  const bool has_byte_zero_points = size_of(first.dtype()) == 1;
  format_.may_exceed_f16 = scales.dtype() != DType::kF16 &&
                           (!has_byte_zero_points || !are_at_most(scales, kLargestF16 / (1 << format_.bits)));

  // A code less its zero point must be an i8: so short codes may have any zero point among them, and bytes only 128.
  const auto fits = [&](Scalar zero_point) {
    const double zero = zero_point.real() + offset();
    return format_.bits == 8 ? zero == 128 : 0 <= zero && zero < 1 << format_.bits;
  };
  format_.allows_byte_products = allows_byte_activations && has_byte_zero_points;
  for (size_t i = 0; i < zero_points.size() && format_.allows_byte_products; ++i)
    format_.allows_byte_products = fits(zero_points[i]);
}

void QuantizedRows::read_codes(int64_t output, std::span<std::byte> row) const {
  const int bits = format_.bits;
  const int64_t first = outputs_[output].code;
  const std::span<const std::byte> codes = source_->codes.bytes();
  std::ranges::fill(row, std::byte{0});
  if (is_contiguous_ && first * bits % 8 == 0) {
    std::ranges::copy(codes.subspan(first * bits / 8, packed_bytes(source_->code, std::ssize(k_moves_))), row.begin());
  } else if (bits == 8) {
    std::ranges::transform(k_moves_, row.begin(), [&](const Move& move) { return codes[first + move.code]; });
  } else {
    const auto mask = static_cast<std::byte>((1 << bits) - 1);
    for (size_t k = 0; k < k_moves_.size(); ++k) {
      const size_t from = (first + k_moves_[k].code) * bits;
      row[k * bits / 8] |= (codes[from / 8] >> from % 8 & mask) << k * bits % 8;
    }
  }
  const auto signs = static_cast<std::byte>(UINT8_MAX / ((1 << bits) - 1) * offset());
  if (signs != std::byte{0}) std::ranges::for_each(row, [signs](std::byte& byte) { byte ^= signs; });
}

Scalar QuantizedRows::scale(int64_t output, int64_t block) const {
  const Scalar scale = scaling_of(*source_).scales[box(output, block)];
  return scale.dtype() == format_.scales ? scale : Scalar::of_real(format_.scales, scale.real());
}

float QuantizedRows::zero_point(int64_t output, int64_t block) const {
  if (!format_.zero_points) return format_.zero_point;
  return static_cast<float>(scaling_of(*source_).zero_points[box(output, block)].real() + offset());
}

void QuantizedRows::release_pages() const {
  source_->codes.release_pages();
  scaling_of(*source_).scales.release_pages();
}

void pack_quantized_weights(Plan& plan, const QuantizedPacker& pack) {
  // Unrolled loops read one weight in many steps.
  struct Packed {
    Anchor user;
    Access weights;
  };
  std::vector<std::vector<Packed>> done(plan.tensors.size());
  const auto pack_once = [&](const Step& step, const Anchor& anchor) -> std::optional<Access> {
    std::vector<Packed>& earlier = done[anchor.operands[1].tensor];
    for (const auto& [user, weights] : earlier) {
      if (user.op == anchor.op && user.operands[1] == anchor.operands[1]) return weights;
    }
    const std::optional<QuantizedRows> rows = rows_of(plan, anchor);
    std::optional<Access> weights = rows ? pack(step, anchor, *rows) : std::nullopt;
    if (weights) earlier.push_back({anchor, *weights});
    return weights;
  };
  for (Segment& segment : plan.segments) {
    for (Step& step : segment) {
      if (step.anchor && step.anchor->operands.size() == 2) {
        if (const std::optional<Access> weights = pack_once(step, *step.anchor)) step.anchor->operands[1] = *weights;
      }
      for (const TensorId read : step.reads()) {
        Tensor& tensor = plan.tensors[read];
        if (tensor.quantized && !tensor.literal) tensor.literal = tensor.quantized->expand();
      }
    }
  }
  for (Tensor& tensor : plan.tensors) tensor.quantized.reset();
}

}  // namespace pumice::plan
