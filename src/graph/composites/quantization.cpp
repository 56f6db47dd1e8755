// Quantised numbers: scales and zero points, and exact matmuls of bytes.
#include "graph/composites/quantization.hpp"

#include <algorithm>
#include <cmath>

#include "base/check.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/composites/windows.hpp"

namespace pumice {
namespace {

// A smaller constant saves nothing by staying packed.
constexpr int64_t kFewestPackedElements = 256;

const QuantizedLiteral* as_codes(Value x) {
  const auto* constant = x.as<op::Dequantize>();
  return constant && !constant->value->has_scales() ? constant->value.get() : nullptr;
}

Literal literal_of(Value constant) {
  const auto* packed = constant.as<op::Dequantize>();
  return packed ? packed->value->expand() : constant.builder().require_constant(constant);
}

std::optional<QuantizedLiteral> constant_codes(Value x) {
  if (!is_integer(x.dtype()) || size_of(x.dtype()) != 1 || !x.builder().is_constant(x)) return std::nullopt;
  if (const QuantizedLiteral* codes = as_codes(x)) return *codes;
  const Literal bytes = x.builder().require_constant(x);
  return QuantizedLiteral{x.dtype(), bytes.shape(), bytes};
}

void require_one_for_each_block(Value x, const std::vector<int64_t>& block, const Shape& shape) {
  bool fits = x.shape().size() == shape.size();
  for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
    const Size count = block[axis] >= kWholeAxis ? 1 : ceil_div(shape[axis], block[axis]);
    fits = block[axis] > 0 && x.builder().assume_equal(x.shape()[axis], count);
  }
  require<ModelError>(fits, "the scales or zero points {} do not suit the blocks of {}", x.type(), to_string(shape));
}

// An operand of a matmul in the type that kernels take, and its zero point as i32, unless that is known to be 0.
Centred recentred(const Centred& x, DType dtype) {
  const DType given = x.bytes.dtype();
  require<ModelError>(is_integer(given) && size_of(given) == 1, "{} must hold 8-bit integers", x.bytes.type());
  Builder& builder = x.bytes.builder();
  const int64_t shift = given == dtype ? 0 : (dtype == DType::kU8 ? 128 : -128);
  const Value bytes = shift == 0 ? x.bytes : cast(cast(x.bytes, DType::kI32) + static_cast<double>(shift), dtype);
  const Value zero_point = x.zero_point.value_or(builder.scalar(given, 0));
  require<ModelError>(zero_point.dtype() == given, "the zero point is {}, but its tensor is {}", zero_point.type(),
                      x.bytes.type());
  if (builder.is_constant(zero_point) && std::ranges::all_of(builder.require_constant(zero_point).integers(),
                                                             [&](int64_t zero) { return zero + shift == 0; })) {
    return {bytes, std::nullopt};
  }
  const Value wide = cast(zero_point, DType::kI32);
  return {bytes, shift == 0 ? wide : wide + static_cast<double>(shift)};
}

Value sum_of(Value bytes, Axes axes) { return reduce(ScalarOp::kAdd, cast(bytes, DType::kI32), std::move(axes)); }

Value pad_to_words(Value bytes, int axis) {
  const Size& depth = bytes.size(axis);
  if (depth.is_multiple_of(kBytesPerWord)) return bytes;
  return pad_or_crop(bytes, bytes.axis(axis), 0, ceil_div(depth, kBytesPerWord) * kBytesPerWord - depth);
}

// As `matmul`, for u8 and i8 matrices.
Value multiply_bytes(Value a, Value b) {
  const Shape rows = sizes_between(a, 0, a.rank() - 1);
  if (b.rank() == 2 && a.rank() > 2)
    return reshape(multiply_bytes(merge_axes(a, 0, a.rank() - 1), b), joined(rows, {b.size(1)}));
  const Shape batch =
      broadcast_shapes(a.builder(), sizes_between(a, 0, a.rank() - 2), sizes_between(b, 0, b.rank() - 2));
  return a.builder().add(op::MatMul{}, {broadcast_to(a, joined(batch, {a.size(-2), b.size(-2)})),
                                        broadcast_to(b, joined(batch, {b.size(-2), b.size(-1)}))});
}

// For [n, spatial..., c] and [window..., c / groups, o].
Value convolve_bytes(Value x, Value filter, const Window& window, int64_t groups) {
  if (!filter.size(-2).is_multiple_of(kBytesPerWord))
    x = merge_axes(pad_to_words(split_axis(x, -1, {groups, filter.size(-2)}), -1), x.rank() - 1, x.rank() + 1);
  return convolution(x, pad_to_words(filter, -2), window, groups);
}

// Moves the window's padding into the image.
Value pad_image(Value x, Window& window, Value scalar) {
  Shape before(x.rank());
  Shape after(x.rank());
  for (size_t i = 0; i < window.size(); ++i) {
    before[1 + i] = std::exchange(window[i].pad_before, 0);
    after[1 + i] = std::exchange(window[i].pad_after, 0);
  }
  return pad(x, before, after, scalar);
}

}  // namespace

