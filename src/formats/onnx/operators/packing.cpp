// Packing codes into words and unpacking them, and the packed weights of GGUF and bitsandbytes.
#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "base/check.hpp"
#include "base/integers.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/gguf_blocks.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/quantization.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

int bits_of(DType dtype) { return 8 * static_cast<int>(size_of(dtype)); }

// Reads the fields of `from` bits along the last axis as one stream, lowest bit first, and cuts `count` fields of `to`
// bits from that. Zeros follow the stream's end. The type of `fields` is unsigned, and holds either width.
Value recut(Value fields, int from, int to, const Size& count) {
  Builder& builder = fields.builder();
  const DType dtype = fields.dtype();
  const Shape shape = joined(sizes_between(fields, 0, fields.rank() - 1), {count});
  if (element_count(shape) == 0) return broadcast_to(scalar_like(fields, 0), shape);
  const Value start = cast(builder.iota(count), DType::kI64) * to;
  const Value first = cast(start / from, DType::kI32);
  const Value skipped = cast(start % from, dtype);
  const auto source = [&](int step) {
    const Value index = first + step;
    return select(index < index_scalar(builder, fields.size(-1)),
                  gather(fields, index, -1, op::Gather::Bounds::kClamped), 0);
  };
  Value result = binary(ScalarOp::kShiftRight, source(0), skipped);
  for (int step = 1; step < ceil_div(to + from - std::gcd(from, to), from); ++step)
    result = result | binary(ScalarOp::kShiftLeft, source(step), step * from - skipped);
  const int spare = bits_of(dtype) - to;
  return binary(ScalarOp::kShiftRight, binary(ScalarOp::kShiftLeft, result, spare), spare);
}

// A group of codes is stored as one number, of which they are the digits, lowest first.
class Digits {
 public:
  explicit Digits(const Call& call) {
    const bool has_bits = call.attribute("bits") != nullptr;
    require<ModelError>(!has_bits || (!call.attribute("radix") && !call.attribute("group_size")),
                        "bits cannot be given together with radix or group_size");
    const int64_t bits = call.integer("bits", 1);
    require<ModelError>(bits >= 1 && bits <= 8, "bits is {}, but must be 1 to 8", bits);
    radix_ = has_bits ? int64_t{1} << bits : call.integer("radix");
    const int64_t count = has_bits ? 1 : call.integer("group_size");
    require<ModelError>(radix_ >= 2 && radix_ <= 256 && count > 0, "radix is {} and group_size is {}", radix_, count);
    int64_t power = 1;
    for (int64_t digit = 0; digit < count; ++digit) {
      require<ModelError>(power <= INT64_MAX / radix_, "{} digits of radix {} do not fit in 63 bits", count, radix_);
      powers_.push_back(power);
      power *= radix_;
    }
    width_ = static_cast<int>(std::bit_width(static_cast<uint64_t>(power - 1)));
  }

  int64_t count() const { return std::ssize(powers_); }
  /// The bits of a group.
  int width() const { return width_; }
  /// One that holds a group or a word.
  DType dtype() const { return width_ < 32 ? DType::kU32 : DType::kU64; }
  Size groups(const Size& codes) const { return ceil_div(codes, count()); }
  Size words(const Size& codes, DType word) const { return ceil_div(groups(codes) * width_, bits_of(word)); }

  Value join(Value codes) const {
    if (count() == 1) return cast(codes, dtype());
    const Size groups = this->groups(codes.size(-1));
    const Value padded = pad_or_crop(cast(codes, dtype()), -1, 0, groups * count() - codes.size(-1));
    const Value terms = split_axis(padded, -1, {groups, count()}) * powers(codes.builder());
    return squeeze(reduce(ScalarOp::kAdd, terms, {-1}), {codes.rank()});
  }

  Value separate(Value groups) const {
    if (count() == 1) return groups;
    const Value digits = unsqueeze(groups, {groups.rank()}) / powers(groups.builder()) % static_cast<double>(radix_);
    return merge_axes(digits, groups.rank() - 1, groups.rank() + 1);
  }

 private:
  Value powers(Builder& builder) const { return builder.constant(Literal::of_integers(dtype(), {count()}, powers_)); }

  int64_t radix_ = 0;
  Integers powers_;
  int width_ = 0;
};

void require_word(DType dtype) {
  require<ModelError>(dtype == DType::kU8 || dtype == DType::kU32, "the words are {}, but must be u8 or u32", dtype);
}

