// Reading and writing slices, at places that may be known only at run time.
#include <algorithm>

#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "formats/stablehlo/operators/reductions.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/scatter.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::stablehlo {
namespace {

constexpr auto kClamped = op::Gather::Bounds::kClamped;

// Casts indices to i32. One that i32 cannot hold stays out of range.
Value narrowed(Value indices) {
  require<ModelError>(is_integer(indices.dtype()), "indices are {}, but must be integers", indices.type());
  if (indices.dtype() == DType::kI64) indices = maximum(indices, -1);
  if (size_of(indices.dtype()) >= 4 && indices.dtype() != DType::kI32) indices = minimum(indices, kMaxElements);
  return cast(indices, DType::kI32);
}

Value clamped(Value start, const Size& last) { return clamp(start, 0, index_scalar(start.builder(), last)); }

// Where a slice starts on each axis: as a scalar, and also as a size if data does not decide it.
struct Start {
  std::optional<Size> known;
  Value value;
};

// Each start is moved until the slice fits.
std::vector<Start> clamped_starts(const Values& given, Value x, const Shape& sizes) {
  Builder& builder = x.builder();
  require<ModelError>(given.size() == x.shape().size() && sizes.size() == given.size(),
                      "there must be a start and a size for each axis of {}", x.type());
  std::vector<Start> starts;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Size last = x.size(axis) - sizes[axis];
    require<ModelError>(builder.assume_at_most(0, sizes[axis]) && builder.assume_at_most(0, last),
                        "a slice of {} does not fit {}", to_string(sizes), x.type());
    Start& start = starts.emplace_back(Start{std::nullopt, clamped(reshape(narrowed(given[axis]), {}), last)});
    if (last == 0 || sizes[axis] == 0) start.known = 0;
    if (!start.known && (builder.is_constant(start.value) || is_folded(start.value)))
      start.known = builder.require_sizes(start.value)[0];
  }
  return starts;
}

// The pieces that make up a range of an axis. An unrolled scan updates its stacked results once for each step, and by
// looking through those updates we spare each a copy of the whole.
Values pieces_of(Value x, int axis, const Size& start, const Size& size) {
  constexpr size_t kFewParts = 16;
  if (size == 0) return {};
  const auto* joins = x.as<op::Concat>();
  if (!joins || joins->axis != axis || x.node().operands.size() > kFewParts ||
      !is_static(Shape{start, size, x.size(axis)}))
    return {slice(x, axis, {start, size})};
  Values pieces;
  Size offset = 0;
  for (size_t i = 0; i < x.node().operands.size(); ++i) {
    const Value part = x.operand(i);
    const Size first = max(start - offset, 0);
    const Size end = min(start + size - offset, part.size(axis));
    if (!is_at_most(end, first)) pieces.push_back(slice(part, axis, {first, end - first}));
    offset = offset + part.size(axis);
  }
  return pieces;
}

Value slice_at(Value x, int axis, const Start& start, const Size& size) {
  if (!start.known) return gather(x, start.value + x.builder().iota(size), axis, kClamped);
  const Values pieces = pieces_of(x, axis, *start.known, size);
  return pieces.size() == 1 ? pieces[0] : slice(x, axis, {*start.known, size});
}

Value slice_from(Value x, const Values& given, const Shape& sizes) {
  const std::vector<Start> starts = clamped_starts(given, x, sizes);
  for (const bool is_view : {true, false}) {
    for (int axis = 0; axis < x.rank(); ++axis)
      x = starts[axis].known.has_value() == is_view ? slice_at(x, axis, starts[axis], sizes[axis]) : x;
  }
  return x;
}

Value slice_between_limits(Value x, const Shape& starts, const Shape& limits, const Integers& strides) {
  Builder& builder = x.builder();
  require<ModelError>(
      starts.size() == x.shape().size() && limits.size() == starts.size() && strides.size() == starts.size(),
      "there must be a range for each axis of {}", x.type());
  std::vector<op::Slice::Range> ranges;
  for (int axis = 0; axis < x.rank(); ++axis) {
    require<ModelError>(builder.assume_at_most(0, starts[axis]) && builder.assume_at_most(starts[axis], limits[axis]) &&
                            builder.assume_at_most(limits[axis], x.size(axis)) && strides[axis] > 0,
                        "{}:{}:{} does not fit axis {} of {}", starts[axis], limits[axis], strides[axis], axis,
                        x.type());
    ranges.push_back({starts[axis], ceil_div(limits[axis] - starts[axis], strides[axis]), strides[axis]});
  }
  return slice(x, ranges);
}

Results static_slice(const OperationCall& call) {
  return slice_between_limits(call[0], to_shape(call.integers("start_indices")),
                              to_shape(call.integers("limit_indices")), call.integers("strides"));
}

