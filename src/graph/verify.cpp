// The rules that say which graphs are legal.
#include "graph/verify.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/check.hpp"
#include "graph/attention_matmul.hpp"
#include "graph/host_function.hpp"
#include "graph/quantized.hpp"

namespace pumice {
namespace {

template <typename... Arguments>
void expect(bool condition, fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  require<ModelError, Arguments...>(condition, format, std::forward<Arguments>(arguments)...);
}

// Symbolic sizes get the benefit of the doubt: the builder guards them.
bool may_be_equal(const Size& a, const Size& b) { return !a.is_constant() || !b.is_constant() || a == b; }
bool is_negative(const Size& size) { return size.bounds().high < 0; }

const TensorType kCondition{DType::kBool, {}};

// One overload for each primitive.
class TypeRules {
 public:
  TypeRules(std::span<const TensorType* const> operands, std::span<const Graph> regions)
      : operands_(operands), regions_(regions) {}

  TensorType operator()(const op::Parameter& parameter) const { return leaf(parameter.type); }
  TensorType operator()(const op::Iota& iota) const { return leaf({DType::kI32, {iota.count}}); }

  TensorType operator()(const op::Seed& /*seed*/) const { return leaf({DType::kU32, {4}}); }

  TensorType operator()(const op::Constant& constant) const {
    return leaf({constant.value.dtype(), to_shape(constant.value.shape())});
  }

  TensorType operator()(const op::Dequantize& constant) const {
    return leaf({constant.value->dtype, to_shape(constant.value->shape)});
  }

  TensorType operator()(const op::Sizes& sizes) const {
    expect(is_signed_integer(sizes.type.dtype) && element_count(sizes.type.shape) == std::ssize(sizes.values),
           "{} sizes cannot be a {}", sizes.values.size(), sizes.type);
    return leaf(sizes.type);
  }

  TensorType operator()(const op::ReadSizes& /*read*/) const {
    const TensorType& x = sole_operand();
    expect(is_integer(x.dtype) && is_static(x.shape), "{} cannot be read as sizes", x);
    return x;
  }

  TensorType operator()(const op::Elementwise& elementwise) const {
    const ScalarOpInfo& scalar = info(elementwise.op);
    expect_operands(scalar.arity);
    const size_t first = elementwise.op == ScalarOp::kSelect ? 1 : 0;
    expect(first == 0 || operand(0).dtype == DType::kBool, "the condition is {}, but must be bool", operand(0));
    const DType dtype = common_dtype(first);
    const bool only_moves = elementwise.op == ScalarOp::kSelect || elementwise.op == ScalarOp::kBitcast;
    expect(scalar.accepts(dtype) && (only_moves || !is_small(dtype)), "{} does not take {}", scalar.name, dtype);
    expect(only_moves || !is_small(elementwise.dtype), "{} does not give {}", scalar.name, elementwise.dtype);
    const bool keeps_bits = elementwise.op == ScalarOp::kBitcast && size_of(elementwise.dtype) == size_of(dtype);
    expect(elementwise.op == ScalarOp::kCast || keeps_bits ||
               elementwise.dtype == (scalar.gives_bool ? DType::kBool : dtype),
           "{} of {} does not give {}", scalar.name, dtype, elementwise.dtype);
    Shape shape;
    for (const TensorType* type : operands_) {
      if (shape.empty()) shape = type->shape;
      expect(type->shape.empty() || type->shape.size() == shape.size(), "{} has another rank than {}", *type,
             operand(0));
      for (int axis = 0; axis < type->rank(); ++axis) {
        if (shape[axis] == 1) shape[axis] = type->shape[axis];
        expect(type->shape[axis] == 1 || type->shape[axis] == shape[axis], "{} does not broadcast on axis {}", *type,
               axis);
      }
    }
    return {elementwise.dtype, shape};
  }

