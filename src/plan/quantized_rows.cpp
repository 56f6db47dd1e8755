// A quantised constant seen as block-quantised rows, one for each output. Back ends pack their weights from these.
#include "plan/quantized_rows.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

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

// The layout [K..., outputs] of a matmul's [batch, K, outputs], or of a filter.
std::optional<Layout> layout_of_rows(const Anchor& anchor) {
  Layout layout = anchor.operands[1].layout;
  if (std::holds_alternative<op::Convolution>(anchor.op)) return layout;
  if (!std::holds_alternative<op::MatMul>(anchor.op) || !layout.is_uniform(0)) return std::nullopt;
  layout.axes.erase(layout.axes.begin());
  if (const OperandLookup* lookup = anchor.lookup_of(1))
    layout.axes.back().insert(layout.axes.back().begin(), {lookup->extent, lookup->stride});
  return layout;
}

template <int Bits>
void pack_bits(const uint8_t* __restrict codes, std::byte* __restrict packed, size_t bytes) {
  for (size_t byte = 0; byte < bytes; ++byte) {
    int value = 0;
    for (int i = 0; i < 8 / Bits; ++i) value |= (codes[byte * (8 / Bits) + i] & ((1 << Bits) - 1)) << i * Bits;
    packed[byte] = static_cast<std::byte>(value);
  }
}

template <int Bits>
void unpack_bits(const std::byte* __restrict packed, uint8_t* __restrict codes, size_t bytes) {
  for (size_t byte = 0; byte < bytes; ++byte) {
    for (int i = 0; i < 8 / Bits; ++i)
      codes[byte * (8 / Bits) + i] = std::to_integer<int>(packed[byte]) >> i * Bits & ((1 << Bits) - 1);
  }
}

}  // namespace

QuantizedOffsets::QuantizedOffsets(const BlockFormat& format) {
  const int64_t codes = format.blocks * format.block;
  const auto bytes_of = [](int64_t count, DType dtype) { return count * static_cast<int64_t>(size_of(dtype)); };
  int64_t used = codes * format.bits / 8;
  const auto place = [&](int64_t bytes) {
    if (bytes > 0) used = round_up(used, kRowBits / 8);
    return std::exchange(used, used + bytes);
  };
  high_bits = place(codes * format.high_bits / 8);
  scales = place(bytes_of(format.blocks * format.parameters_per_block(), format.scales));
  zero_points = place(format.zero_points ? bytes_of(format.blocks, *format.zero_points) : 0);
  factors = place(
      format.superblock == 0 ? 0 : bytes_of(codes / format.superblock * format.parameters_per_block(), DType::kF16));
  end = round_up<int64_t>(used, sizeof(uint32_t));
}

void pack_low_bits(std::span<const uint8_t> codes, int bits, std::span<std::byte> packed) {
  const auto pack = bits == 8 ? pack_bits<8> : (bits == 4 ? pack_bits<4> : pack_bits<2>);
  pack(codes.data(), packed.data(), codes.size() * bits / 8);
}

std::optional<QuantizedRows> QuantizedRows::of(std::shared_ptr<const QuantizedLiteral> source, const Layout& layout,
                                               bool may_round_activations) {
  if (!layout.offset.is_constant()) return std::nullopt;
  const Layout matrix = layout.merged(std::array{layout.axes.size() - 1, layout.axes.size()});
  const auto k_offsets = offsets_along(matrix.axes[0], 0);
  const auto outputs = offsets_along(matrix.axes[1], layout.offset.constant());
  if (!k_offsets || !outputs) return std::nullopt;
  QuantizedRows rows;
  rows.source_ = std::move(source);
  rows.is_contiguous_ = matrix.is_strided(0) && matrix.stride(0) == 1;
  const bool has_rows = rows.source_->block_type != nullptr ? rows.find_blocks(*k_offsets, *outputs)
                                                            : rows.find_boxes(*k_offsets, *outputs);
  rows.format_.allows_byte_products &= may_round_activations;
  return has_rows ? std::optional(std::move(rows)) : std::nullopt;
}

bool QuantizedRows::find_blocks(std::span<const int64_t> k_offsets, std::span<const int64_t> outputs) {
  const BlockType& type = *source_->block_type;
  const auto is_whole = [&](int64_t codes) { return codes % type.elements == 0; };
  if (!is_contiguous_ || !is_whole(std::ssize(k_offsets)) || !std::ranges::all_of(outputs, is_whole)) return false;
  for (const int64_t offset : outputs) outputs_.push_back({offset});
  format_ = {.bits = type.codes.low.bits,
             .high_bits = type.codes.high.bits,
             .block = type.block,
             .blocks = std::ssize(outputs) * std::ssize(k_offsets) / type.block,
             .scales = scale_dtype(type),
             .has_minima = type.minimum.has_value(),
             .superblock = type.is_superblock() ? type.elements : 0,
             .levels = type.levels,
             .zero_point = static_cast<float>(type.codes.bias),
             .may_exceed_f16 = type.has_exponent_scale,
             .allows_byte_products = true};
  return true;
}