Results dynamic_slice(const OperationCall& call) {
  return slice_from(call[0], call.operands(1), to_shape(call.integers("slice_sizes")));
}

// Where a dynamic slice has symbolic sizes, JAX spells its limits as `starts + sizes`. Data then decides where the
// slice lies but not its shape, so the host need not wait for the starts.
Results real_dynamic_slice(const OperationCall& call) {
  const Value starts = call[1];
  const Value limits = call[2];
  const Integers strides = call.known_integers(3);
  const bool has_known_sizes = limits.is(ScalarOp::kAdd) && limits.operand(0) == starts && is_folded(limits.operand(1));
  if (!has_known_sizes || starts.shape() != Shape{call[0].rank()} || strides != Integers(call[0].rank(), 1))
    return slice_between_limits(call[0], call.known_shape(1), call.known_shape(2), strides);
  Values each_start;
  for (int axis = 0; axis < call[0].rank(); ++axis) each_start.push_back(take(starts, 0, axis));
  return slice_from(call[0], each_start, call.builder().require_sizes(broadcast_to(limits.operand(1), starts.shape())));
}

// Takes out the block that holds the update along `axis`, updates that along the later axes, and puts it back.
Value updated(Value x, Value update, const std::vector<Start>& starts, int axis) {
  if (x.shape() == update.shape()) return update;
  const Size& size = update.size(axis);
  const Start& start = starts[axis];
  const Value block = updated(slice_at(x, axis, start, size), update, starts, axis + 1);
  if (!start.known) return scatter(x, along_axis(start.value + x.builder().iota(size), axis, x.rank()), block, axis);
  const Size end = *start.known + size;
  Values parts = pieces_of(x, axis, 0, *start.known);
  parts.push_back(block);
  std::ranges::copy(pieces_of(x, axis, end, x.size(axis) - end), std::back_inserter(parts));
  return concat(parts, axis);
}

Results dynamic_update_slice(const OperationCall& call) {
  const std::vector<Start> starts = clamped_starts(call.operands(2), call[0], call[1].shape());
  return element_count(call[1].shape()) == 0 ? call[0] : updated(call[0], call[1], starts, 0);
}

// What gather and scatter share. The data is seen as rows: the axes that a slice covers whole make up a row, and the
// others, which are addressed, are merged to count the rows.
class Slices {
 public:
  struct Names {
    std::string_view window;   // axes of the slices' tensor that run along a slice
    std::string_view dropped;  // axes of the data that a slice has one element of, and no axis for
    std::string_view data_batch;
    std::string_view indices_batch;
    std::string_view targets;  // for each number of an index, the axis of the data that it is a start on
  };

  Slices(const OperationCall& call, const Names& names, const Shape& data, Value indices)
      : data_(data), indices_(narrowed(indices)) {
    const int rank = static_cast<int>(data.size());
    const int vector_axis =
        call.integer("index_vector_dim", 0) == 0 ? 0 : call.axis("index_vector_dim", indices.rank() + 1);
    indices_ =
        vector_axis == indices.rank() ? unsqueeze(indices_, {vector_axis}) : move_axis(indices_, vector_axis, -1);
    targets_ = call.axes(names.targets, rank);
    data_batch_ = call.axes(names.data_batch, rank);
    indices_batch_ = call.axes(names.indices_batch, indices.rank());
    const Axes dropped = chained(call.axes(names.dropped, rank), data_batch_);
    kept_ = other_axes(rank, dropped);
    window_ = call.axes(names.window, indices_.rank() - 1 + static_cast<int>(kept_.size()));
    require<ModelError>(
        window_.size() == kept_.size() && dropped.size() + kept_.size() == data.size() &&
            call.builder().assume_equal(indices_.size(-1), std::ssize(targets_)) &&
            data_batch_.size() == indices_batch_.size() && std::ranges::count(indices_batch_, vector_axis) == 0,
        "the dimension numbers do not fit the data {} and the indices {}", to_string(data), indices.type());
    for (size_t i = 0; i < data_batch_.size(); ++i) {
      require<ModelError>(call.builder().assume_equal(indices.size(indices_batch_[i]), data[data_batch_[i]]),
                          "the batches of the data and the indices differ");
      indices_batch_[i] -= indices_batch_[i] > vector_axis ? 1 : 0;
    }
  }

  /// A slice's size on each axis of the data, from the tensor of all slices.
  Shape sizes_in(Value slices) const {
    require<ModelError>(slices.rank() == indices_.rank() - 1 + std::ssize(kept_), "{} has the wrong number of axes",
                        slices.type());
    Shape sizes(data_.size(), 1);
    for (size_t i = 0; i < kept_.size(); ++i) sizes[kept_[i]] = slices.size(window_[i]);
    return sizes;
  }