  TensorType operator()(const op::Reshape& reshape) const {
    const TensorType& x = sole_operand();
    TensorType result{x.dtype, reshape.shape};
    expect(may_be_equal(element_count(x.shape), element_count(result.shape)), "{} cannot be reshaped to {}", x, result);
    return result;
  }

  TensorType operator()(const op::Transpose& transpose) const {
    const TensorType& x = sole_operand();
    expect(std::ranges::is_permutation(transpose.permutation, axis_range(0, x.rank())),
           "{} is not a permutation of the axes of {}", transpose.permutation, x);
    return {x.dtype, permuted(x.shape, transpose.permutation)};
  }

  TensorType operator()(const op::Broadcast& broadcast) const {
    const TensorType& x = sole_operand();
    TensorType result{x.dtype, broadcast.shape};
    expect(std::ranges::equal(x.shape, result.shape,
                              [](const Size& from, const Size& to) { return from == 1 || from == to; }),
           "{} cannot be broadcast to {}", x, result);
    return result;
  }

  TensorType operator()(const op::Stretch& stretch) const {
    TensorType result = sole_operand();
    expect_axis(stretch.axis, result);
    result.shape[stretch.axis] = stretch.size;
    return result;
  }

  TensorType operator()(const op::Slice& slice) const {
    const TensorType& x = sole_operand();
    expect(slice.ranges.size() == x.shape.size(), "{} ranges cannot slice {}", slice.ranges.size(), x);
    TensorType result{x.dtype, {}};
    for (const auto& [start, count, step] : slice.ranges) {
      const Size& extent = x.shape[result.shape.size()];
      const auto is_outside = [&](const Size& index) { return is_negative(index) || is_at_most(extent, index); };
      expect(step != 0 && (count.bounds().low <= 0 || !(is_outside(start) || is_outside(start + (count - 1) * step))),
             "{} elements from {} in steps of {} leave axis {} of {}", count, start, step, result.rank(), x);
      result.shape.push_back(count);
    }
    return result;
  }

  TensorType operator()(const op::Pad& pad) const {
    expect_operands(2);
    TensorType result{common_dtype(), operand(0).shape};
    expect(operand(1).rank() == 0, "the padding value is {}, but must be a scalar", operand(1));
    expect(pad.before.size() == result.shape.size() && pad.after.size() == result.shape.size(),
           "{} needs padding for each of its axes", operand(0));
    for (int axis = 0; axis < result.rank(); ++axis) {
      expect(!is_negative(pad.before[axis]) && !is_negative(pad.after[axis]), "padding is negative");
      result.shape[axis] = pad.before[axis] + result.shape[axis] + pad.after[axis];
    }
    return result;
  }

  TensorType operator()(const op::Concat& concat) const {
    expect(!operands_.empty(), "there is nothing to concatenate");
    expect_axis(concat.axis, operand(0));
    TensorType result{common_dtype(), operand(0).shape};
    std::vector<Size> lengths;
    for (size_t i = 0; i < operands_.size(); ++i) {
      Shape expected = operand(0).shape;
      if (operand(i).rank() == result.rank()) expected[concat.axis] = operand(i).shape[concat.axis];
      expect(operand(i).shape == expected, "input {} is {}, but input 0 is {}; they may differ only on axis {}", i,
             operand(i), operand(0), concat.axis);
      lengths.push_back(expected[concat.axis]);
    }
    result.shape[concat.axis] = sum_of(lengths);
    return result;
  }

  TensorType operator()(const op::Gather& gather) const {
    expect_operands(2);
    const TensorType& indices = operand(1);
    expect_axis(gather.axis, operand(0));
    expect(indices.dtype == DType::kI32 || indices.dtype == DType::kI64, "indices are {}, but must be i32 or i64",
           indices);
    TensorType result = operand(0);
    result.shape.insert(result.shape.erase(result.shape.begin() + gather.axis), indices.shape.begin(),
                        indices.shape.end());
    expect(operand(0).shape[gather.axis] != 0 || !is_at_most(1, element_count(result.shape)),
           "axis {} of {} is empty, so no index is in range", gather.axis, operand(0));
    return result;
  }

