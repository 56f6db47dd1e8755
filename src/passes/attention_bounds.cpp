// Turns the causal and window masks that models spell out into attention's bounds, so that no such mask is stored.
//
// Bounds select exactly as a mask does, so the result is the same, except that a NaN among a hidden key's values may
// no longer reach it. The same goes for a NaN among its scores, where the model adds its mask to them.
#include <algorithm>
#include <cmath>
#include <functional>

#include "base/dtype.hpp"
#include "passes/rewriter.hpp"

namespace pumice::passes {
namespace {

// No sum of two numbers up to this overflows an i32.
constexpr int64_t kLargestAddend = (int64_t{1} << 30) - 1;

// constant + per_query * query + per_key * key
struct Affine {
  Size constant;
  int64_t per_query = 0;
  int64_t per_key = 0;

  Affine plus(const Affine& other, int64_t factor) const {
    return {constant + other.constant * factor, per_query + other.per_query * factor, per_key + other.per_key * factor};
  }
  bool is_small() const {
    return std::max({std::abs(constant.addend()), std::abs(per_query), std::abs(per_key)}) <= kLargestAddend;
  }
};

// For each axis of a value, the index that a given query and key read. It is unknown where it depends on the batch.
using Indices = std::vector<std::optional<Affine>>;

// The pairs with lowest <= key - query <= highest.
struct Band {
  std::optional<Size> lowest;
  std::optional<Size> highest;

  void intersect(const Band& other) {
    if (other.lowest) lowest = lowest ? max(*lowest, *other.lowest) : *other.lowest;
    if (other.highest) highest = highest ? min(*highest, *other.highest) : *other.highest;
  }
};

// Whether an element with this value lets the query see the key.
using IsSeen = std::function<bool(double)>;

// The indices of an operand of a view, or of an elementwise node.
Indices operand_indices(Value x, size_t operand, const Indices& indices) {
  const Shape& shape = x.operand(operand).shape();
  Indices found(shape.size());
  if (const auto* transpose = x.as<op::Transpose>()) {
    found = permuted(indices, inverse(transpose->permutation));
  } else if (const auto* slice = x.as<op::Slice>()) {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const op::Slice::Range& range = slice->ranges[axis];
      if (indices[axis] && std::abs(range.step) == 1)
        found[axis] = Affine{range.start}.plus(*indices[axis], range.step);
    }
  } else if (x.as<op::Reshape>()) {
    // Axes correspond from the last one on, until the reshape regroups some.
    for (int axis = static_cast<int>(shape.size()) - 1, outer = x.rank() - 1; axis >= 0; --axis) {
      if (shape[axis] == 1) continue;
      while (outer >= 0 && x.size(outer) == 1) --outer;
      if (outer < 0 || x.size(outer) != shape[axis]) break;
      found[axis] = indices[outer--];
    }
  } else if (!shape.empty()) {
    found = indices;
  }
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) found[axis] = Affine{};
  }
  return found;
}

// A constant number, or a vector that counts in even steps, as a folded iota does.
std::optional<Affine> affine_constant(const Literal& literal, const Indices& indices) {
  const auto axis = std::ranges::find(literal.shape(), static_cast<int64_t>(literal.size()));
  if (literal.size() == 0 || (literal.size() > 1 && axis == literal.shape().end())) return std::nullopt;
  const std::vector<int64_t> values = literal.integers();
  if (std::ranges::any_of(values, [](int64_t value) { return value < -kLargestAddend || value > kLargestAddend; }))
    return std::nullopt;
  if (values.size() == 1) return Affine{values[0]};
  const int64_t step = values[1] - values[0];
  const std::optional<Affine>& index = indices[axis - literal.shape().begin()];
  if (!index || std::ranges::adjacent_find(values, [&](int64_t a, int64_t b) { return b - a != step; }) != values.end())
    return std::nullopt;
  return Affine{values[0]}.plus(*index, step);
}

