// Builds a graph that a module file stores. The builder checks each node, and folds what the given sizes allow.
#include <algorithm>
#include <bit>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/integers.hpp"
#include "base/visit.hpp"
#include "formats/module/attributes.hpp"
#include "formats/module/graphs.hpp"
#include "graph/builder.hpp"

namespace pumice::module_file {
namespace {

// What a record is read into. Those that hold a literal have no default.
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

bool is_consistent(const QuantizedLiteral& literal) {
  const auto& [code, shape, codes, scaling, dtype] = literal;
  const bool is_byte = code == DType::kU8 || code == DType::kI8;
  if (!(is_small(code) || is_byte) || shape.empty() || shape.size() > kMaxRank || size_of(codes.dtype()) != 1)
    return false;
  if (std::ranges::any_of(shape, [](int64_t size) { return size <= 0; })) return false;
  if (std::ssize(codes.bytes()) != packed_bytes(code, element_count(to_shape(shape)).constant())) return false;
  if (!scaling) return dtype == code || dtype == held_type(code) || is_float(dtype);

  if (!is_integer(held_type(code)) || arithmetic_type(dtype) != DType::kF32) return false;
  if (scaling->block.size() != shape.size() || !is_float(scaling->scales.dtype())) return false;
  size_t boxes = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (scaling->block[axis] <= 0 || scaling->block[axis] > kWholeAxis) return false;
    boxes *= ceil_div(shape[axis], scaling->block[axis]);
  }
  return scaling->scales.size() == boxes && (scaling->zero_points.size() == 1 || scaling->zero_points.size() == boxes);
}

// The type rules take symbolic sizes on trust. A file gets none: whatever keeps an access in bounds becomes a guard.
bool assume_in_bounds(Builder& builder, const Primitive& primitive, const std::vector<Value>& operands) {
  const auto is_natural = [&](const Size& size) { return builder.assume_at_most(0, size); };
  return match(
      primitive,
      [&](const op::Reshape& reshape) {
        return builder.assume_equal(element_count(operands[0].shape()), element_count(reshape.shape));
      },
      [&](const op::Slice& slice) {
        return std::ranges::equal(slice.ranges, operands[0].shape(), [&](const auto& range, const Size& extent) {
          const Size last = range.start + (range.count - 1) * range.step;
          const auto& [low, high] = range.step > 0 ? std::pair(range.start, last) : std::pair(last, range.start);
          return range.count == 0 || (is_natural(low) && is_natural(extent - 1 - high)) ||
                 builder.assume_equal(range.count, 0);
        });
      },
      [&](const op::Pad& pad) {
        return std::ranges::all_of(pad.before, is_natural) && std::ranges::all_of(pad.after, is_natural);
      },
      [&](const op::Gather& gather) {
        const Size& extent = operands[0].shape()[gather.axis];
        return extent.is_constant() || builder.assume_at_most(1, extent);
      },
      [](const auto&) { return true; });
}

// Equal sizes need not have one normal form, once symbols are replaced or in a later release. So the stored form rules.
Value conform(Value value, const TensorType& stored) {
  if (value.type() == stored) return value;
  Builder& builder = value.builder();
  const auto is_equal = [&](const Size& a, const Size& b) { return builder.assume_equal(a, b); };
  require<ModelError>(value.dtype() == stored.dtype && std::ranges::equal(value.shape(), stored.shape, is_equal),
                      "it gives {}, but is stored as {}", value.type(), stored);
  return builder.add(op::Reshape{stored.shape}, {value});
}

class GraphReader {
 public:
  GraphReader(const SharedBytes& data, Builder& builder) : data_(data), builder_(builder) {}

  std::vector<Value> read(const Entry& document, std::span<const Value> inputs, std::span<const Size> symbols) && {
    for (const Entry& entry : document["sizes"].items()) {
      sizes_.push_back(expression(entry, symbols));
      require_small(sizes_.back());
    }
    for (const Entry& guard : document["guards"].items()) assume(guard);
    for (const Entry& entry : document["types"].items()) {
      const TensorType& type = types_.emplace_back(entry["dtype"].dtype(), as<Shape>(entry["shape"]));
      for (const Size& size : type.shape)
        require<ModelError>(builder_.assume_at_most(0, size), "{} has a negative size", type);
    }
    return graph(document["body"], builder_, inputs, 1);
  }