Value quantized_constant(Builder& builder, QuantizedLiteral value) {
  if (element_count(to_shape(value.shape)).constant() < kFewestPackedElements) return builder.constant(value.expand());
  return builder.add(op::Dequantize{std::make_shared<const QuantizedLiteral>(std::move(value))}, {});
}

Value unpack(Value bytes, DType code) {
  require<ModelError>(bytes.dtype() == DType::kU8 && bytes.rank() > 0, "packed codes are {}, but must be a u8 tensor",
                      bytes.type());
  Builder& builder = bytes.builder();
  const SmallType& format = small_type(code);
  const int per_byte = 8 / format.bits;
  Shape shape = bytes.shape();
  shape.back() = shape.back() * per_byte;
  if (per_byte == 1) return cast(bytes, format.held);
  if (const auto* constant = bytes.as<op::Constant>())
    return quantized_constant(builder, {code, to_constants(shape), constant->value, {}, format.held});
  const Value shifts = builder.iota(per_byte) * format.bits;
  const Value words = unsqueeze(cast(bytes, DType::kI32), {bytes.rank()});
  const Value fields = binary(ScalarOp::kShiftRight, words, shifts);
  const Value codes =
      format.lowest == 0 ? fields & format.mask() : ((fields - format.lowest) & format.mask()) + format.lowest;
  return reshape(cast(codes, format.held), shape);
}

Value spread_over_blocks(Value x, const std::vector<int64_t>& block, const Shape& shape) {
  if (element_count(x.shape()) == 1) return reshape(x, {});
  require_one_for_each_block(x, block, shape);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.size(axis) != 1 && block[axis] > 1) x = slice(repeat_each(x, axis, block[axis]), axis, {0, shape[axis], 1});
  }
  return x;
}

Value dequantize(Value codes, Value scales, std::optional<Value> zero_points, const std::vector<int64_t>& block,
                 DType dtype, bool allows_byte_activations) {
  Builder& builder = codes.builder();
  require<ModelError>(is_float(dtype) && is_float(scales.dtype()), "the scales and the result must be floats");
  const Value zeros = zero_points.value_or(builder.scalar(codes.dtype(), 0));
  const bool may_stay_packed = codes.rank() >= 2 && is_at_most(kFewestPackedElements, element_count(codes.shape())) &&
                               arithmetic_type(dtype) == DType::kF32 && builder.is_constant(scales) &&
                               builder.is_constant(zeros) &&
                               (element_count(scales.shape()) != 1 || element_count(zeros.shape()) == 1);
  if (std::optional<QuantizedLiteral> packed = may_stay_packed ? constant_codes(codes) : std::nullopt) {
    for (const Value parameter : {scales, zeros}) {
      if (element_count(parameter.shape()) != 1) require_one_for_each_block(parameter, block, codes.shape());
    }
    packed->scaling = {element_count(scales.shape()) == 1 ? packed->shape : block, literal_of(scales),
                       literal_of(zeros), allows_byte_activations};
    packed->dtype = dtype;
    return quantized_constant(builder, std::move(*packed));
  }
  const auto spread = [&](Value x) { return spread_over_blocks(x, block, codes.shape()); };
  // Wide integers are subtracted before they are rounded.
  const DType exact = size_of(codes.dtype()) >= 4 && is_integer(codes.dtype()) ? codes.dtype() : DType::kF32;
  const Value steps = zero_points ? cast(codes, exact) - cast(spread(zeros), exact) : codes;
  return cast(cast(steps, DType::kF32) * cast(spread(scales), DType::kF32), dtype);
}