// The band of columns less rows in which each matrix of `flags` has the value `seen`, if it has it nowhere else.
std::optional<Interval> find_diagonals(std::span<const std::byte> flags, int64_t rows, int64_t columns, bool seen) {
  std::vector<Interval> runs;  // for each row, its first seen column and the one after its last
  std::optional<Interval> band;
  for (; !flags.empty(); flags = flags.subspan(columns)) {
    const auto find = [&](bool wanted, int64_t from) -> int64_t {
      const auto is_wanted = [wanted](std::byte flag) { return (flag != std::byte{0}) == wanted; };
      return std::find_if(flags.begin() + from, flags.begin() + columns, is_wanted) - flags.begin();
    };
    const int64_t row = std::ssize(runs) % rows, first = find(seen, 0), end = find(!seen, first);
    if (find(seen, end) != columns) return std::nullopt;
    runs.push_back({first, end});
    if (first == end) continue;
    const Interval own{first - row, end - 1 - row};
    band = band ? Interval{std::min(band->low, own.low), std::max(band->high, own.high)} : own;
  }
  for (int64_t index = 0; band && index < std::ssize(runs); ++index) {
    const int64_t row = index % rows;
    const int64_t count = std::min(row + band->high + 1, columns) - std::max<int64_t>(row + band->low, 0);
    if (runs[index].high - runs[index].low != std::max<int64_t>(count, 0)) return std::nullopt;
  }
  return band;
}

// Reads one attention's mask.
class MaskReader {
 public:
  explicit MaskReader(bool has_one_query) : has_one_query_(has_one_query) {}

  const Band& band() const { return band_; }

  // Moves the terms of a conjunction that are bands into `band()`, and gives the rest, if any.
  std::optional<Value> without_bands(Value mask, const Indices& indices) {
    if (const std::optional<Band> band = as_band(mask, indices, [](double flag) { return flag != 0; })) {
      band_.intersect(*band);
      return std::nullopt;
    }
    if (!may_go_on() || (!is_view(mask.node().primitive) && !mask.is(ScalarOp::kAnd))) return mask;
    const auto rest_of = [&](size_t i) { return without_bands(mask.operand(i), operand_indices(mask, i, indices)); };
    const std::optional<Value> first = rest_of(0);
    if (!mask.is(ScalarOp::kAnd)) {
      if (!first) return std::nullopt;
      return *first == mask.operand(0) ? mask : mask.builder().add(mask.node().primitive, {*first});
    }
    const std::optional<Value> second = rest_of(1);
    if (first == mask.operand(0) && second == mask.operand(1)) return mask;
    if (!first && !second) return std::nullopt;
    return broadcast_to(first && second ? *first & *second : first ? *first : *second, mask.shape());
  }

 private:
  // A graph can share nodes so that a walk through it takes exponential time.
  bool may_go_on() { return --visits_left_ >= 0; }

  std::optional<Affine> as_affine(Value x, const Indices& indices) {
    if (!may_go_on() || (x.dtype() != DType::kI32 && x.dtype() != DType::kI64)) return std::nullopt;
    const auto operand = [&](size_t i) { return as_affine(x.operand(i), operand_indices(x, i, indices)); };
    std::optional<Affine> found;
    if (x.as<op::Iota>()) {
      found = indices[0];
    } else if (const auto* constant = x.as<op::Constant>()) {
      found = affine_constant(constant->value, indices);
    } else if (const auto* sizes = x.as<op::Sizes>(); sizes && sizes->values.size() == 1) {
      found = Affine{sizes->values[0]};
    } else if (is_view(x.node().primitive) || x.is(ScalarOp::kCast)) {
      found = operand(0);
    } else if (x.is(ScalarOp::kMul) && uniform_value(x.operand(1)) == Scalar::of_integer(x.dtype(), 1)) {
      found = operand(0);
    } else if (x.is(ScalarOp::kAdd) || x.is(ScalarOp::kSub)) {
      const std::optional<Affine> a = operand(0), b = a ? operand(1) : std::nullopt;
      if (a && b) found = a->plus(*b, x.is(ScalarOp::kAdd) ? 1 : -1);
    }
    return found && found->is_small() ? found : std::nullopt;
  }