  TensorType operator()(const op::Scatter& scatter) const {
    expect_operands(3);
    expect_axis(scatter.axis, operand(0));
    expect_same_dtype(2, 0);
    Shape expected = operand(0).shape;
    if (operand(2).rank() == operand(0).rank()) expected[scatter.axis] = operand(2).shape[scatter.axis];
    expect(operand(2).shape == expected, "the updates are {}, but the data is {}; they may differ only on axis {}",
           operand(2), operand(0), scatter.axis);
    expect(operand(1).dtype == DType::kI32 &&
               std::ranges::equal(operand(1).shape, expected,
                                  [](const Size& from, const Size& to) { return from == 1 || from == to; }),
           "the indices {} do not suit the updates {}", operand(1), operand(2));
    return operand(0);
  }

  TensorType operator()(const op::Scan& scan) const {
    if (operands_.size() != 2) expect_operands(1);
    expect_reduction(scan.op);
    expect_axis(scan.axis, operand(0));
    expect(size_of(operand(0).dtype) >= 4, "a scan does not take {}", operand(0).dtype);
    expect(operands_.size() == 1 || operand(1) == TensorType{DType::kI32, operand(0).shape},
           "the groups {} do not suit {}", *operands_.back(), operand(0));
    return operand(0);
  }

  TensorType operator()(const op::Sort& sort) const {
    const TensorType& keys = sole_operand();
    expect(keys.rank() >= 2 && (keys.dtype == DType::kU32 || (keys.dtype == DType::kF32 && columns(0) == 1)),
           "{} are not keys to sort by", keys);
    TensorType result{DType::kI32, {keys.shape.begin(), keys.shape.end() - 1}};
    if (sort.limit) {
      expect(!is_negative(rows(0) - *sort.limit), "{} are fewer than {} keys", keys, *sort.limit);
      result.shape.back() = *sort.limit;
    }
    return result;
  }

  TensorType operator()(const op::Suppress& suppress) const {
    if (operands_.size() != 5) expect_operands(4);
    expect_ranks({3, 3});
    const Shape& scores = operand(1).shape;
    expect_operand(0, {DType::kF32, {scores[0], scores[2], 4}});
    expect_operand(1, {DType::kF32, scores});
    expect_operand(2, {DType::kI32, {}});
    for (size_t index = 3; index < operands_.size(); ++index) expect_operand(index, {DType::kF32, {}});
    return {DType::kI32, {scores[0], scores[1], suppress.limit}};
  }

  TensorType operator()(const op::Forest& forest) const {
    expect_operands(4);
    expect_ranks({2, 2, 2, 2});
    expect_reduction(forest.op);
    const DType word = operand(0).dtype;
    expect(word == DType::kU32 || word == DType::kU64, "{} are not keys to decide by", operand(0));
    expect_operand(1, {word, {rows(1), op::Forest::kNodeWords}});
    expect_operand(2, {DType::kI32, operand(2).shape});
    expect(operand(3).dtype == DType::kF32 || operand(3).dtype == DType::kF64, "{} are not leaves", operand(3));
    for (const Size& size : {columns(0), rows(1), rows(2), columns(2), rows(3), columns(3)})
      expect(size.is_constant() && size.constant() > 0, "only a forest's rows may be open or empty");
    expect(forest.depth >= 0 && forest.depth < rows(1).constant(), "{} nodes are not {} deep", rows(1), forest.depth);
    return {operand(3).dtype, {rows(0), rows(2), columns(3)}};
  }