// (a - p)(b - q) = ab - pb - q(a - p), and the sums of the last two terms need no matmul.
Value integer_matmul(Centred a, Centred b) {
  require<ModelError>(a.bytes.rank() > 0 && b.bytes.rank() > 0, "a scalar is not a matrix");
  if (a.bytes.rank() == 1) {
    const Value row = integer_matmul({with_rank(a.bytes, 2), a.zero_point}, b);
    return squeeze(row, {row.rank() - std::min(b.bytes.rank(), 2)});
  }
  if (b.bytes.rank() == 1) {
    const Value column = integer_matmul(a, {unsqueeze(b.bytes, {1}), b.zero_point});
    return squeeze(column, {column.rank() - 1});
  }
  Builder& builder = a.bytes.builder();
  const Size depth = b.bytes.size(-2);
  require<ModelError>(builder.assume_equal(a.bytes.size(-1), depth), "{} cannot be multiplied by {}", a.bytes.type(),
                      b.bytes.type());
  a = recentred(a, DType::kU8);
  b = recentred(b, DType::kI8);
  a.bytes = reshape(a.bytes, joined(sizes_between(a.bytes, 0, a.bytes.rank() - 1), {depth}));

  Value sums = multiply_bytes(pad_to_words(a.bytes, -1), pad_to_words(b.bytes, -2));
  if (a.zero_point) sums = sums - *a.zero_point * sum_of(b.bytes, {-2});
  if (!b.zero_point) return sums;
  const Value rows = sum_of(a.bytes, {-1});
  return sums - *b.zero_point * (a.zero_point ? rows - *a.zero_point * index_scalar(builder, depth) : rows);
}

Value integer_convolution(Centred x, Centred filter, std::optional<Value> bias, Window window, int64_t groups) {
  // Products of centred bytes are below 2^16, so f32 sums this many exactly.
  constexpr int64_t kExactFloatDepth = 256;
  Builder& builder = x.bytes.builder();
  const int rank = filter.bytes.rank();
  require<ModelError>(x.bytes.rank() == rank && rank == std::ssize(window) + 2 && groups > 0 &&
                          builder.assume_equal(x.bytes.size(1), filter.bytes.size(1) * groups),
                      "the filter {} does not suit the input {} in {} groups", filter.bytes.type(), x.bytes.type(),
                      groups);
  const int64_t depth = Builder::require_static(element_count(sizes_between(filter.bytes, 1, rank)));
  x = recentred(x, DType::kU8);
  filter = recentred(filter, DType::kI8);

  // A depthwise filter or a first layer would be mostly padding in whole words.
  const bool is_shallow = depth <= kExactFloatDepth && is_at_most(filter.bytes.size(1), kBytesPerWord - 1);
  if (is_shallow || window.size() > 3) {
    const DType dtype = is_shallow ? DType::kF32 : DType::kI32;
    const auto centred = [&](const Centred& operand) {
      const Value values = cast(operand.bytes, dtype);
      return operand.zero_point ? values - cast(along_axis(*operand.zero_point, 0, rank), dtype) : values;
    };
    const Value sums = cast(convolve(centred(x), centred(filter), {}, window, groups), DType::kI32);
    return bias ? sums + along_axis(*bias, 1, rank) : sums;
  }

  Axes order = axis_range(2, rank);
  order.insert(order.end(), {1, 0});
  const Value weights = transpose(filter.bytes, order);
  Value image = move_axis(x.bytes, 1, -1);
  if (x.zero_point) image = pad_image(image, window, cast(*x.zero_point, DType::kU8));
  Value sums = convolve_bytes(image, weights, window, groups);
  if (x.zero_point) sums = sums - *x.zero_point * sum_of(weights, axis_range(0, rank - 1));
  if (filter.zero_point) {
    const Shape one_output_a_group = joined(sizes_between(weights, 0, rank - 1), {groups});
    Value windows =
        convolve_bytes(image, broadcast_to(builder.scalar(DType::kI8, 1), one_output_a_group), window, groups);
    if (x.zero_point) windows = windows - *x.zero_point * static_cast<double>(depth);
    sums = sums - *filter.zero_point * repeat_each(windows, rank - 1, floor_div(weights.size(-1), groups));
  }
  return move_axis(bias ? sums + *bias : sums, -1, 1);
}

}  // namespace pumice