  // The pairs for which low <= high + slack. A single query has the index 0, so its factor says nothing.
  std::optional<Band> where_ordered(const Affine& low, const Affine& high, int64_t slack) const {
    const Affine margin = high.plus(low, -1).plus({slack}, 1);
    if (!margin.is_small() || (!has_one_query_ && margin.per_query != -margin.per_key)) return std::nullopt;
    if (margin.per_key == -1) return Band{.highest = margin.constant};
    if (margin.per_key == 1) return Band{.lowest = -margin.constant};
    return std::nullopt;
  }

  std::optional<Band> comparison_as_band(Value x, const Indices& indices, bool holds) {
    const std::optional<Affine> a = as_affine(x.operand(0), operand_indices(x, 0, indices));
    const std::optional<Affine> b = a ? as_affine(x.operand(1), operand_indices(x, 1, indices)) : std::nullopt;
    if (!a || !b) return std::nullopt;
    const int64_t slack = x.is(ScalarOp::kLess) == holds ? -1 : 0;
    return holds ? where_ordered(*a, *b, slack) : where_ordered(*b, *a, slack);
  }

  std::optional<Band> constant_as_band(const Literal& literal, const Indices& indices, const IsSeen& is_seen) const {
    const size_t rank = indices.size();
    if (rank < 2 || literal.size() == 0 || !indices[rank - 2] || !indices[rank - 1]) return std::nullopt;
    const int64_t rows = literal.shape()[rank - 2], columns = literal.shape()[rank - 1];
    std::optional<Interval> diagonals;
    if (literal.dtype() == DType::kBool) {
      diagonals = find_diagonals(literal.bytes(), rows, columns, is_seen(1));
    } else {
      std::vector<std::byte> flags(literal.size());
      for (size_t i = 0; i < flags.size(); ++i) flags[i] = std::byte{is_seen(literal[i].real())};
      diagonals = find_diagonals(flags, rows, columns, true);
    }
    if (!diagonals) return std::nullopt;
    const Affine &row = *indices[rank - 2], &column = *indices[rank - 1];
    std::optional<Band> band = diagonals->low > 1 - rows ? where_ordered(row, column, -diagonals->low) : Band{};
    const std::optional<Band> other =
        diagonals->high < columns - 1 ? where_ordered(column, row, diagonals->high) : Band{};
    if (!band || !other) return std::nullopt;
    band->intersect(*other);
    return band;
  }

  // The band in which the elements of `x` are seen, if there is one.
  std::optional<Band> as_band(Value x, const Indices& indices, const IsSeen& is_seen) {
    using enum ScalarOp;
    if (!may_go_on()) return std::nullopt;
    if (const std::optional<Scalar> number = uniform_value(x))
      return is_seen(number->real()) ? std::optional(Band{}) : std::nullopt;
    const bool is_bool = x.dtype() == DType::kBool;
    if (is_bool && is_seen(0) == is_seen(1)) return is_seen(0) ? std::optional(Band{}) : std::nullopt;
    if (const auto* constant = x.as<op::Constant>()) return constant_as_band(constant->value, indices, is_seen);

    const auto operand = [&](size_t i, const IsSeen& test) {
      return as_band(x.operand(i), operand_indices(x, i, indices), test);
    };
    if (is_view(x.node().primitive)) return operand(0, is_seen);
    if (x.is(kCast) && (is_bool || x.operand(0).dtype() == DType::kBool))
      return operand(0, [&](double value) { return is_seen(value != 0); });
    if (x.is(kNot) && is_bool) return operand(0, [&](double flag) { return is_seen(flag == 0); });
    if (x.is(kLess) || x.is(kLessEqual)) return comparison_as_band(x, indices, is_seen(1));
    if (x.is(kEqual) && uniform_value(x.operand(1)) == Scalar::of_integer(x.operand(1).dtype(), 0))
      return operand(0, [&](double value) { return is_seen(value == 0); });
    if (x.is(kSelect)) {
      const std::optional<Scalar> a = uniform_value(x.operand(1)), b = uniform_value(x.operand(2));
      if (a && b) return operand(0, [&](double flag) { return is_seen((flag != 0 ? a : b)->real()); });
    }
    if (is_bool && (x.is(kAnd) || x.is(kOr))) {
      for (const size_t side : {0, 1}) {
        if (uniform_value(x.operand(side)) == Scalar::of_integer(DType::kBool, x.is(kAnd)))
          return operand(1 - side, is_seen);
      }
      std::optional<Band> band = x.is(kAnd) == is_seen(1) ? operand(0, is_seen) : std::nullopt;
      const std::optional<Band> other = band ? operand(1, is_seen) : std::nullopt;
      if (!band || !other) return std::nullopt;
      band->intersect(*other);
      return band;
    }
    return std::nullopt;
  }