 private:
  using Values = std::vector<std::vector<Value>>;  // by node and result

  static void read(const Entry& entry, int& number) { number = static_cast<int>(entry.integer(INT32_MIN, INT32_MAX)); }
  static void read(const Entry& entry, int64_t& number) { number = entry.integer(); }
  static void read(const Entry& entry, bool& flag) { flag = entry.flag(); }
  static void read(const Entry& entry, DType& dtype) { dtype = entry.dtype(); }
  static void read(const Entry& entry, float& number) {
    number = std::bit_cast<float>(static_cast<uint32_t>(entry.integer(0, UINT32_MAX)));
  }
  static void read(const Entry& entry, ScalarOp& op) {
    const std::string name = entry.text();
    for (op = {}; info(op).name != name; op = static_cast<ScalarOp>(static_cast<int>(op) + 1)) {
      if (op == ScalarOp::kSelect) entry.refuse(fmt::format("a scalar function, not {:?}", name));
    }
  }
  static void read(const Entry& entry, op::Gather::Bounds& bounds) {
    const auto* name = std::ranges::find(kBoundsNames, entry.text());
    if (name == kBoundsNames.end()) entry.refuse("checked or clamped");
    bounds = static_cast<op::Gather::Bounds>(name - kBoundsNames.begin());
  }
  void read(const Entry& entry, Literal& literal) const { literal = entry.literal(data_); }
  void read(const Entry& entry, TensorType& type) const { type = types_[entry.index(types_.size())]; }
  void read(const Entry& entry, Size& size) const {
    size = entry.is_integer() ? entry.integer() : sizes_[entry["size"].index(sizes_.size())];
  }
  void read(const Entry& entry, std::shared_ptr<const QuantizedLiteral>& literal) const {
    literal = std::make_shared<const QuantizedLiteral>(as<QuantizedLiteral>(entry));
    if (!is_consistent(*literal)) entry.refuse("a quantised constant whose parts fit together");
  }
  template <typename T>
  void read(const Entry& entry, std::optional<T>& value) const {
    if (!entry.is_null()) value = as<T>(entry);
  }
  template <typename T>
  void read(const Entry& entry, std::vector<T>& items) const {
    for (const Entry& item : entry.items()) items.push_back(as<T>(item));
  }
  template <typename Record>
  void read(const Entry& entry, Record& record) const {
    const auto field = [&](const char* key, auto& value) { read(entry[key], value); };
    describe(record, field);
  }

  template <typename T>
  T as(const Entry& entry) const {
    T value = blank<T>();
    read(entry, value);
    return value;
  }

  Size expression(const Entry& entry, std::span<const Size> symbols) const {
    const std::string op = entry["op"].text();
    if (op == "symbol") return symbols[entry["index"].index(symbols.size())];
    const auto left = as<Size>(entry["left"]);
    const auto right = as<Size>(entry["right"]);
    if (op == "add") return left + right;
    if (op == "mul") return left * right;
    if (op == "floor_div") return floor_div(left, right);
    if (op == "min") return min(left, right);
    if (op == "max") return max(left, right);
    entry.refuse(fmt::format("arithmetic on sizes, not {:?}", op));
  }

  void assume(const Entry& guard) {
    const std::string op = guard["op"].text();
    const auto left = as<Size>(guard["left"]);
    const auto right = as<Size>(guard["right"]);
    if (op != "equal" && op != "at_most") guard.refuse("equal or at_most");
    require<ModelError>(op == "equal" ? builder_.assume_equal(left, right) : builder_.assume_at_most(left, right),
                        "it needs a size of {} to be {}{}", left, op == "equal" ? "" : "at most ", right);
  }

