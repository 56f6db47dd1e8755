// The attributes of each primitive, and their names. The printer, the parser and module files all follow this list.
//
// A primitive that is missing here fails to compile, and so does one that gains or loses a member. Module files that
// are out there must still open after such a change: docs/module-format.md has the rules.
#pragma once

#include <array>

#include "graph/quantized.hpp"

namespace pumice {

// Each calls `field(key, member)` for all the members.

void describe(op::Parameter& parameter, auto& field) {
  auto& [index, type] = parameter;
  field("index", index);
  field("type", type);
}

void describe(op::Constant& constant, auto& field) {
  auto& [value] = constant;
  field("value", value);
}

void describe(QuantizedLiteral::Scaling& scaling, auto& field) {
  auto& [block, scales, zero_points, allows_byte_activations] = scaling;
  field("block", block);
  field("scales", scales);
  field("zero_points", zero_points);
  field("allows_byte_activations", allows_byte_activations);
}

void describe(QuantizedLiteral& literal, auto& field) {
  auto& [code, shape, codes, scaling, dtype, block_type] = literal;
  field("code", code);
  field("shape", shape);
  field("codes", codes);
  field("scaling", scaling);
  field("dtype", dtype);
  field("block_type", block_type);
}

void describe(op::Dequantize& constant, auto& field) {
  auto& [value] = constant;
  field("value", value);
}

void describe(op::Sizes& sizes, auto& field) {
  auto& [type, values] = sizes;
  field("type", type);
  field("values", values);
}

void describe(op::ReadSizes& read, auto& field) {
  auto& [first_symbol, may_be_negative] = read;
  field("first_symbol", first_symbol);
  field("may_be_negative", may_be_negative);
}

void describe(op::Iota& iota, auto& field) {
  auto& [count] = iota;
  field("count", count);
}

void describe(op::Elementwise& elementwise, auto& field) {
  auto& [op, dtype] = elementwise;
  field("function", op);
  field("dtype", dtype);
}

void describe(op::Reshape& reshape, auto& field) {
  auto& [shape] = reshape;
  field("shape", shape);
}

void describe(op::Transpose& transpose, auto& field) {
  auto& [permutation] = transpose;
  field("permutation", permutation);
}

void describe(op::Broadcast& broadcast, auto& field) {
  auto& [shape] = broadcast;
  field("shape", shape);
}

void describe(op::Stretch& stretch, auto& field) {
  auto& [axis, size] = stretch;
  field("axis", axis);
  field("size", size);
}

void describe(op::Slice::Range& range, auto& field) {
  auto& [start, count, step] = range;
  field("start", start);
  field("count", count);
  field("step", step);
}

void describe(op::Slice& slice, auto& field) {
  auto& [ranges] = slice;
  field("ranges", ranges);
}

void describe(op::Pad& pad, auto& field) {
  auto& [before, after] = pad;
  field("before", before);
  field("after", after);
}

void describe(op::Concat& concat, auto& field) {
  auto& [axis] = concat;
  field("axis", axis);
}

void describe(op::Gather& gather, auto& field) {
  auto& [axis, bounds] = gather;
  field("axis", axis);
  field("bounds", bounds);
}

void describe(op::Scatter& scatter, auto& field) {
  auto& [axis] = scatter;
  field("axis", axis);
}

void describe(op::Scan& scan, auto& field) {
  auto& [op, axis] = scan;
  field("function", op);
  field("axis", axis);
}

void describe(op::Sort& sort, auto& field) {
  auto& [limit] = sort;
  field("limit", limit);
}

void describe(op::Suppress& suppress, auto& field) {
  auto& [limit] = suppress;
  field("limit", limit);
}

void describe(op::Forest& forest, auto& field) {
  auto& [op, depth] = forest;
  field("function", op);
  field("depth", depth);
}

void describe(op::Recurrence& recurrence, auto& field) {
  auto& [gates, resets_product] = recurrence;
  field("gates", gates);
  field("resets_product", resets_product);
}

void describe(op::Reduce& reduce, auto& field) {
  auto& [op, axes] = reduce;
  field("function", op);
  field("axes", axes);
}

void describe(WindowAxis& axis, auto& field) {
  auto& [size, stride, dilation, pad_before, pad_after] = axis;
  field("size", size);
  field("stride", stride);
  field("dilation", dilation);
  field("pad_before", pad_before);
  field("pad_after", pad_after);
}

void describe(op::Convolution& convolution, auto& field) {
  auto& [window, groups] = convolution;
  field("window", window);
  field("groups", groups);
}

void describe(op::Pool& pool, auto& field) {
  auto& [op, window] = pool;
  field("function", op);
  field("window", window);
}

void describe(op::Attention& attention, auto& field) {
  auto& [scale, zero_nan_rows, fill, bias_first, softcap, offset, keys_before, keys_after, has_mask, has_sinks,
         has_offsets, has_lengths, gives_statistics] = attention;
  field("scale", scale);
  field("zero_nan_rows", zero_nan_rows);
  // A module file of version 1 has none of the rest, and means their defaults.
  field("fill", fill);
  field("bias_first", bias_first);
  field("softcap", softcap);
  field("offset", offset);
  field("keys_before", keys_before);
  field("keys_after", keys_after);
  field("has_mask", has_mask);
  field("has_sinks", has_sinks);
  field("has_offsets", has_offsets);
  field("has_lengths", has_lengths);
  field("gives_statistics", gives_statistics);
}

void describe(op::AttentionMatMul& matmul, auto& field) {
  auto& [scale, dropout, columns_before, columns_after, is_gradient, has_bias] = matmul;
  field("scale", scale);
  field("dropout", dropout);
  field("columns_before", columns_before);
  field("columns_after", columns_after);
  field("is_gradient", is_gradient);
  field("has_bias", has_bias);
}

template <typename Kind, typename... Kinds>
concept OneOf = (std::is_same_v<Kind, Kinds> || ...);

template <OneOf<op::Seed, op::MatMul, op::If, op::While> Kind>
void describe(Kind& /*primitive*/, auto& /*field*/) {
  static_assert(std::is_empty_v<Kind>);
}

// Its function has no form in text or in a file.
void describe(op::Callback& /*callback*/, auto& /*field*/) {}

/// What a record is read into. Those that hold a literal have no default.
template <typename Record>
Record blank() {
  const auto zero = [] { return Literal(Scalar::of_integer(DType::kU8, 0)); };
  if constexpr (std::is_same_v<Record, op::Constant>) {
    return {zero()};
  } else if constexpr (std::is_same_v<Record, QuantizedLiteral>) {
    return {.codes = zero()};
  } else if constexpr (std::is_same_v<Record, QuantizedLiteral::Scaling>) {
    return {{}, zero(), zero()};
  } else {
    return {};
  }
}

/// Whether the parts of a quantised constant that has been read fit together.
bool is_consistent(const QuantizedLiteral& literal);

std::optional<DType> dtype_named(std::string_view name);
std::optional<ScalarOp> scalar_op_named(std::string_view name);

/// In the order of op::Gather::Bounds.
inline constexpr std::array<std::string_view, 2> kBoundsNames = {"checked", "clamped"};

}  // namespace pumice
