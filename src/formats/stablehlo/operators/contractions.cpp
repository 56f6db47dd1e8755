// Contractions and convolutions.
#include "formats/stablehlo/operators/contractions.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "formats/stablehlo/operators/windows.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/ordering.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::stablehlo {
namespace {

// The type that both operands are multiplied in: the result's, unless that would lose some of theirs.
DType multiplication_type(const OperationCall& call, Value a, Value b) {
  DType dtype = call.result_type().dtype;
  for (const DType own : {a.dtype(), b.dtype()}) {
    if (is_float(own) && own != dtype) dtype = own == DType::kF64 || dtype == DType::kF64 ? DType::kF64 : DType::kF32;
  }
  return is_float(dtype) || size_of(dtype) >= 4 ? dtype : DType::kI32;
}

// One operand of a contraction.
struct Factor {
  Factor(Value x, Axes batch_axes, Axes summed_axes)
      : value(x),
        batch(std::move(batch_axes)),
        summed(std::move(summed_axes)),
        free(other_axes(x.rank(), chained(batch, summed))) {
    require<ModelError>(std::ssize(chained(batch, chained(summed, free))) == x.rank(), "an axis of {} is named twice",
                        x.type());
  }

  Shape sizes(const Axes& axes) const { return permuted(value.shape(), axes); }
  Value as_matrices(const Axes& rows, const Axes& columns) const {
    const Shape shape = joined(sizes(batch), {element_count(sizes(rows)), element_count(sizes(columns))});
    return reshape(arrange(value, chained(batch, chained(rows, columns))), shape);
  }
  bool is_summed_last() const { return !summed.empty() && summed.back() == value.rank() - 1; }

  Value value;
  Axes batch;
  Axes summed;
  Axes free;
};

Value contract(const Factor& a, const Factor& b) {
  Builder& builder = a.value.builder();
  require<ModelError>(assume_same_shape(builder, a.sizes(a.batch), b.sizes(b.batch)) &&
                          assume_same_shape(builder, a.sizes(a.summed), b.sizes(b.summed)),
                      "the dimensions of {} and {} do not match", a.value.type(), b.value.type());
  // An einsum gives its operands in either order. In the other order this one needs no transpose, which also lets the
  // attention pass recognise it.
  if (b.is_summed_last() && !a.is_summed_last()) {
    const int batch = static_cast<int>(a.batch.size());
    const int middle = batch + static_cast<int>(b.free.size());
    const Value swapped = contract(b, a);
    return arrange(
        swapped, chained(axis_range(0, batch), chained(axis_range(middle, swapped.rank()), axis_range(batch, middle))));
  }
  const Shape shape = joined(a.sizes(a.batch), joined(a.sizes(a.free), b.sizes(b.free)));
  if (element_count(a.sizes(a.summed)) == 0) return broadcast_to(scalar_like(a.value, 0), shape);
  const Value left = a.as_matrices(a.free, a.summed);
  const Value right = b.as_matrices(b.summed, b.free);
  return reshape(a.summed.empty() ? left * right : matmul(left, right), shape);
}

// [n, spatial..., c] by [window..., c / groups, o], for what the convolution kernels do not take.
Value convolve_by_matmul(Value x, Value filter, const Window& window, int64_t groups) {
  Window all = window;
  all.emplace(all.begin());
  all.emplace_back();
  const Value taps = gather_windows(x, all, scalar_like(x, 0));
  const Shape places = sizes_between(taps, 0, x.rank() - 1);
  const Size k = filter.size(-2) * taps.size(-1);
  const Value rows = swap_axes(reshape(taps, {element_count(places), groups, k}), 0, 1);
  const Value columns = reshape(filter, {taps.size(-1), filter.size(-2), groups, floor_div(filter.size(-1), groups)});
  const Value sums = matmul(rows, merge_axes(transpose(columns, {2, 1, 0, 3}), 1, 3));
  return reshape(swap_axes(sums, 0, 1), joined(places, {filter.size(-1)}));
}

constexpr auto kOperators = std::to_array<Operator>({
    {"dot_general", [](const OperationCall& call) -> Results { return dot(call, call[0], call[1]); }},
    {"dot", [](const OperationCall& call) -> Results { return dot(call, call[0], call[1]); }},
    {"chlo.ragged_dot", [](const OperationCall& call) -> Results { return ragged_dot(call, call[0], call[1]); }},
    {"convolution", [](const OperationCall& call) -> Results { return convolve(call, call[0], call[1]); }},
    {"dynamic_conv", [](const OperationCall& call) -> Results { return convolve(call, call[0], call[1]); }},
});

}  // namespace

Value dot(const OperationCall& call, Value a, Value b) {
  const DType dtype = multiplication_type(call, a, b);
  const bool is_general = call.operation().name.ends_with("general");
  const Factor left(cast(a, dtype), call.axes("lhs_batching_dimensions", a.rank()),
                    is_general ? call.axes("lhs_contracting_dimensions", a.rank()) : Axes{a.axis(-1)});
  const Factor right(cast(b, dtype), call.axes("rhs_batching_dimensions", b.rank()),
                     is_general ? call.axes("rhs_contracting_dimensions", b.rank()) : Axes{b.axis(0)});
  return cast(contract(left, right), call.result_type().dtype);
}