  template <typename... Kinds>
  Primitive primitive(const Entry& node, std::type_identity<std::variant<Kinds...>> /*kinds*/) const {
    const std::string name = node["op"].text();
    Primitive found;
    const bool is_known = (... || (name == Kinds::kName && (found = as<Kinds>(node), true)));
    if (!is_known) node.refuse(fmt::format("primitives, not {:?}", name));
    return found;
  }

  static std::vector<Value> resolve(const std::vector<Entry>& refs, const Values& values) {
    std::vector<Value> resolved;
    for (const Entry& ref : refs) {
      const std::vector<Entry> pair = ref.items();
      if (pair.size() != 2) ref.refuse("pairs of a node and a result");
      const std::vector<Value>& results = values[pair[0].index(values.size())];
      resolved.push_back(results[pair[1].index(results.size())]);
    }
    return resolved;
  }

  std::vector<Value> add(const Entry& node, Builder& builder, std::span<const Value> inputs, const Values& values,
                         int depth) {
    const Primitive kind = primitive(node, std::type_identity<Primitive>());
    if (const auto* parameter = std::get_if<op::Parameter>(&kind)) {
      const size_t index = values.size();
      require<ModelError>(std::cmp_equal(parameter->index, index), "it is out of order");
      if (!builder.is_region()) {
        require<ModelError>(index < inputs.size() && inputs[index].type() == parameter->type, "it is no input");
        return {inputs[index]};
      }
      require<ModelError>(builder.graph().parameter_count == builder.graph().nodes.size(), "it is out of order");
      return {builder.parameter(parameter->type)};
    }
    require<ModelError>(!std::holds_alternative<op::ReadSizes>(kind), "it is no primitive of this version");
    if (const auto* sizes = std::get_if<op::Sizes>(&kind)) {
      require<ModelError>(is_static(sizes->type.shape) && is_signed_integer(sizes->type.dtype), "sizes cannot be {}",
                          sizes->type);
      return {builder.sizes(sizes->type, sizes->values)};
    }
    std::vector<Graph> regions;
    for (const Entry& region : node.items_if_any("regions")) {
      require<ModelError>(std::holds_alternative<op::If>(kind) || std::holds_alternative<op::While>(kind),
                          "it can have no regions");
      Builder nested = builder.nested();
      const std::vector<Value> results = graph(region, nested, {}, depth + 1);
      regions.push_back(std::move(nested).finish(results));
    }
    const std::vector<Value> operands = resolve(node.items_if_any("operands"), values);
    std::vector<Value> results = builder.add(kind, operands, std::move(regions));
    require<ModelError>(assume_in_bounds(builder, kind, operands), "it leaves the bounds of its operand");
    return results;
  }

  std::vector<Value> graph(const Entry& entry, Builder& builder, std::span<const Value> inputs, int depth) {
    require<ModelError>(depth <= kMaxRegionDepth, "regions nest more than {} deep", kMaxRegionDepth);
    Values values;
    for (const Entry& node : entry["nodes"].items()) {
      check_cancelled();
      const std::string name = node.has("name") ? node["name"].text() : "";
      builder.set_node_name(name);
      try {
        std::vector<Value> results = add(node, builder, inputs, values, depth);
        const auto types = as<std::vector<TensorType>>(node["types"]);
        require<ModelError>(types.size() == results.size(), "it has {} results, not {}", results.size(), types.size());
        std::ranges::transform(results, types, results.begin(), conform);
        values.push_back(std::move(results));
      } catch (const ModelError& error) {
        fail<ModelError>("node {:?}: {}", name, error.what());
      }
    }
    return resolve(entry["results"].items(), values);
  }

  const SharedBytes& data_;
  Builder& builder_;
  std::vector<Size> sizes_;
  std::vector<TensorType> types_;
};

}  // namespace

std::vector<Value> read_graph(std::string_view document, const SharedBytes& data, Builder& builder,
                              std::span<const Value> inputs, std::span<const Size> symbols) {
  return GraphReader(data, builder).read(Entry::parse(document), inputs, symbols);
}

}  // namespace pumice::module_file
