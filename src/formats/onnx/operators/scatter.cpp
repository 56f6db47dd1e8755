// Operators that write at indices. Each is turned into a gather, which takes knowing what writes each element.

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/indexing.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/source.hpp"

namespace pumice::onnx {
namespace {

// Updates that meet in one place are applied in rounds, each a pass over the whole tensor.
constexpr size_t kMaxRounds = 16;
// Each round has a table with an entry for every place.
constexpr int64_t kMaxRows = int64_t{1} << 24;

// Indices are data, so a model is not compiled for each of their values as it is for an axis.
Literal known_indices(const Call& call) {
  try {
    require<ModelError>(is_integer(call[1].dtype()), "indices are {}, but must be integers", call[1].type());
    return call.constant(1);
  } catch (const NeedsSpecialization& needs) {
    if (needs.values_of.empty()) throw;
  } catch (const UnsupportedError&) {  // NOLINT(bugprone-empty-catch): the error below is more exact
  }
  fail<UnsupportedError>("indices that depend on the values of inputs are not supported");
}

int64_t checked_index(int64_t index, int64_t extent) {
  require<ModelError>(index >= -extent && index < extent, "index {} is out of range for a size of {}", index, extent);
  return index < 0 ? index + extent : index;
}

Integers static_shape(Value x) {
  Integers shape;
  for (const Size& size : x.shape()) shape.push_back(Builder::require_static(size));
  return shape;
}

std::optional<ScalarOp> reduction(const Call& call) {
  const std::string_view name = call.choice("reduction", {"none", "add", "mul", "max", "min"});
  if (name == "none") return std::nullopt;
  if (name == "add" || name == "mul") return name == "add" ? ScalarOp::kAdd : ScalarOp::kMul;
  return name == "max" ? ScalarOp::kMax : ScalarOp::kMin;
}

// Writes row `i` of `updates` to row `targets[i]` of `rows`.
Value scatter_rows(Value rows, const Integers& targets, Value updates, std::optional<ScalarOp> op) {
  const int64_t count = rows.size(0).constant();
  require<UnsupportedError>(count <= kMaxRows, "there are {} places to write to; the most is {}", count, kMaxRows);
  std::vector<Integers> rounds;  // for each row, the update that it gets, or -1
  for (size_t update = 0; update < targets.size(); ++update) {
    size_t round = 0;
    while (op && round < rounds.size() && rounds[round][targets[update]] >= 0) ++round;
    require<UnsupportedError>(round < kMaxRounds, "more than {} updates of one element are not supported", kMaxRounds);
    if (round == rounds.size()) rounds.emplace_back(count, -1);
    rounds[round][targets[update]] = static_cast<int64_t>(update);
  }
  for (const Integers& round : rounds) {
    const Value sources = rows.builder().constant(Literal::of_integers(DType::kI32, {count}, round));
    const Value written = gather(updates, sources, 0, op::Gather::Bounds::kClamped);
    rows = select(along_axis(sources >= 0, 0, rows.rank()), op ? binary(*op, rows, written) : written, rows);
  }
  return rows;
}

Value scatter_elements(const Call& call) {
  const Value data = call[0];
  const Literal indices = known_indices(call);
  const Integers shape = static_shape(data);
  require<ModelError>(static_shape(call.ranked(2, data.rank())) == indices.shape(),
                      "the indices and the updates differ in shape");
  const int scattered = call.axis(data, 0);
  Integers targets = indices.integers();
  for (int64_t update = 0; update < std::ssize(targets); ++update) {
    int64_t target = 0;
    int64_t stride = 1;
    for (int64_t axis = data.rank(), rest = update; axis-- > 0; rest /= indices.shape()[axis], stride *= shape[axis]) {
      target += stride * checked_index(axis == scattered ? targets[update] : rest % indices.shape()[axis], shape[axis]);
    }
    targets[update] = target;
  }
  const auto flat = [](Value x) { return merge_axes(x, 0, x.rank()); };
  return reshape(scatter_rows(flat(data), targets, flat(call[2]), reduction(call)), data.shape());
}

Value scatter_nd(const Call& call) {
  const Value data = call[0];
  const Literal indices = known_indices(call);
  const int64_t depth = call[1].size(-1).constant();
  require<ModelError>(depth > 0 && depth <= data.rank(), "the indices {} do not suit the data {}", call[1].type(),
                      data.type());
  Integers targets(indices.size() / depth, 0);
  for (size_t i = 0; i < indices.size(); ++i) {
    const int64_t extent = Builder::require_static(data.shape()[i % depth]);
    targets[i / depth] = targets[i / depth] * extent + checked_index(indices[i].integer(), extent);
  }
  if (targets.empty()) return data;
  const Value rows = merge_axes(data, 0, static_cast<int>(depth));
  const Value updates = reshape(call[2], joined({std::ssize(targets)}, sizes_between(rows, 1, rows.rank())));
  return reshape(scatter_rows(rows, targets, updates, reduction(call)), data.shape());
}

Value tensor_scatter(const Call& call) {
  Builder& builder = call.builder();
  const Value cache = call[0];
  const Value update = call.ranked(1, cache.rank());
  const int axis = call.axis(cache, -2);
  require<ModelError>(axis > 0 && builder.assume_at_most(update.size(axis), cache.size(axis)),
                      "the update {} does not fit in {} along axis {}", update.type(), cache.type(), axis);
  if (update.size(axis) == 0) return cache;
  Value source = positions(cache, axis);
  if (call.has(2)) source = source - along_axis(cast(call.ranked(2, 1), DType::kI32), 0, cache.rank());
  if (call.choice("mode", {"linear", "circular"}) == "circular")
    source = floor_mod(source, index_scalar(builder, cache.size(axis)));
  const Value is_written = (source >= 0) & (source < index_scalar(builder, update.size(axis)));
  return select(is_written, gather_elements(update, broadcast_to(select(is_written, source, 0), cache.shape()), axis),
                cache);
}

constexpr std::string_view kKnownIndices = "indices that depend only on constants and shapes";

constexpr Operator kOperators[] = {
    {"Scatter", 3, scatter_elements, kKnownIndices},
    {"ScatterElements", 3, scatter_elements, kKnownIndices},
    {"ScatterND", 3, scatter_nd, kKnownIndices},
    {"TensorScatter", 3, tensor_scatter},
};

}  // namespace

OperatorSection scatter_operators() { return {"Scattering", kOperators}; }

}  // namespace pumice::onnx