// One axis of `a` is cut into groups. It gets a last axis for those, in which all but each group's own part is zero.
Value ragged_dot(const OperationCall& call, Value a, Value b) {
  const DType dtype = multiplication_type(call, a, b);
  const Factor left(cast(a, dtype), call.axes("lhs_batching_dimensions", a.rank()),
                    call.axes("lhs_contracting_dimensions", a.rank()));
  const Factor right(cast(b, dtype), call.axes("rhs_batching_dimensions", b.rank()),
                     call.axes("rhs_contracting_dimensions", b.rank()));
  const int ragged = call.axis("lhs_ragged_dimensions", a.rank());
  if (std::ranges::count(left.batch, ragged) > 0) return cast(contract(left, right), call.result_type().dtype);

  // The sizes may differ along the batch axes, and along the axes of the ragged one's kind that come before it.
  const bool is_summed = std::ranges::count(left.summed, ragged) > 0;
  const Axes& kind = is_summed ? left.summed : left.free;
  Value sizes = cast(call[2], DType::kI32);
  if (sizes.rank() != 1) {
    const Axes own = chained(chained(left.batch, {kind.begin(), std::ranges::find(kind, ragged)}), {a.rank()});
    require<ModelError>(std::ssize(own) == sizes.rank(), "the groups {} do not suit {}", sizes.type(), a.type());
    sizes = transpose(along_axis(sizes, 0, a.rank() + 1), inverse(chained(own, other_axes(a.rank() + 1, own))));
  }
  const Value elements = unsqueeze(left.value, {a.rank()});
  const Value ends = accumulate(ScalarOp::kAdd, sizes, -1);
  const Value place = positions(elements, ragged);
  const Value grouped = select((place >= ends - sizes) & (place < ends), elements, 0);

  const Value result =
      is_summed
          ? move_axis(contract({grouped, left.batch, left.summed}, right),
                      a.rank() - static_cast<int>(left.summed.size()), 0)
          : contract({grouped, left.batch, chained(left.summed, {a.rank()})},
                     {right.value, right.batch, chained(right.summed, {call.axis("rhs_group_dimensions", b.rank())})});
  return cast(result, call.result_type().dtype);
}

Value convolve(const OperationCall& call, Value x, Value filter) {
  const int rank = x.rank();
  require<ModelError>(rank >= 2 && filter.rank() == rank, "{} cannot be convolved with {}", x.type(), filter.type());
  const DType dtype = multiplication_type(call, x, filter);
  // Transposes stay as they are, since a pass cancels them between convolutions.
  x = transpose(cast(x, dtype), call.axes("input_axes", rank));
  filter = transpose(cast(filter, dtype), call.axes("kernel_axes", rank));
  const Axes output_axes = call.axes("output_axes", rank);
  require<ModelError>(std::ssize(output_axes) == rank, "the result must have {} axes", rank);

  Builder& builder = call.builder();
  std::ranges::for_each(filter.shape(), Builder::require_static);
  int64_t groups = call.integer("feature_group_count");
  const int64_t batch_groups = call.integer("batch_group_count");
  require<ModelError>(std::min(groups, batch_groups) == 1 &&
                          builder.assume_equal(floor_div(x.size(0), batch_groups) * batch_groups, x.size(0)) &&
                          filter.size(-1).is_multiple_of(groups * batch_groups) &&
                          builder.assume_equal(x.size(-1), filter.size(-2) * groups),
                      "{} and {} do not divide into {} groups of features and {} of the batch", x.type(), filter.type(),
                      groups, batch_groups);
  if (batch_groups > 1) {  // each becomes a group of features
    x = move_axis(split_axis(x, 0, {batch_groups, floor_div(x.size(0), batch_groups)}), 0, rank - 1);
    x = merge_axes(x, rank - 1, rank + 1);
    groups = batch_groups;
  }

  const size_t spatial = rank - 2;
  const Integers reversed = call.integers("window_reversal", spatial, 0);
  for (int axis = 0; axis < rank - 2; ++axis) filter = reversed[axis] != 0 ? reverse(filter, axis) : filter;
  Window window = read_window(call, to_constants(sizes_between(filter, 0, rank - 2)), "rhs_dilation",
                              call.operand_count() > 2 ? call.known_sizes(2) : to_shape(call.integers("padding")));
  x = dilate_and_crop(x, 1, call.integers("lhs_dilation", spatial, 1), window, scalar_like(x, 0));

  const Shape shape = joined(joined({x.size(0)}, window_positions(x, 1, window)), {filter.size(-1)});
  Value y = broadcast_to(scalar_like(x, 0), shape);
  if (element_count(shape) != 0 && element_count(x.shape()) != 0) {
    const bool has_kernel = arithmetic_type(dtype) == DType::kF32 && spatial >= 1 && spatial <= 3;
    const auto convolve = [&](const Window& fitting) { return convolution(x, filter, fitting, groups); };
    y = has_kernel ? slide_window(x, window, convolve) : convolve_by_matmul(x, filter, window, groups);
  }
  return cast(transpose(y, inverse(output_axes)), call.result_type().dtype);
}

std::span<const Operator> contraction_operators() { return kOperators; }

}  // namespace pumice::stablehlo