  TensorType operator()(const op::Recurrence& recurrence) const {
    if (operands_.size() != 5) expect_operands(4);
    expect_ranks({3, 2});
    const int gates = recurrence.gates;
    expect(gates == op::Recurrence::kElman || gates == op::Recurrence::kGru || gates == op::Recurrence::kLstm,
           "no recurrent layer has {} gates", gates);
    const Size& steps = operand(0).shape[0];
    const Size& batch = rows(0);
    const Size& hidden = rows(1);
    expect_operand(0, {DType::kF32, {steps, batch, hidden * gates}});
    expect_operand(1, {DType::kF32, {hidden, hidden * gates}});
    expect_operand(2, {DType::kF32, {hidden * gates}});
    expect_operand(3, {DType::kF32, {recurrence.states(), batch, hidden}});
    if (operands_.size() == 5) expect_operand(4, {DType::kBool, {steps, batch}});
    return {DType::kF32, {steps + recurrence.states(), batch, hidden}};
  }

  TensorType operator()(const op::Reduce& reduce) const {
    TensorType result = sole_operand();
    expect_reduction(reduce.op);
    expect(is_float(result.dtype) || is_integer(result.dtype), "a reduction by {} does not take {}", reduce.op,
           result.dtype);
    expect(std::ranges::adjacent_find(reduce.axes, std::greater_equal()) == reduce.axes.end(),
           "the axes {} repeat or do not ascend", reduce.axes);
    for (const int axis : reduce.axes) {
      expect_axis(axis, operand(0));
      result.shape[axis] = 1;
    }
    return result;
  }

  TensorType operator()(const op::MatMul& /*matmul*/) const {
    expect_operands(2);
    expect_matrices();
    expect(columns(0) == rows(1), "{} cannot be multiplied by {}", operand(0), operand(1));
    return {product_dtype(), with_columns(columns(1)).shape};
  }

  TensorType operator()(const op::Convolution& convolution) const {
    expect_operands(2);
    TensorType result = slide(convolution.window);
    const TensorType& filter = operand(1);
    expect(filter.rank() == result.rank() && is_static(filter.shape) &&
               std::ranges::equal(std::span(filter.shape).first(convolution.window.size()), convolution.window,
                                  [](const Size& size, const WindowAxis& axis) { return size == axis.size; }),
           "the filter {} does not match the window", filter);
    expect(convolution.groups > 0 && columns(0) == rows(1) * convolution.groups,
           "the input has {} channels, but the filter takes {} in each of {} groups", columns(0), rows(1),
           convolution.groups);
    expect(columns(1).is_multiple_of(convolution.groups), "{} output channels do not divide into {} groups", columns(1),
           convolution.groups);
    result.shape.back() = columns(1);
    return {product_dtype(), result.shape};
  }

  TensorType operator()(const op::Pool& pool) const {
    expect_operands(1);
    expect_floats();
    expect(pool.op == ScalarOp::kAdd || pool.op == ScalarOp::kMax, "{} is not a way to pool", pool.op);
    return slide(pool.window);
  }