  void set_sizes(const Shape& sizes) {
    require<ModelError>(sizes.size() == data_.size(), "there must be a size for each axis of the data");
    Builder& builder = indices_.builder();
    sizes_ = sizes;
    for (int axis = 0; axis < std::ssize(sizes); ++axis) {
      const bool is_kept = std::ranges::count(kept_, axis) > 0;
      require<ModelError>(
          builder.assume_at_most(0, sizes[axis]) && builder.assume_at_most(sizes[axis], is_kept ? data_[axis] : 1),
          "a slice of {} does not fit {}", to_string(sizes), to_string(data_));
      if (!is_kept) sizes_[axis] = 1;
      (is_kept && sizes[axis] == data_[axis] ? whole_ : addressed_).push_back(axis);
      if (is_kept && sizes[axis] != data_[axis]) partial_.push_back(axis);
    }
  }

  Shape row_shape() const { return permuted(data_, whole_); }
  /// The shape of `offsets`: the batch axes of the indices, and then the addressed axes that a slice keeps.
  Shape places() const { return joined(sizes_between(indices_, 0, indices_.rank() - 1), permuted(sizes_, partial_)); }
  Value as_rows(Value data) const {
    return merge_axes(arrange(data, chained(addressed_, whole_)), 0, static_cast<int>(addressed_.size()));
  }
  Value from_rows(Value rows) const {
    const Axes order = chained(addressed_, whole_);
    return arrange(reshape(rows, permuted(data_, order)), inverse(order));
  }

  /// For each axis of [places..., row...], the axis of the slices' tensor that it is.
  Axes order_of_slices() const {
    Axes order = other_axes(indices_.rank() - 1 + static_cast<int>(kept_.size()), window_);
    for (const int axis : chained(partial_, whole_))
      order.push_back(window_[std::ranges::find(kept_, axis) - kept_.begin()]);
    return order;
  }

  /// The row at each place. A slice that would not fit is moved until it does, and `fits` says which did.
  Value offsets(std::optional<Value>& fits) const {
    Builder& builder = indices_.builder();
    const Shape shape = places();
    const int rank = static_cast<int>(shape.size());
    const auto counting = [&](int axis) { return along_axis(builder.iota(shape[axis]), axis, rank); };
    std::optional<Value> offsets;
    for (int axis = 0; axis < std::ssize(data_); ++axis) {
      const auto place_in = [&](const Axes& axes) {
        return static_cast<size_t>(std::ranges::find(axes, axis) - axes.begin());
      };
      Value at = index_scalar(builder, 0);
      if (const size_t i = place_in(targets_); i < targets_.size()) {
        const Value start = along_axis(take(indices_, -1, static_cast<int64_t>(i)), 0, rank);
        at = clamped(start, data_[axis] - sizes_[axis]);
        fits = fits ? *fits & equal(at, start) : equal(at, start);
      }
      if (place_in(whole_) < whole_.size()) continue;
      if (const size_t i = place_in(data_batch_); i < data_batch_.size()) at = counting(indices_batch_[i]);
      if (const size_t i = place_in(partial_); i < partial_.size())
        at = at + counting(indices_.rank() - 1 + static_cast<int>(i));
      offsets = offsets ? *offsets * index_scalar(builder, data_[axis]) + at : at;
    }
    return broadcast_to(offsets.value_or(index_scalar(builder, 0)), shape);
  }

 private:
  Shape data_;
  Value indices_;  // [batch..., numbers]
  Axes targets_;
  Axes data_batch_;
  Axes indices_batch_;
  Axes kept_;    // the axes of the data that a slice has
  Axes window_;  // where those are in the slices' tensor
  Shape sizes_;
  Axes whole_;
  Axes addressed_;
  Axes partial_;  // both kept and addressed
};

Results gather_slices(const OperationCall& call, const Shape& sizes) {
  const Value data = call[0];
  Slices slices(call,
                {"offset_dims", "collapsed_slice_dims", "operand_batching_dims", "start_indices_batching_dims",
                 "start_index_map"},
                data.shape(), call[1]);
  slices.set_sizes(sizes);
  std::optional<Value> fits;
  const Value rows = element_count(data.shape()) == 0
                         ? broadcast_to(scalar_like(data, 0), joined(slices.places(), slices.row_shape()))
                         : gather(slices.as_rows(data), slices.offsets(fits), 0, kClamped);
  return arrange(rows, inverse(slices.order_of_slices()));
}

// Applies the region to the rows at `offsets`, of which only those that are kNowhere may repeat.
Values update_rows(const OperationCall& call, Values rows, Value offsets, const Values& updates) {
  Values arguments;
  for (const Value old : rows) arguments.push_back(gather(old, offsets, 0, kClamped));
  arguments.insert(arguments.end(), updates.begin(), updates.end());
  const Values fresh = call.map(0, arguments);
  for (size_t i = 0; i < rows.size(); ++i)
    rows[i] = scatter(rows[i], along_axis(offsets, 0, rows[i].rank()), fresh[i], 0);
  return rows;
}

