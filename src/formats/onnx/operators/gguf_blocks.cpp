// The block formats of GGUF's quantised tensors, decoded by a graph.
#include "formats/onnx/operators/gguf_blocks.hpp"

#include <algorithm>
#include <array>

#include "base/check.hpp"
#include "graph/composites/bits.hpp"
#include "graph/composites/quantization.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/composites/small_types.hpp"

namespace pumice::onnx {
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

// An element is code * scale + offset. A block has one scale and offset, or one for each of its equal parts.
struct Decoded {
  Value codes;  // which fit in i8
  Value scales;
  std::optional<Value> offsets = {};
};

Value times(Value factor, Value integers) { return factor * cast(integers, DType::kF32); }

using Levels = std::array<int64_t, 16>;
constexpr Levels kNonLinear = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
constexpr Levels kTwiceFp4 = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

Value level(const Levels& levels, Value codes) {
  const Value table = codes.builder().constant(Literal::of_integers(DType::kI32, {16}, levels));
  return gather(table, codes, 0, op::Gather::Bounds::kClamped);
}

Decoded q2_k(const Blocks& b) {
  return {b.codes(16, 64, 2, 32), times(b.f16(80), b.bytes(0, 16) & 15), -times(b.f16(82), b.bytes(0, 16) / 16)};
}

Decoded q3_k(const Blocks& b) {
  return {b.codes(32, 64, 2, 32) + 4 * b.codes(0, 32, 1, 32) - 4,
          times(b.f16(108), b.codes(96, 8, 4, 8) + 16 * b.codes(104, 4, 2, 4) - 32)};
}

// Q4_K and Q5_K have eight scales and eight minima of 6 bits in 12 bytes. The last four of each are split in two.
Decoded with_six_bit_scales(const Blocks& b, Value codes) {
  const auto eight = [&](int offset, Value low_bits) {
    return concat({b.bytes(offset, 4) & 63, low_bits + 16 * (b.bytes(offset, 4) / 64)}, 1);
  };
  return {codes, times(b.f16(0), eight(4, b.bytes(12, 4) & 15)), -times(b.f16(2), eight(8, b.bytes(12, 4) / 16))};
}

Decoded q6_k(const Blocks& b) {
  return {b.codes(0, 128, 4, 64) + 16 * b.codes(128, 64, 2, 32) - 32, times(b.f16(208), b.signed_bytes(192, 16))};
}

Decoded iq4_xs(const Blocks& b) {
  return {level(kNonLinear, b.codes(8, 128, 4, 16)),
          times(b.f16(0), b.codes(4, 4, 4, 1) + 16 * b.codes(2, 2, 2, 1) - 32)};
}

Decoded tq1_0(const Blocks& b) {
  return {concat({b.ternary_digits(0, 32, 5), b.ternary_digits(32, 16, 5), b.ternary_digits(48, 4, 4)}, 1) - 1,
          b.f16(52)};
}

// The scale is 2^(exponent - 128). These are its bits, of which the least two are subnormal.
Decoded mxfp4(const Blocks& b) {
  const Value exponent = b.bytes(0, 1);
  const Value bits = select(exponent < 2, (exponent + 1) * (1 << 21), (exponent - 1) * (1 << 23));
  return {level(kTwiceFp4, b.codes(1, 16, 4, 16)), bitcast(bits, DType::kF32)};
}

// The scales are f8e4m3fn without a sign. Its NaN stands for 0, unless the unused bit is set.
Decoded nvfp4(const Blocks& b) {
  const Value code = b.bytes(0, 4);
  const Value scales = cast(held(bitcast(cast(code & 127, DType::kU8), DType::kF8E4M3FN)), DType::kF32);
  return {level(kTwiceFp4, b.codes(4, 32, 4, 8)),
          select(equal(code, 127), 0, select(equal(code, 255), 480, scales)) / 2};
}

struct Format {
  std::string_view name;
  int elements;
  int bytes;
  Decoded (*decode)(const Blocks&);
};

// clang-format off
constexpr Format kFormats[] = {
    {"q1_0", 128, 18, [](const Blocks& b) { return Decoded{2 * b.codes(2, 16, 1, 1) - 1, b.f16(0)}; }},
    {"q2_0", 64, 18, [](const Blocks& b) { return Decoded{b.codes(2, 16, 2, 1) - 1, b.f16(0)}; }},
    {"q4_0", 32, 18, [](const Blocks& b) { return Decoded{b.codes(2, 16, 4, 16) - 8, b.f16(0)}; }},
    {"q4_1", 32, 20, [](const Blocks& b) { return Decoded{b.codes(4, 16, 4, 16), b.f16(0), b.f16(2)}; }},
    {"q5_0", 32, 22, [](const Blocks& b) {
       return Decoded{b.codes(6, 16, 4, 16) + 16 * b.codes(2, 4, 1, 1) - 16, b.f16(0)}; }},
    {"q5_1", 32, 24, [](const Blocks& b) {
       return Decoded{b.codes(8, 16, 4, 16) + 16 * b.codes(4, 4, 1, 1), b.f16(0), b.f16(2)}; }},
    {"q8_0", 32, 34, [](const Blocks& b) { return Decoded{b.signed_bytes(2, 32), b.f16(0)}; }},
    {"q8_1", 32, 36, [](const Blocks& b) { return Decoded{b.signed_bytes(4, 32), b.f16(0)}; }},
    {"q2_k", 256, 84, q2_k},
    {"q3_k", 256, 110, q3_k},
    {"q4_k", 256, 144, [](const Blocks& b) { return with_six_bit_scales(b, b.codes(16, 128, 4, 32)); }},
    {"q5_k", 256, 176, [](const Blocks& b) {
       return with_six_bit_scales(b, b.codes(48, 128, 4, 32) + 16 * b.codes(16, 32, 1, 32)); }},
    {"q6_k", 256, 210, q6_k},
    {"q8_k", 256, 292, [](const Blocks& b) { return Decoded{b.signed_bytes(4, 256), b.f32(0)}; }},
    {"iq4_nl", 32, 18, [](const Blocks& b) { return Decoded{level(kNonLinear, b.codes(2, 16, 4, 16)), b.f16(0)}; }},
    {"iq4_xs", 256, 136, iq4_xs},
    {"tq1_0", 256, 54, tq1_0},
    {"tq2_0", 256, 66, [](const Blocks& b) { return Decoded{b.codes(0, 64, 2, 32) - 1, b.f16(64)}; }},
    {"mxfp4", 32, 17, mxfp4},
    {"nvfp4", 64, 36, nvfp4},
};
// clang-format on

}  // namespace

