// Builds a graph that a module file stores. The builder checks each node, folds what the given sizes allow, and answers
// the questions that the graph left open, just as it would for the model's own front end.
#include <algorithm>
#include <bit>
#include <map>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/visit.hpp"
#include "formats/module/graphs.hpp"
#include "graph/attributes.hpp"
#include "graph/operators.hpp"
#include "graph/verify.hpp"

namespace pumice::module_file {
namespace {

// A short entry can stand for a long sum. These keep the memory that the sizes take in proportion to the file.
constexpr int64_t kLengthPerSize = 256;
constexpr int64_t kSpareLength = 1 << 20;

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
          // Where an empty range starts does not matter.
          const auto is_inside = [&](const Size& margin) {
            return range.count == 0 || builder.guess_at_most(0, margin) || is_natural(margin * min(range.count, 1));
          };
          return is_natural(range.count) && is_inside(low) && is_inside(extent - 1 - high);
        });
      },
      [&](const op::Pad& pad) {
        return std::ranges::all_of(pad.before, is_natural) && std::ranges::all_of(pad.after, is_natural);
      },
      [&](const op::Gather& gather) {
        const Size& extent = operands[0].shape()[gather.axis];
        Shape others = operands[0].shape();
        others[gather.axis] = element_count(operands[1].shape());
        return is_at_most(1, extent) || builder.assume_at_most(min(element_count(others), 1), extent);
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

// The operators drop what these sizes make needless, such as a slice that takes everything.
Value simplified(Builder& builder, const Primitive& primitive, const std::vector<Value>& in) {
  return match(
      primitive, [&](const op::Reshape& op) { return reshape(in[0], op.shape); },
      [&](const op::Broadcast& op) { return broadcast_to(in[0], op.shape); },
      [&](const op::Stretch& op) {
        Shape shape = in[0].shape();
        shape[op.axis] = op.size;
        return broadcast_to(in[0], shape);
      },
      [&](op::Slice op) {
        for (op::Slice::Range& range : op.ranges) {
          if (range.count == 0) range.start = 0;
          if (range.count == 0 || range.count == 1) range.step = 1;
        }
        return slice(in[0], std::move(op.ranges));
      },
      [&](const op::Pad& op) { return pad(in[0], op.before, op.after, in[1]); },
      [&](const op::Gather& op) {
        return in[0].size(op.axis) == 0 ? gather(in[0], in[1], op.axis, op.bounds) : builder.add(op, in);
      },
      [&](const op::Reduce& op) { return reduce(op.op, in[0], op.axes); },
      [&](const op::Elementwise& op) {
        if (op.op == ScalarOp::kCast) return cast(in[0], op.dtype);
        return op.op == ScalarOp::kBitcast ? bitcast(in[0], op.dtype) : elementwise(op.op, in);
      },
      [&](const auto&) { return builder.add(primitive, in); });
}

class GraphReader {
 public:
  GraphReader(const Entry& document, const Container& file, Builder& builder, std::vector<Size> symbols)
      : document_(document),
        file_(file),
        builder_(builder),
        size_entries_(document["sizes"].items()),
        type_entries_(document["types"].items()),
        types_(type_entries_.size()) {
    for (size_t index = 0; index < symbols.size(); ++index)
      symbols_[static_cast<int64_t>(index)] = std::move(symbols[index]);
  }

  std::vector<Value> read(std::span<const Value> inputs) && {
    require_guards(document_["guards"].items(), builder_);
    std::vector<Value> results = graph(document_["body"], builder_, inputs, 1);
    require_guards(document_.items_if_any("later_guards"), builder_);
    return results;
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
    const std::optional<ScalarOp> named = scalar_op_named(entry.text());
    if (!named) entry.refuse(fmt::format("a scalar function, not {:?}", entry.text()));
    op = *named;
  }
  static void read(const Entry& entry, op::Gather::Bounds& bounds) {
    const auto* name = std::ranges::find(kBoundsNames, entry.text());
    if (name == kBoundsNames.end()) entry.refuse("checked or clamped");
    bounds = static_cast<op::Gather::Bounds>(name - kBoundsNames.begin());
  }
  static void read(const Entry& entry, const BlockType*& type) {
    if (entry.is_null()) return;
    type = find_block_type(entry.text());
    if (type == nullptr) entry.refuse(fmt::format("a block type, not {:?}", entry.text()));
  }
  void read(const Entry& entry, Literal& literal) { literal = entry.literal(file_.data); }
  void read(const Entry& entry, TensorType& type) {
    const size_t index = entry.index(types_.size());
    std::optional<TensorType>& known = types_[index];
    if (!known) known = TensorType{type_entries_[index]["dtype"].dtype(), as<Shape>(type_entries_[index]["shape"])};
    type = *known;
  }
  // An expression may name a symbol that an earlier node reads, so the table is worked out only as far as is needed.
  void read(const Entry& entry, Size& size) {
    if (entry.is_integer()) {
      size = entry.integer();
      return;
    }
    const size_t index = entry["size"].index(size_entries_.size());
    while (sizes_.size() <= index) {
      check_cancelled();
      sizes_.push_back(expression(size_entries_[sizes_.size()]));
      length_left_ += kLengthPerSize - sizes_.back().length();
      require<UnsupportedError>(length_left_ >= 0, "its size expressions are too long in all");
    }
    size = sizes_[index];
  }
  void read(const Entry& entry, std::shared_ptr<const QuantizedLiteral>& literal) {
    literal = std::make_shared<const QuantizedLiteral>(as<QuantizedLiteral>(entry));
    if (!is_consistent(*literal)) entry.refuse("a quantised constant whose parts fit together");
  }
  void read(const Entry& entry, QuantizedLiteral& literal) {
    const auto field = [&](const char* key, auto& value) {
      if (std::string_view(key) != "block_type" || entry.has(key)) read(entry[key], value);
    };
    describe(literal, field);
  }
  void read(const Entry& entry, QuantizedLiteral::Scaling& scaling) {
    const auto field = [&](const char* key, auto& value) {
      if (file_.version > 1 || std::string_view(key) != "allows_byte_activations") read(entry[key], value);
    };
    describe(scaling, field);
  }
  void read(const Entry& entry, op::Sort& sort) {
    if (entry.has("limit")) read(entry["limit"], sort.limit);
  }
  void read(const Entry& entry, op::Attention& attention) {
    const auto field = [&](const char* key, auto& value) {
      const std::string_view name = key;
      if (name == "gives_statistics" && !entry.has(key)) return;
      if (file_.version > 1 || name == "scale" || name == "zero_nan_rows") read(entry[key], value);
    };
    describe(attention, field);
  }
  template <typename T>
  void read(const Entry& entry, std::optional<T>& value) {
    if (!entry.is_null()) value = as<T>(entry);
  }
  template <typename T>
  void read(const Entry& entry, std::vector<T>& items) {
    for (const Entry& item : entry.items()) items.push_back(as<T>(item));
  }
  template <typename Record>
  void read(const Entry& entry, Record& record) {
    const auto field = [&](const char* key, auto& value) { read(entry[key], value); };
    describe(record, field);
  }

  template <typename T>
  T as(const Entry& entry) {
    T value = blank<T>();
    read(entry, value);
    return value;
  }

  Size expression(const Entry& entry) {
    const std::string op = entry["op"].text();
    if (op == "symbol") {
      const auto symbol = symbols_.find(entry["index"].integer());
      if (symbol == symbols_.end()) entry["index"].refuse("a symbol of the inputs, or one that has been read");
      return symbol->second;
    }
    const auto operand = [&](const char* key) {
      const Entry size = entry[key];
      return size.is_integer() ? Size(size.integer()) : sizes_[size["size"].index(sizes_.size())];
    };
    const Size left = operand("left");
    const Size right = operand("right");
    if (op == "add") return left + right;
    if (op == "mul") return left * right;
    if (op == "floor_div") return floor_div(left, right);
    if (op == "min") return min(left, right);
    if (op == "max") return max(left, right);
    if (op == "broadcast") return builder_.broadcast_size(left, right);
    if (op != "choose") entry.refuse(fmt::format("arithmetic on sizes, not {:?}", op));
    const Size likely = operand("likely");
    const Size otherwise = operand("otherwise");
    if (likely == left && otherwise == right) return builder_.likely_min(likely, otherwise);
    if (likely == right && otherwise == left) return builder_.likely_max(likely, otherwise);
    return builder_.choose(left, right, likely, otherwise);
  }

  void read(const Entry& entry, Guard& guard) {
    const auto* name = std::ranges::find(kGuardNames, entry["op"].text());
    if (name == kGuardNames.end()) entry.refuse("equal, at_most or broadcasts");
    guard = {static_cast<Guard::Kind>(name - kGuardNames.begin()), as<Size>(entry["left"]), as<Size>(entry["right"])};
  }

  void require_guards(const std::vector<Entry>& guards, Builder& builder) {
    constexpr std::array<std::string_view, 3> kWords = {"", "at most ", "1 or "};
    for (const Entry& entry : guards) {
      const auto guard = as<Guard>(entry);
      require<ModelError>(builder.assume(guard), "it needs a size of {} to be {}{}", guard.left,
                          kWords.at(static_cast<size_t>(guard.kind)), guard.right);
    }
  }

  template <typename... Kinds>
  Primitive primitive(const Entry& node, std::type_identity<std::variant<Kinds...>> /*kinds*/) {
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

  Value read_sizes(const op::ReadSizes& read, Value value) {
    require<ModelError>(!value.builder().is_region(), "sizes cannot be read in a region");
    std::vector<Size> sizes;
    try {
      sizes = read.may_be_negative ? builder_.require_sizes(value) : builder_.read_sizes(value);
    } catch (const NeedsHost&) {
      fail<ModelError>("{} cannot be read as sizes", value.type());
    }
    for (int64_t symbol = read.first_symbol; Size& size : sizes) {
      require<ModelError>(read.may_be_negative || builder_.assume_at_most(0, size), "it makes a size of {}", size);
      require<ModelError>(symbols_.emplace(symbol++, std::move(size)).second, "it reads a symbol that has a value");
    }
    return value;
  }

  // Whether the sizes can be those that a region needs.
  bool fits(const Entry& region, Builder& builder) {
    Builder trial = builder.nested();
    return std::ranges::all_of(region.items_if_any("guards"),
                               [&](const Entry& guard) { return trial.assume(as<Guard>(guard)); });
  }

  // The condition of a branch or a loop, if that is known now. If the sizes rule out one way, the run must take the
  // other.
  std::optional<bool> known_condition(Value condition, const std::vector<Entry>& regions) {
    Builder& builder = condition.builder();
    if (builder.is_constant(condition)) return builder.require_constant(condition)[0].integer() != 0;
    for (size_t way = 0; way < regions.size() && !builder.is_region(); ++way) {
      if (fits(regions[way], builder)) continue;
      const bool is_true = way == 1;
      require<ModelError>(builder.assume_equal(builder.read_sizes(cast(condition, DType::kI32))[0], is_true ? 1 : 0),
                          "the sizes do not fit its region");
      return is_true;
    }
    return std::nullopt;
  }

  std::vector<Value> control_flow(const Primitive& kind, const std::vector<Entry>& entries,
                                  const std::vector<Value>& operands, int depth) {
    const bool is_loop = std::holds_alternative<op::While>(kind);
    require<ModelError>(entries.size() == (is_loop ? 1 : 2), "it has {} regions", entries.size());
    require<ModelError>(!operands.empty() && operands[0].type() == TensorType{DType::kBool, {}},
                        "the condition must be a bool scalar");
    Builder& builder = operands[0].builder();
    const std::optional<bool> condition = known_condition(operands[0], entries);
    if (condition && !is_loop) {
      const Entry& taken = entries[*condition ? 0 : 1];
      require_guards(taken.items_if_any("guards"), builder);
      return graph(taken, builder, std::span(operands).subspan(1), depth + 1);
    }
    if (condition == false) {
      const size_t carried = std::min(entries[0]["results"].items().size(), operands.size());
      return {operands.begin(), operands.begin() + static_cast<int64_t>(carried)};
    }
    std::vector<Graph> regions;
    for (const Entry& region : entries) {
      Builder nested = builder.nested();
      std::vector<Value> parameters;
      for (const Value operand : std::span(operands).subspan(is_loop ? 0 : 1))
        parameters.push_back(nested.parameter(operand.type()));
      require_guards(region.items_if_any("guards"), nested);
      const std::vector<Value> results = graph(region, nested, parameters, depth + 1);
      regions.push_back(std::move(nested).finish(results));
    }
    return builder.add(kind, operands, std::move(regions));
  }

  std::vector<Value> add(const Entry& node, Builder& builder, std::span<const Value> inputs, const Values& values,
                         int depth) {
    const Primitive kind = primitive(node, std::type_identity<Primitive>());
    if (const auto* parameter = std::get_if<op::Parameter>(&kind)) {
      const size_t index = values.size();
      require<ModelError>(std::cmp_equal(parameter->index, index), "it is out of order");
      require<ModelError>(index < inputs.size() && inputs[index].type() == parameter->type, "it is no input");
      return {inputs[index]};
    }
    if (const auto* sizes = std::get_if<op::Sizes>(&kind)) {
      require<ModelError>(is_static(sizes->type.shape) && is_signed_integer(sizes->type.dtype), "sizes cannot be {}",
                          sizes->type);
      return {builder.sizes(sizes->type, sizes->values)};
    }
    const std::vector<Value> operands = resolve(node.items_if_any("operands"), values);
    const std::vector<Entry> regions = node.items_if_any("regions");
    if (std::holds_alternative<op::If>(kind) || std::holds_alternative<op::While>(kind))
      return control_flow(kind, regions, operands, depth);
    require<ModelError>(regions.empty(), "it can have no regions");

    std::vector<const TensorType*> types;
    types.reserve(operands.size());
    for (const Value operand : operands) types.push_back(&operand.type());
    const std::vector<TensorType> results = infer_types(kind, types, {});  // which checks the node as it is stored
    for (const Size& size : results[0].shape)
      require<ModelError>(builder.assume_at_most(0, size), "{} has a negative size", results[0]);
    require<ModelError>(assume_in_bounds(builder, kind, operands), "it leaves the bounds of its operand");
    if (const auto* read = std::get_if<op::ReadSizes>(&kind)) return {read_sizes(*read, operands[0])};
    return {simplified(builder, kind, operands)};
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

  const Entry& document_;
  const Container& file_;
  Builder& builder_;
  std::vector<Entry> size_entries_;
  std::vector<Entry> type_entries_;
  std::map<int64_t, Size> symbols_;
  std::vector<Size> sizes_;
  int64_t length_left_ = kSpareLength;
  std::vector<std::optional<TensorType>> types_;
};

}  // namespace

std::vector<Value> read_graph(std::string_view document, const Container& file, Builder& builder,
                              std::span<const Value> inputs, std::vector<Size> symbols) {
  const Entry root = Entry::parse(document);
  return GraphReader(root, file, builder, std::move(symbols)).read(inputs);
}

}  // namespace pumice::module_file