  TensorType operator()(const op::Attention& attention) const {
    const size_t named = 3 + attention.has_mask + attention.has_sinks + attention.has_offsets + attention.has_lengths;
    if (operands_.size() != named + 1) expect_operands(named);
    expect_floats(operands_.size() > named ? 4 : 3);
    const Shape& queries = operand(0).shape;
    const auto matrices = [](Shape batch, const Size& height, const Size& width) {
      batch.end()[-2] = height;
      batch.back() = width;
      return batch;
    };
    expect(
        queries.size() >= 2 && operand(1).shape.size() == queries.size() && operand(2).shape.size() == queries.size(),
        "queries {}, keys {} and values {} are not batches of matrices", operand(0), operand(1), operand(2));
    Shape shared = queries;
    if (shared.size() > 2 && exact_div(shared.end()[-3], operand(1).shape.end()[-3]))
      shared.end()[-3] = operand(1).shape.end()[-3];
    expect(operand(1).shape == matrices(shared, rows(1), columns(0)) &&
               operand(2).shape == matrices(shared, rows(1), columns(2)) && columns(0).is_constant() &&
               columns(2).is_constant(),
           "queries {}, keys {} and values {} do not fit together", operand(0), operand(1), operand(2));
    expect(std::min(attention.keys_before, attention.keys_after) >= 0 &&
               std::max(attention.keys_before, attention.keys_after) <= op::Attention::kUnbounded,
           "a window must reach from 0 to 2^31 - 1 keys to each side");

    const auto [bias, mask, sinks, offsets, lengths] = AttentionExtras<const TensorType*>::of(attention, operands_);
    const auto expect_type = [](std::optional<const TensorType*> given, const TensorType& wanted) {
      if (given) expect(**given == wanted, "an input is {}, but must be {}", **given, wanted);
    };
    if (bias) expect_type(bias, {(*bias)->dtype, matrices(queries, rows(0), rows(1))});
    expect_type(mask, {DType::kBool, matrices(queries, rows(0), rows(1))});
    expect_type(sinks, {DType::kF32, matrices(queries, 1, 1)});
    expect_type(offsets, {DType::kI32, matrices(queries, 1, 1)});
    expect_type(lengths, {DType::kI32, matrices(queries, 1, 1)});
    if (!attention.gives_statistics) return with_columns(columns(2));
    expect(!sinks, "the statistics of attention have no sinks");
    return {DType::kF32, with_columns(columns(2)).shape};
  }

  TensorType operator()(const op::AttentionMatMul& matmul) const {
    using Operands = AttentionMatMulOperands<const TensorType*>;
    expect_operands(Operands::count(matmul));
    expect_floats(3);
    expect(std::ranges::all_of(operands_, [](const TensorType* type) { return type->rank() >= 2; }),
           "an input is not a batch of matrices");
    expect(std::min(matmul.columns_before, matmul.columns_after) >= 0 &&
               std::max(matmul.columns_before, matmul.columns_after) <= op::Attention::kUnbounded,
           "a window must reach from 0 to 2^31 - 1 columns to each side");
    expect(matmul.dropout >= 0 && matmul.dropout <= 1, "a probability must lie between 0 and 1");

    const auto expect_matrices = [&](std::optional<const TensorType*> given, DType dtype, const Size& height,
                                     const Size& width) {
      TensorType wanted{dtype, with_columns(width).shape};
      wanted.shape.end()[-2] = height;
      if (given) expect(**given == wanted, "an input is {}, but must be {}", **given, wanted);
    };
    const auto expect_head = [&](std::optional<const TensorType*> given, const Size& height, const TensorType* like) {
      const Size& width = like->shape.back();
      expect(width.is_constant() && width != 0, "{} has no constant head size", *like);
      expect_matrices(given, operand(0).dtype, height, width);
    };
    const Operands in = Operands::of(matmul, operands_);
    expect_head(in.b, rows(1), in.a);
    expect_head(in.right, rows(1), in.right);
    if (in.c) expect_head(in.c, rows(0), *in.c);
    if (in.c) expect_head(in.d, rows(1), *in.c);
    for (const auto given : {std::optional(in.maxima), std::optional(in.factors), in.deltas, in.bias})
      expect_matrices(given, DType::kF32, rows(0), rows(1));
    for (const auto given : {in.row_seeds, in.column_seeds}) expect_matrices(given, DType::kU32, rows(0), rows(1));
    return {DType::kF32, with_columns(columns(2)).shape};
  }

  std::vector<TensorType> operator()(const op::Callback& callback) const {
    expect(callback.function && !callback.function->results.empty(), "a callback needs a function with results");
    return callback.function->results;
  }

  std::vector<TensorType> operator()(const op::If& /*branch*/) const {
    expect(regions_.size() == 2, "an if has two regions");
    expect_condition();
    std::vector<TensorType> results = call(regions_[0], operands_.subspan(1));
    const std::vector<TensorType> others = call(regions_[1], operands_.subspan(1));
    expect(results == others, "one branch gives {}, but the other {}", fmt::join(results, ", "),
           fmt::join(others, ", "));
    return results;
  }