Value decode_gguf_blocks(Value bytes, std::string_view format, const Shape& shape, DType dtype) {
  Builder& builder = bytes.builder();
  const auto* layout = std::ranges::find(kFormats, format, &Format::name);
  require<UnsupportedError>(layout != std::end(kFormats), "the block format {:?} is not supported", format);
  const Size blocks = floor_div(element_count(shape), layout->elements);
  require<ModelError>(shape.back().is_multiple_of(layout->elements) && bytes.dtype() == DType::kU8 &&
                          builder.assume_equal(bytes.size(0), blocks * layout->bytes),
                      "{} does not hold the shape {} in blocks of {} elements and {} bytes", bytes.type(),
                      to_string(shape), layout->elements, layout->bytes);
  require<ModelError>(is_float(dtype), "the result is to be {}, but must hold floats", dtype);
  if (blocks == 0) return broadcast_to(builder.scalar(dtype, 0), shape);

  const auto [codes, scales, offsets] = layout->decode(Blocks(reshape(bytes, {blocks, layout->bytes})));
  std::vector<int64_t> part(shape.size(), 1);
  part.back() = layout->elements / scales.size(1).constant();
  Shape parts = shape;
  parts.back() = floor_div(shape.back(), part.back());
  const Value y = dequantize(reshape(cast(codes, DType::kI8), shape), reshape(scales, parts), {}, part, DType::kF32);
  return cast(offsets ? y + spread_over_blocks(reshape(*offsets, parts), part, shape) : y, dtype);
}

}  // namespace pumice::onnx
