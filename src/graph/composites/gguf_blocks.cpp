// Tensors in GGUF's block types: as constants that stay packed, and decoded by a graph.
#include "graph/composites/gguf_blocks.hpp"

#include <algorithm>
#include <array>

#include "base/check.hpp"
#include "graph/attributes.hpp"
#include "graph/composites/bits.hpp"
#include "graph/composites/quantization.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/composites/small_types.hpp"

namespace pumice {
namespace {

// Reads the fields of all blocks at once. Each result is [blocks, count], and is i32 unless it is a float.
class Blocks {
 public:
  explicit Blocks(Value bytes) : bytes_(bytes) {}

  Value bytes(int offset, int count) const { return cast(slice(bytes_, 1, {offset, count, 1}), DType::kI32); }
  Value signed_bytes(int offset, int count) const { return (bytes(offset, count) ^ 128) - 128; }
  Value f16(int offset) const { return cast(bitcast(cast(word(offset), DType::kU16), DType::kF16), DType::kF32); }
  Value f32(int offset) const {
    return bitcast(word(offset) | binary(ScalarOp::kShiftLeft, word(offset + 2), 16), DType::kF32);
  }

  // The codes of `bits` bits in `count` bytes. Each run of `run` bytes gives the lowest code of each of its bytes, then
  // the next code of each, and so on.
  Value codes(int offset, int count, int bits, int run) const {
    const Value runs = split_axis(bytes(offset, count), 1, {count / run, 1, run});
    const Value shifts = unsqueeze(bytes_.builder().iota(8 / bits) * bits, {1});
    return merge_axes(binary(ScalarOp::kShiftRight, runs, shifts) & ((1 << bits) - 1), 1, 4);
  }

  Value field(const BitField& field, int count) const {
    const auto plane = [&](const BitPlane& plane) {
      return codes(plane.offset, count * plane.bits / 8, plane.bits, plane.run);
    };
    Value numbers = field.is_signed ? plane(field.low) ^ 128 : plane(field.low);
    if (field.high.bits > 0) numbers = numbers + plane(field.high) * (1 << field.low.bits);
    return field.bias == 0 ? numbers : numbers - field.bias;
  }

  // See BlockType::has_six_bit_scales.
  Value six_bit_scales(int offset) const {
    const Value whole = split_axis(bytes(offset, 8), 1, {2, 4});
    const Value nibbles = split_axis(codes(offset + 8, 4, 4, 4), 1, {2, 4});
    return merge_axes(concat({whole & 63, nibbles + 16 * (whole / 64)}, 2), 1, 3);
  }

  // 2^(exponent - 128). These are its bits, of which the least two are subnormal.
  Value power_of_two(int offset) const {
    const Value exponent = bytes(offset, 1);
    return bitcast(select(exponent < 2, (exponent + 1) * (1 << 21), (exponent - 1) * (1 << 23)), DType::kF32);
  }

  // The first `digits` digits of `count` bytes, each of which is a fraction in base 3.
  Value ternary_digits(int offset, int count, int digits) const {
    constexpr std::array<int64_t, 5> kPowers = {1, 3, 9, 27, 81};
    const Value powers =
        bytes_.builder().constant(Literal::of_integers(DType::kI32, {digits, 1}, std::span(kPowers).first(digits)));
    return merge_axes(shifted_right(((unsqueeze(bytes(offset, count), {1}) * powers) & 255) * 3, 8), 1, 3);
  }

 private:
  Value word(int offset) const { return bytes(offset, 1) + 256 * bytes(offset + 1, 1); }