  std::vector<TensorType> operator()(const op::While& /*loop*/) const {
    expect(regions_.size() == 1, "a while has one region");
    expect_condition();
    std::vector<TensorType> carried = call(regions_[0], operands_);
    expect(!carried.empty() && carried.size() <= operands_.size(), "the body gives {} values", carried.size());
    for (size_t i = 0; i < carried.size(); ++i) {
      expect(carried[i] == operand(i), "carried value {} enters as {}, but leaves as {}", i, operand(i), carried[i]);
    }
    return carried;
  }

 private:
  static void expect_reduction(ScalarOp op) {
    expect(op == ScalarOp::kAdd || op == ScalarOp::kMul || op == ScalarOp::kMin || op == ScalarOp::kMax,
           "{} is not a way to reduce", op);
  }

  const TensorType& operand(size_t index) const { return *operands_[index]; }
  const Size& rows(size_t index) const { return operand(index).shape.end()[-2]; }
  const Size& columns(size_t index) const { return operand(index).shape.back(); }

  void expect_operands(size_t count) const {
    expect(operands_.size() == count, "there are {} inputs, but must be {}", operands_.size(), count);
  }

  void expect_operand(size_t index, const TensorType& wanted) const {
    expect(operand(index) == wanted, "input {} is {}, but must be {}", index, operand(index), wanted);
  }

  // Of the first operands.
  void expect_ranks(std::initializer_list<int> ranks) const {
    for (size_t index = 0; const int rank : ranks) {
      expect(operand(index).rank() == rank, "input {} is {}, but must have {} axes", index, operand(index), rank);
      ++index;
    }
  }

  static void expect_axis(int axis, const TensorType& type) {
    expect(axis >= 0 && axis < type.rank(), "{} has no axis {}", type, axis);
  }

  void expect_condition() const {
    expect(!operands_.empty() && operand(0) == kCondition, "the condition must be a bool scalar");
  }

  TensorType leaf(TensorType type) const {
    expect_operands(0);
    return type;
  }

  const TensorType& sole_operand() const {
    expect_operands(1);
    return operand(0);
  }

  void expect_same_dtype(size_t index, size_t other) const {
    expect(operand(index).dtype == operand(other).dtype,
           "input {} is {}, but input {} is {}; their element types must match", index, operand(index), other,
           operand(other));
  }

  DType common_dtype(size_t first = 0) const {
    for (size_t i = first + 1; i < operands_.size(); ++i) expect_same_dtype(i, first);
    return operand(first).dtype;
  }

  // Attention's bias, the fourth operand, may be wider than the rest.
  void expect_floats(size_t count = SIZE_MAX) const {
    for (size_t i = 0; i < std::min(count, operands_.size()); ++i) {
      expect(arithmetic_type(operand(i).dtype) == DType::kF32, "input {} is {}, but must be f16, bf16 or f32", i,
             operand(i));
      if (i < 3) expect_same_dtype(i, 0);
    }
  }

  DType product_dtype() const {
    if (operand(0).dtype == DType::kU8 && operand(1).dtype == DType::kI8) {
      expect(rows(1).is_multiple_of(kBytesPerWord), "the depth of {} is not whole words", operand(1));
      return DType::kI32;
    }
    const bool has_narrow_weights =
        operand(0).dtype == DType::kF32 && is_half(operand(1).dtype) && operands_.size() == 2;
    if (!has_narrow_weights) expect_floats();
    return operand(0).dtype;
  }

  void expect_matrices() const {
    const Shape& first = operand(0).shape;
    for (const TensorType* type : operands_) {
      expect(first.size() >= 2 && type->shape.size() == first.size() &&
                 std::equal(first.begin(), first.end() - 2, type->shape.begin()),
             "{} and {} are not equal batches of matrices", operand(0), *type);
    }
  }

  TensorType with_columns(const Size& count) const {
    TensorType result = operand(0);
    result.shape.back() = count;
    return result;
  }