  bool has_one_query_;
  int visits_left_ = 1000;
  Band band_;
};

// Gives the band to the attention as its window, unless its width is not a constant.
bool set_window(op::Attention& attention, Band band, const Size& queries, const Size& keys) {
  if (band.lowest && is_at_most(*band.lowest + queries - 1, 0)) band.lowest.reset();
  if (band.highest && is_at_most(keys - 1, *band.highest)) band.highest.reset();
  if (band.highest) {
    attention.offset = *band.highest;
    attention.keys_after = 0;
  }
  if (!band.lowest) return true;
  if (!band.highest) attention.offset = *band.lowest;
  const Size before = attention.offset - *band.lowest;
  if (!before.is_constant() || before.constant() < 0) return false;
  attention.keys_before = before.constant();
  return true;
}

// Whether a bias of this much leaves a key no weight beside one with no bias. Frameworks use their type's lowest
// number.
bool is_hiding(double bias) { return bias <= -kLargestF16; }

// A bias that only hides keys: it is 0 where `is_seen`, and else at most `fill`.
struct AddedMask {
  Value is_seen;
  double fill = -INFINITY;
};

std::optional<AddedMask> constant_as_added_mask(Value bias, const Literal& literal) {
  double fill = -INFINITY;
  for (size_t i = 0; i < literal.size(); ++i) {
    const double element = literal[i].real();
    if (element != 0 && !is_hiding(element)) return std::nullopt;
    if (element != 0) fill = std::max(fill, element);
  }
  return AddedMask{equal(bias, 0), fill};
}

std::optional<AddedMask> as_added_mask(Value bias, int depth_left = 32) {
  if (depth_left == 0 || !is_float(bias.dtype())) return std::nullopt;
  const auto operand = [&](size_t i) { return as_added_mask(bias.operand(i), depth_left - 1); };
  const auto hiding_number = [&](size_t i) {
    const std::optional<Scalar> number = uniform_value(bias.operand(i));
    return number && is_hiding(number->real()) ? std::optional(number->real()) : std::nullopt;
  };
  if (const auto* constant = bias.as<op::Constant>()) return constant_as_added_mask(bias, Literal(constant->value));
  if (is_view(bias.node().primitive) || bias.is(ScalarOp::kCast)) {
    std::optional<AddedMask> mask = operand(0);
    if (mask && !bias.is(ScalarOp::kCast)) mask->is_seen = bias.builder().add(bias.node().primitive, {mask->is_seen});
    return mask;
  }
  for (const size_t side : {0, 1}) {
    if (const std::optional<double> fill = bias.is(ScalarOp::kSelect) ? hiding_number(1 + side) : std::nullopt) {
      const std::optional<AddedMask> other = operand(2 - side);
      if (!other) return std::nullopt;
      const Value is_other = side == 0 ? ~bias.operand(0) : bias.operand(0);
      const bool is_all_seen = uniform_value(bias.operand(2 - side)).has_value() && !hiding_number(2 - side);
      return AddedMask{broadcast_to(is_all_seen ? is_other : is_other & other->is_seen, bias.shape()),
                       std::max(*fill, other->fill)};
    }
    if (const std::optional<double> fill = bias.is(ScalarOp::kMul) ? hiding_number(side) : std::nullopt) {
      const Value flags = bias.operand(1 - side);
      if (std::isinf(*fill) || !flags.is(ScalarOp::kCast) || flags.operand(0).dtype() != DType::kBool) break;
      return AddedMask{broadcast_to(~flags.operand(0), bias.shape()), *fill};
    }
  }
  return std::nullopt;
}