// For any region and for offsets that may repeat: a loop that applies one update in each iteration.
Values update_in_turn(const OperationCall& call, const Values& rows, Value offsets, Values updates) {
  Values carried{index_scalar(call.builder(), offsets.size(0)) > 0, index_scalar(call.builder(), 0)};
  carried.insert(carried.end(), rows.begin(), rows.end());
  updates.push_back(offsets);
  Enclosure inside(call.scope(), {&call.region(), 1}, carried, updates);
  const Value step = inside.own()[1];
  Values current;
  for (const Value all : inside.fixed()) current.push_back(gather(all, reshape(step, {1}), 0, kClamped));
  Values next =
      update_rows(OperationCall(inside.scope(), call.operation()), {inside.own().begin() + 2, inside.own().end()},
                  current.back(), {current.begin(), current.end() - 1});
  next.insert(next.begin(), {step + 1 < index_scalar(step.builder(), offsets.size(0)), step + 1});
  const Values operands = inside.operands();
  const Values last = call.builder().add(op::While{}, operands, {std::move(inside).finish(next)});
  return {last.begin() + 2, last.end()};
}

// As in XLA, a slice that does not fit is left out whole.
Results scatter_slices(const OperationCall& call) {
  const size_t count = call.operand_count() / 2;
  Values rows = call.parts(0, count);
  Values updates = call.parts(count + 1);
  require<ModelError>(!rows.empty() && rows.size() == updates.size(), "each input needs its updates");
  const Shape shape = rows[0].shape();
  Slices slices(call,
                {"update_window_dims", "inserted_window_dims", "input_batching_dims", "scatter_indices_batching_dims",
                 "scatter_dims_to_operand_dims"},
                shape, call[count]);
  slices.set_sizes(slices.sizes_in(updates[0]));
  const Combiner combiner = recognize(call, 0, rows);
  if (element_count(shape) == 0 || element_count(updates[0].shape()) == 0) return rows;
  const Shape places = slices.places();
  for (size_t i = 0; i < rows.size(); ++i) {
    updates[i] = arrange(updates[i], slices.order_of_slices());
    updates[i] = conformed(updates[i], joined(places, slices.row_shape()));
    rows[i] = conformed(rows[i], shape);
    require<ModelError>(rows[i].shape() == shape && updates[i].shape() == joined(places, slices.row_shape()),
                        "the updates do not suit the indices and the data {}", rows[i].type());
    rows[i] = slices.as_rows(rows[i]);
    updates[i] = merge_axes(updates[i], 0, static_cast<int>(places.size()));
  }
  std::optional<Value> fits;
  const Value inside = slices.offsets(fits);
  const auto offsets_or = [&](const Size& outside) {
    return flat(fits ? select(*fits, inside, index_scalar(call.builder(), outside)) : inside);
  };

  if (call.integer("unique_indices", 0) != 0 || element_count(places) == 1) {
    rows = update_rows(call, rows, offsets_or(op::Scatter::kNowhere), updates);
  } else if (combiner.kind == Combiner::Kind::kOther) {
    rows = update_in_turn(call, rows, offsets_or(op::Scatter::kNowhere), updates);
  } else {
    const std::optional<ScalarOp> op =
        combiner.kind == Combiner::Kind::kOperation ? std::optional(combiner.op) : std::nullopt;
    for (size_t i = 0; i < rows.size(); ++i) {  // updates that do not fit go to an extra row, which is dropped
      const Size length = rows[i].size(0);
      const Value offsets = along_axis(offsets_or(length), 0, rows[i].rank());
      rows[i] = slice(scatter_along(pad_or_crop(rows[i], 0, 0, 1), offsets, updates[i], 0, op), 0, {0, length});
    }
  }
  for (Value& result : rows) result = slices.from_rows(result);
  return rows;
}

constexpr auto kOperators = std::to_array<Operator>({
    {"slice", static_slice, Operator::kEachPart},
    {"real_dynamic_slice", real_dynamic_slice, Operator::kEachPart},
    {"dynamic_slice", dynamic_slice, Operator::kEachPart},
    {"dynamic_update_slice", dynamic_update_slice, Operator::kEachPart},
    {"gather", [](const OperationCall& call) { return gather_slices(call, to_shape(call.integers("slice_sizes"))); },
     Operator::kEachPart},
    {"dynamic_gather", [](const OperationCall& call) { return gather_slices(call, call.known_shape(2)); },
     Operator::kEachPart},
    {"scatter", scatter_slices},
});

}  // namespace

std::span<const Operator> indexing_operators() { return kOperators; }

}  // namespace pumice::stablehlo