  Value bytes_;
};

// An element is code * scale + minimum. A block has one scale and minimum, or one for each of its equal parts.
struct Decoded {
  Value codes;  // which fit in i8
  Value scales;
  std::optional<Value> minima = {};
};

Value level(std::span<const int8_t> levels, Value codes) {
  const std::vector<int64_t> values(levels.begin(), levels.end());
  const Value table = codes.builder().constant(Literal::of_integers(DType::kI32, {std::ssize(values)}, values));
  return gather(table, codes, 0, op::Gather::Bounds::kClamped);
}

Decoded decode_by_table(const BlockType& type, const Blocks& b) {
  const Value codes = b.field(type.codes, type.elements);
  Decoded decoded{type.levels.empty() ? codes : level(type.levels, codes),
                  type.has_exponent_scale ? b.power_of_two(type.scale) : b.f16(type.scale)};
  if (type.minimum) decoded.minima = b.f16(*type.minimum);
  if (!type.is_superblock()) return decoded;

  const Value numbers = type.has_six_bit_scales ? b.six_bit_scales(type.block_scales.low.offset)
                                                : b.field(type.block_scales, type.blocks() * (type.minimum ? 2 : 1));
  const auto from = [&](int first) { return cast(slice(numbers, 1, {first, type.blocks(), 1}), DType::kF32); };
  decoded.scales = decoded.scales * from(0);
  if (decoded.minima) decoded.minima = -(*decoded.minima * from(type.blocks()));
  return decoded;
}

Decoded tq1_0(const Blocks& b) {
  return {concat({b.ternary_digits(0, 32, 5), b.ternary_digits(32, 16, 5), b.ternary_digits(48, 4, 4)}, 1) - 1,
          b.f16(52)};
}

// The scales are f8e4m3fn without a sign. Its NaN stands for 0, unless the unused bit is set.
Decoded nvfp4(const Blocks& b) {
  const Value code = b.bytes(0, 4);
  const Value scales = cast(held(bitcast(cast(code & 127, DType::kU8), DType::kF8E4M3FN)), DType::kF32);
  return {level(find_block_type("mxfp4")->levels, b.codes(4, 32, 4, 8)),
          select(equal(code, 127), 0, select(equal(code, 255), 480, scales)) / 2};
}

// A type that no kernel decodes, and so one that the table of block types leaves out.
struct RareType {
  std::string_view name;
  int elements;
  int bytes;
  Decoded (*decode)(const Blocks&);
};

// clang-format off
constexpr RareType kRareTypes[] = {
    {"q1_0", 128, 18, [](const Blocks& b) { return Decoded{2 * b.codes(2, 16, 1, 1) - 1, b.f16(0)}; }},
    {"q2_0", 64, 18, [](const Blocks& b) { return Decoded{b.codes(2, 16, 2, 1) - 1, b.f16(0)}; }},
    {"q8_1", 32, 36, [](const Blocks& b) { return Decoded{b.signed_bytes(4, 32), b.f16(0)}; }},
    {"q8_k", 256, 292, [](const Blocks& b) { return Decoded{b.signed_bytes(4, 256), b.f32(0)}; }},
    {"tq1_0", 256, 54, tq1_0},
    {"tq2_0", 256, 66, [](const Blocks& b) { return Decoded{b.codes(0, 64, 2, 32) - 1, b.f16(64)}; }},
    {"nvfp4", 64, 36, nvfp4},
};
// clang-format on

}  // namespace

Value block_constant(Builder& builder, const BlockType& type, std::vector<int64_t> shape, const Literal& bytes) {
  QuantizedLiteral value{.shape = std::move(shape), .codes = bytes, .dtype = DType::kF32, .block_type = &type};
  require<ModelError>(is_consistent(value), "{} bytes do not hold the shape {} in blocks of {}", bytes.bytes().size(),
                      to_string(value.shape), type.name);
  return quantized_constant(builder, std::move(value));
}

Value decode_gguf_blocks(Value bytes, std::string_view format, const Shape& shape, DType dtype) {
  Builder& builder = bytes.builder();
  const BlockType* type = find_block_type(format);
  const auto* rare = std::ranges::find(kRareTypes, format, &RareType::name);
  require<UnsupportedError>(type != nullptr || rare != std::end(kRareTypes), "the block format {:?} is not supported",
                            format);
  const int elements = type != nullptr ? type->elements : rare->elements;
  const int block_bytes = type != nullptr ? type->bytes : rare->bytes;
  const Size blocks = floor_div(element_count(shape), elements);
  require<ModelError>(shape.back().is_multiple_of(elements) && bytes.dtype() == DType::kU8 &&
                          builder.assume_equal(bytes.size(0), blocks * block_bytes),
                      "{} does not hold the shape {} in blocks of {} elements and {} bytes", bytes.type(),
                      to_string(shape), elements, block_bytes);
  require<ModelError>(is_float(dtype), "the result is to be {}, but must hold floats", dtype);
  if (blocks == 0) return broadcast_to(builder.scalar(dtype, 0), shape);

  const Blocks fields(reshape(bytes, {blocks, block_bytes}));
  const auto [codes, scales, minima] = type != nullptr ? decode_by_table(*type, fields) : rare->decode(fields);
  std::vector<int64_t> part(shape.size(), 1);
  part.back() = elements / scales.size(1).constant();
  Shape parts = shape;
  parts.back() = floor_div(shape.back(), part.back());
  const Value y = dequantize(reshape(cast(codes, DType::kI8), shape), reshape(scales, parts), {}, part, DType::kF32);
  return cast(minima ? y + spread_over_blocks(reshape(*minima, parts), part, shape) : y, dtype);
}

}  // namespace pumice