  TensorType slide(const Window& window) const {
    TensorType result = operand(0);
    expect(!window.empty() && window.size() + 2 == result.shape.size(), "a window of {} axes cannot slide over {}",
           window.size(), result);
    require<UnsupportedError>(window.size() <= 3, "a window has {} axes; the most is 3", window.size());
    for (size_t i = 0; i < window.size(); ++i) {
      const WindowAxis& axis = window[i];
      expect(std::min({axis.size, axis.stride, axis.dilation}) > 0 &&
                 std::max({axis.size, axis.stride, axis.dilation}) <= kMaxElements,
             "window sizes, strides and dilations must be positive and below 2^31");
      expect(!is_negative(axis.pad_before) && !is_negative(axis.pad_after), "padding is negative");
      result.shape[i + 1] = axis.positions(result.shape[i + 1]);
      expect(!is_negative(result.shape[i + 1] - 1), "a window of {} does not fit in a spatial size of {}", axis.span(),
             operand(0).shape[i + 1]);
    }
    return result;
  }

  static std::vector<TensorType> call(const Graph& region, std::span<const TensorType* const> arguments) {
    expect(region.parameter_count == arguments.size(), "a region takes {} values, but is given {}",
           region.parameter_count, arguments.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      expect(region.parameter_type(i) == *arguments[i], "a region takes {}, but is given {}", region.parameter_type(i),
             *arguments[i]);
    }
    std::vector<TensorType> results;
    results.reserve(region.results.size());
    for (const Ref result : region.results) results.push_back(region.type(result));
    return results;
  }

  std::span<const TensorType* const> operands_;
  std::span<const Graph> regions_;
};

}  // namespace

std::vector<TensorType> infer_types(const Primitive& primitive, std::span<const TensorType* const> operands,
                                    std::span<const Graph> regions) {
  const TypeRules rules(operands, regions);
  std::vector<TensorType> types =
      std::visit([&](const auto& kind) { return std::vector<TensorType>{rules(kind)}; }, primitive);
  for (const TensorType& type : types) {
    expect(std::ranges::none_of(type.shape, is_negative), "the result {} has a negative size", type);
    require<UnsupportedError>(type.rank() <= kMaxRank, "a tensor has rank {}; the most is {}", type.rank(), kMaxRank);
    require<UnsupportedError>(element_count(type.shape).bounds().low <= kMaxElements,
                              "the tensor {} has more than {} elements", type, kMaxElements);
    require<UnsupportedError>(
        std::ranges::all_of(type.shape, [](const Size& size) { return size.bounds().low <= kMaxElements; }),
        "the tensor {} has an axis of more than {} elements", type, kMaxElements);
  }
  return types;
}

void verify(const Graph& graph) {
  const auto exists_before = [&](Ref ref, size_t end) {
    return ref.node < end && ref.result < graph[ref].types.size();
  };
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    const auto* parameter = node.as<op::Parameter>();
    ensure(index < graph.parameter_count ? parameter && std::cmp_equal(parameter->index, index) : !parameter,
           "parameters are not the first nodes, in order");
    std::vector<const TensorType*> operands;
    for (const Ref operand : node.operands) {
      ensure(exists_before(operand, index), "a node uses a value that is not defined before it");
      operands.push_back(&graph.type(operand));
    }
    for (const Graph& region : node.regions) verify(region);
    try {
      expect(infer_types(node.primitive, operands, node.regions) == node.types, "its recorded types are wrong");
    } catch (const ModelError& error) {
      internal_error(fmt::format("node {:?} ({}): {}", node.name, name_of(node.primitive), error.what()));
    }
  }
  for (const Ref result : graph.results) ensure(exists_before(result, graph.nodes.size()), "a result is not defined");
}

void verify(const Function& function) {
  verify(function.body);
  ensure(function.parameter_names.size() == function.body.parameter_count &&
             function.result_names.size() == function.body.results.size(),
         "a function's names do not match its body");
}

}  // namespace pumice