// The band of a mask of [..., queries, keys], and what else it hides.
std::pair<Band, std::optional<Value>> find_band(Value mask) {
  const bool has_one_query = mask.size(-2) == 1;
  Indices indices(mask.rank());
  indices.end()[-2] = Affine{.per_query = has_one_query ? 0 : 1};
  indices.back() = Affine{.per_key = 1};
  MaskReader reader(has_one_query);
  const std::optional<Value> rest = reader.without_bands(mask, indices);
  return {reader.band(), rest};
}

// A finite fill gives all keys a weight for a query that sees none, as one in a prompt's padding may. These offsets
// lift the causal bound in each sequence that has such a query.
Value offsets_for_blind_queries(Value is_seen, const Size& lift) {
  Shape shape = is_seen.shape();
  shape.end()[-2] = shape.back() = 1;
  if (is_seen.as<op::Broadcast>()) is_seen = is_seen.operand(0);
  const Value sees_any = reduce(ScalarOp::kMax, cast(is_seen, DType::kI32), {-1});
  return broadcast_to((1 - reduce(ScalarOp::kMin, sees_any, {-2})) * is_seen.builder().size_scalar(DType::kI32, lift),
                      shape);
}

// Gives whether it has changed anything.
bool bound_by_bias(op::Attention& attention, AttentionExtras<Value>& extras) {
  // Finding blind queries takes two kernels, which only longer sequences repay.
  constexpr int64_t kFewQueries = 256;
  const std::optional<AddedMask> added = extras.bias && !extras.lengths ? as_added_mask(*extras.bias) : std::nullopt;
  if (!added) return false;
  const Size queries = added->is_seen.size(-2), keys = added->is_seen.size(-1);
  const auto [band, rest] = find_band(added->is_seen);
  attention.fill = -INFINITY;
  const bool all_see_keys =
      !rest && is_at_most(0, band.highest.value_or(0)) && (!band.lowest || is_at_most(*band.lowest + queries, keys));
  if (std::isinf(added->fill) || all_see_keys) {
    extras.bias.reset();
    extras.mask = rest;
    attention.bias_first = false;
    return set_window(attention, band, queries, keys) && (attention.has_window() || !rest);
  }
  if (is_at_most(queries, kFewQueries) || !set_window(attention, {.highest = band.highest}, queries, keys) ||
      !attention.has_window()) {
    return false;
  }
  attention.bias_first = true;
  extras.offsets = offsets_for_blind_queries(added->is_seen, keys - attention.offset);
  return true;
}

bool bound_by_mask(op::Attention& attention, AttentionExtras<Value>& extras, Value mask) {
  const auto [band, rest] = find_band(mask);
  extras.mask = rest;
  return rest != mask && set_window(attention, band, mask.size(-2), mask.size(-1));
}

Value replace_mask_by_bounds(Value value) {
  const auto* original = value.as<op::Attention>();
  // Statistics must stay those of the scores as they were given.
  if (original && original->gives_statistics) return value;
  if (!original || original->has_window() || original->has_offsets) return value;
  op::Attention attention = *original;
  std::vector<Value> operands;
  for (const Ref operand : value.node().operands) operands.emplace_back(value.builder(), operand);
  AttentionExtras<Value> extras = AttentionExtras<Value>::of(attention, operands);
  if (!(extras.mask ? bound_by_mask(attention, extras, *extras.mask) : bound_by_bias(attention, extras))) return value;
  operands.erase(operands.begin() + 3, operands.end());
  extras.append_to(attention, operands);
  return value.builder().add(attention, operands);
}

}  // namespace

Graph find_attention_bounds(Graph graph, const Context& context) {
  return Rewriter(std::move(graph), context, find_attention_bounds).run(replace_mask_by_bounds);
}

}  // namespace pumice::passes