Value pack_codes(const Call& call) {
  const Digits digits(call);
  const DType word = call.dtype("output_type", DType::kU8);
  require_word(word);
  const int axis = call.axis(call[0], -1);
  const Value codes = move_axis(call[0], axis, -1);
  const Value words = recut(digits.join(codes), digits.width(), bits_of(word), digits.words(codes.size(-1), word));
  return move_axis(cast(words, word), -1, axis);
}

Value unpack_codes(const Call& call) {
  const Digits digits(call);
  const DType word = call[0].dtype();
  require_word(word);
  const int axis = call.axis(call[0], -1);
  const Value words = move_axis(call[0], axis, -1);
  const Size count = call.size(1);
  require<ModelError>(
      call.builder().assume_at_most(0, count) && call.builder().assume_equal(words.size(-1), digits.words(count, word)),
      "axis {} of {} does not hold {} codes", axis, call[0].type(), count);
  const auto all_codes = [&] {
    // Weights of these widths can stay packed.
    if (word == DType::kU8 && digits.count() == 1 && (digits.width() == 2 || digits.width() == 4))
      return unpack(words, digits.width() == 2 ? DType::kU2 : DType::kU4);
    const Value groups = recut(cast(words, digits.dtype()), bits_of(word), digits.width(), digits.groups(count));
    return cast(digits.separate(groups), DType::kU8);
  };
  return move_axis(slice(all_codes(), -1, {0, count, 1}), -1, axis);
}

Value dequantize_packed(const Call& call) {
  constexpr std::string_view kPrefix = "gguf:";
  const std::string format = call.text("format");
  require<UnsupportedError>(format.starts_with(kPrefix), "format={:?} is not supported", format);
  const Integers shape = call.integers("shape");
  require<ModelError>(!shape.empty() && std::ranges::min(shape) >= 0, "the shape is {}", to_string(shape));
  return decode_gguf_blocks(call.ranked(0, 1), format.substr(kPrefix.size()), to_shape(shape),
                            call.dtype("output_dtype", DType::kF32));
}

// The numbers that the codes of bitsandbytes stand for, as fractions of a block's largest magnitude.
constexpr std::array<double, 16> kFp4 = {0,    1 / 192.0,  2 / 3.0,  1,  1 / 3.0,  0.5,  1 / 6.0,  0.25,
                                         -0.0, -1 / 192.0, -2 / 3.0, -1, -1 / 3.0, -0.5, -1 / 6.0, -0.25};
constexpr std::array<double, 16> kNf4 = {
    -1,           -0.696192801, -0.525073051, -0.394917488, -0.284441382, -0.18477343, -0.0910500363, 0,
    0.0795802996, 0.160930201,  0.246112302,  0.337915242,  0.440709829,  0.562617004, 0.722956836,   1};

// The inputs are (a, codes, each block's largest magnitude). Blocks run on across the rows of the [N, K] weights, and
// the first of a byte's two codes is the high one.
Value matmul_bnb4(const Call& call) {
  const int64_t type = call.integer("quant_type");
  const int64_t block = call.integer("block_size");
  const Integers shape{call.integer("N"), call.integer("K")};
  require<ModelError>(type == 0 || type == 1, "quant_type is {}, but must be 0 or 1", type);
  require<ModelError>(std::min({block, shape[0], shape[1]}) > 0 && block <= kMaxElements,
                      "K, N and block_size must be positive, and below 2^31");
  const Size count = element_count(to_shape(shape));
  const Value bytes = cast(reshape(call[1], {ceil_div(count, 2), 1}), DType::kI32);
  const Value codes = binary(ScalarOp::kShiftRight, bytes, 4 - 4 * call.builder().iota(2)) & 15;
  const Value table = call.builder().constant(Literal::of_reals(DType::kF32, {16}, type == 0 ? kFp4 : kNf4));
  const Value fractions = gather(table, slice(flat(codes), 0, {0, count, 1}), 0, op::Gather::Bounds::kClamped);
  const Value scales = spread_over_blocks(cast(flat(call[2]), DType::kF32), {block}, {count});
  const Value weights = reshape(cast(fractions * scales, call[0].dtype()), to_shape(shape));
  return matmul(call[0], call.flag("transB", true) ? swap_axes(weights, 0, 1) : weights);
}

constexpr Operator kOperators[] = {
    {"DequantizePacked", 1, dequantize_packed, "not the formats with a lattice codebook, iq1_* to iq3_*"},
    {"Pack", 1, pack_codes},
    {"Unpack", 2, unpack_codes},
    {"com.microsoft.MatMulBnb4", 3, matmul_bnb4, "its weights are expanded to floats"},
};

}  // namespace

OperatorSection packing_operators() { return {"Packed codes", kOperators}; }

}  // namespace pumice::onnx