bool QuantizedRows::find_boxes(std::span<const int64_t> k_offsets, std::span<const int64_t> outputs) {
  // An element's code and scale are found by adding a move along K to a move along the outputs. That is right if no
  // sum of their coordinates carries into the source's next axis, and no axis that is cut into blocks varies with both.
  const std::vector<int64_t>& shape = source_->shape;
  const std::vector<int64_t>& block = scaling_of(*source_).block;
  const auto find_moves = [&](std::span<const int64_t> offsets, std::vector<Move>& moves) {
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
  const std::vector<int64_t> reach_of_k = find_moves(k_offsets, k_moves_);
  const std::vector<int64_t> reach_of_outputs = find_moves(outputs, outputs_);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const bool is_blocked = block[axis] > 1 && block[axis] < shape[axis];
    if (reach_of_k[axis] + reach_of_outputs[axis] >= shape[axis] ||
        (is_blocked && reach_of_k[axis] > 0 && reach_of_outputs[axis] > 0))
      return false;
  }
  choose_format();
  return format_.block % kBlockUnit == 0;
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

void QuantizedRows::read_codes(int64_t output, std::span<uint8_t> row) const {
  const int bits = format_.bits;
  const int64_t first = outputs_[output].code;
  const std::span<const std::byte> codes = source_->codes.bytes();
  if (is_contiguous_ && first * bits % 8 == 0) {
    const auto unpack = bits == 8 ? unpack_bits<8> : (bits == 4 ? unpack_bits<4> : unpack_bits<2>);
    unpack(&codes[first * bits / 8], row.data(), packed_bytes(source_->code, std::ssize(k_moves_)));
  } else {
    std::ranges::transform(k_moves_, row.begin(), [&](const Move& move) {
      const int64_t from = (first + move.code) * bits;
      return std::to_integer<int>(codes[from / 8]) >> from % 8 & ((1 << bits) - 1);
    });
  }
  if (const int sign = offset(); sign != 0) std::ranges::for_each(row, [sign](uint8_t& code) { code ^= sign; });
}

void QuantizedRows::read(int64_t output, UnpackedRow& row) const {
  if (const BlockType* type = source_->block_type) {
    const auto bytes_of = [&](int64_t codes) { return codes / type->elements * type->bytes; };
    unpack_blocks(*type, source_->codes.bytes().subspan(bytes_of(outputs_[output].code), bytes_of(codes_per_row())),
                  row);
    return;
  }
  row.codes.assign(codes_per_row(), 0);
  read_codes(output, row.codes);

  const QuantizedLiteral::Scaling& scaling = scaling_of(*source_);
  const size_t scale_bytes = size_of(format_.scales);
  const size_t zero_bytes = format_.zero_points ? size_of(*format_.zero_points) : 0;
  row.scales.resize(blocks_per_row() * scale_bytes);
  row.zero_points.resize(blocks_per_row() * zero_bytes);
  row.factors.clear();
  for (int64_t block = 0, blocks = blocks_per_row(); block < blocks; ++block) {
    const Scalar scale = scaling.scales[box(output, block)];
    (scale.dtype() == format_.scales ? scale : Scalar::of_real(format_.scales, scale.real()))
        .store(&row.scales[block * scale_bytes]);
    if (const std::optional<DType> dtype = format_.zero_points) {
      Scalar::of_real(*dtype, scaling.zero_points[box(output, block)].real() + offset())
          .store(&row.zero_points[block * zero_bytes]);
    }
  }
}

void QuantizedRows::release_pages() const {
  source_->codes.release_pages();
  if (source_->scaling) source_->scaling->scales.release_pages();
}

void pack_quantized_weights(Plan& plan, const QuantizedPacker& pack) {
  // Unrolled loops read one weight in many steps.
  struct Packed {
    decltype(Anchor::op) op;
    Access given;
    Layout rows;
    Access weights;
    int64_t codes;
  };
  std::vector<std::vector<Packed>> done(plan.tensors.size());
  const auto pack_once = [&](const Step& step, const Anchor& anchor) -> const Packed* {
    const Access& given = anchor.operands[1];
    const std::shared_ptr<const QuantizedLiteral> source = plan.tensors[given.tensor].quantized;
    const std::optional<Layout> layout = source && source->has_scales() ? layout_of_rows(anchor) : std::nullopt;
    if (!layout) return nullptr;
    for (const Packed& earlier : done[given.tensor]) {
      if (earlier.op == anchor.op && earlier.given == given && earlier.rows == *layout) return &earlier;
    }
    const std::optional<QuantizedRows> rows = QuantizedRows::of(source, *layout, plan.may_round_activations);
    const std::optional<Access> weights = rows ? pack(step, anchor, *rows) : std::nullopt;
    if (!weights) return nullptr;
    // Blocks are the only source, whereas other codes might come with other scales next time.
    if (source->block_type != nullptr && std::holds_alternative<op::MatMul>(anchor.op)) {
      const std::string packing = fmt::format("{} {} {}", source->block_type->name, *layout, step.columns);
      plan.tensors[weights->tensor].origin = Origin::of(source->codes, packing);
    }
    const std::optional<BlockFormat>& format = plan.tensors[weights->tensor].block_format;
    const int64_t codes = format ? format->blocks * format->block : 0;
    return &done[given.tensor].emplace_back(Packed{anchor.op, given, *layout, *weights, codes});
  };
  for (Segment& segment : plan.segments) {
    for (Step& step : segment) {
      std::optional<Anchor>& anchor = step.anchor;
      if (const Packed* packed = anchor && anchor->operands.size() == 2 ? pack_once(step, *anchor) : nullptr) {
        anchor->operands[1] = packed->weights;
        for (OperandLookup& lookup : anchor->lookups) lookup.stride = packed->codes / lookup.extent.constant();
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
