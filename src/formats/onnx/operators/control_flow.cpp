// Branches and loops. Each becomes a region if its shapes allow, and is otherwise resolved while importing.
#include <algorithm>
#include <exception>

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "formats/onnx/scope.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

// A computed constant up to this size may be an axis or a shape, so a region gets its value.
constexpr int64_t kMaxCopiedElements = 64;
// A loop that is known to be this short is unrolled even if it need not be, so that its steps can fuse.
constexpr int64_t kShortLoop = 8;

Items lower_inline(const Call& call, const GraphDef& graph, const Items& inputs) {
  return call.scope().inner(call.builder()).lower(graph, inputs);
}

bool known_truth(Value condition) { return condition.builder().require_constant(condition)[0].real() != 0; }

Value as_condition(Value x) {
  require<ModelError>(x.dtype() == DType::kBool, "the condition is {}, but must be bool", x.type());
  return reshape(x, {});
}

// The values that subgraphs take from around them. Constants and sizes are made again in a region; the rest are passed.
class Captures {
 public:
  Captures(const Call& call, std::initializer_list<const GraphDef*> graphs) {
    for (const GraphDef* graph : graphs) {
      for (const std::string& name : graph->captures) items_.emplace(name, call.scope().find(name));
    }
    for (auto& [name, item] : items_) {
      for (Value& value : values_in(item)) {
        Builder& builder = value.builder();
        if (builder.is_constant(value) && is_at_most(element_count(value.shape()), kMaxCopiedElements))
          value = builder.constant(builder.require_constant(value));
        if (is_passed(value)) operands_.push_back(value);
      }
    }
  }

  const std::vector<Value>& operands() const { return operands_; }

  // Adds the region's last parameters, one for each of `operands()`, and defines the captured names in its scope.
  void enter(Scope& scope) const {
    Builder& region = scope.builder();
    std::vector<Value> parameters;
    for (const Value operand : operands_) parameters.push_back(region.parameter(operand.type()));
    auto parameter = parameters.begin();
    for (auto [name, item] : items_) {
      for (Value& value : values_in(item))
        value = is_passed(value) ? *parameter++ : region.add(value.node().primitive, {});
      scope.define(name, std::move(item));
    }
  }

 private:
  static bool is_passed(Value value) { return !value.as<op::Constant>() && !value.as<op::Sizes>(); }

  static std::span<Value> values_in(Item& item) {
    if (auto* sequence = std::get_if<Sequence>(&item)) return *sequence;
    auto* value = std::get_if<Value>(&item);
    return {value, value ? 1U : 0U};
  }

  std::map<std::string_view, Item> items_;
  std::vector<Value> operands_;
};

Value region_value(const Item& item) {
  require<UnsupportedError>(std::holds_alternative<Value>(item),
                            "a sequence or optional depends on a condition that is computed at run time");
  return std::get<Value>(item);
}

// A body may be valid only for the calls that reach it, or give shapes that a region cannot have. Knowing the condition
// cures both. Where that cannot be known, the first error is the one that explains why.
Items region_or_resolved(const Call& call, Items (*as_region)(const Call&), Items (*resolved)(const Call&)) {
  std::exception_ptr cause;
  try {
    return as_region(call);
  } catch (const Error&) {
    cause = std::current_exception();
  }
  try {
    return resolved(call);
  } catch (const UnsupportedError&) {
    std::rethrow_exception(cause);
  }
}

Items chosen_branch(const Call& call) {
  return lower_inline(call, call.graph(known_truth(as_condition(call[0])) ? "then_branch" : "else_branch"), {});
}

Items branch_regions(const Call& call) {
  const auto branches = {&call.graph("then_branch"), &call.graph("else_branch")};
  const Captures captures(call, branches);
  std::vector<Graph> regions;
  for (const GraphDef* branch : branches) {
    Builder builder = call.builder().nested();
    Scope scope = call.scope().inner(builder);
    captures.enter(scope);
    std::vector<Value> results;
    for (const Item& item : scope.lower(*branch, {})) results.push_back(region_value(item));
    regions.push_back(std::move(builder).finish(results));
  }
  for (size_t i = 0; i < std::min(regions[0].results.size(), regions[1].results.size()); ++i) {
    const TensorType& first = regions[0].type(regions[0].results[i]);
    const TensorType& second = regions[1].type(regions[1].results[i]);
    require<UnsupportedError>(first.shape == second.shape,
                              "one branch gives {} and the other {}, but only data decides between them", first,
                              second);
  }
  std::vector<Value> operands = captures.operands();
  operands.insert(operands.begin(), as_condition(call[0]));
  const std::vector<Value> results = call.builder().add(op::If{}, operands, std::move(regions));
  return {results.begin(), results.end()};
}

Items branch(const Call& call) {
  return call.builder().is_constant(call[0]) ? chosen_branch(call)
                                             : region_or_resolved(call, branch_regions, chosen_branch);
}

// A loop's inputs are (trip count, condition, carried...). Its body maps (step, condition, carried...) to (condition,
// carried..., scanned...).
Items carried_inputs(const Call& call) {
  return {call.items().begin() + std::min<int64_t>(2, std::ssize(call.items())), call.items().end()};
}

Items loop_region(const Call& call) {
  const GraphDef& body = call.graph("body");
  Builder& outer = call.builder();
  const Value limit = call.has(0) ? call.scalar(0) : outer.size_scalar(DType::kI64, INT64_MAX);
  std::vector<Value> operands{call.has(1) ? as_condition(call[1]) & (limit > 0) : limit > 0,
                              outer.scalar(DType::kI64, 0), limit};
  for (const Item& item : carried_inputs(call)) operands.push_back(region_value(item));
  require<UnsupportedError>(body.outputs.size() == operands.size() - 2,
                            "a loop with scan outputs needs a trip count that is known before it runs");

  Builder builder = outer.nested();
  Scope scope = call.scope().inner(builder);
  std::vector<Value> carried;
  for (const Value operand : operands) carried.push_back(builder.parameter(operand.type()));
  const Captures captures(call, {&body});
  captures.enter(scope);
  Items inputs{carried[1], carried[0]};
  inputs.insert(inputs.end(), carried.begin() + 3, carried.end());
  const Items outputs = scope.lower(body, inputs);

  carried[1] = carried[1] + 1;
  carried[0] = carried[1] < carried[2];
  if (call.has(1)) carried[0] = carried[0] & as_condition(region_value(outputs[0]));
  for (size_t i = 3; i < carried.size(); ++i) {
    carried[i] = region_value(outputs[i - 2]);
    require<UnsupportedError>(
        carried[i].shape() == operands[i].shape(),
        "a carried value changes from {} to {}, which needs a trip count that is known before the loop runs",
        operands[i].type(), carried[i].type());
  }
  operands.insert(operands.end(), captures.operands().begin(), captures.operands().end());
  std::vector<Graph> regions;
  regions.push_back(std::move(builder).finish(carried));
  const std::vector<Value> results = outer.add(op::While{}, operands, std::move(regions));
  return {results.begin() + 3, results.end()};
}

// Moves the items after the first `kept` to the ends of the columns.
void collect(Items& outputs, size_t kept, std::vector<Sequence>& columns) {
  require<ModelError>(outputs.size() >= kept, "the body gives {} values, but must give {} at least", outputs.size(),
                      kept);
  columns.resize(outputs.size() - kept);
  for (size_t i = 0; i < columns.size(); ++i) columns[i].push_back(tensor_of(outputs[kept + i], "a scan output"));
  outputs.resize(kept);
}

Items unrolled_loop(const Call& call) {
  Builder& builder = call.builder();
  const int64_t limit = call.has(0) ? call.constant_integer(0) : INT64_MAX;
  Items state = carried_inputs(call);
  state.insert(state.begin(), call.has(1) ? call[1] : builder.scalar(DType::kBool, 1));
  std::vector<Sequence> scanned;
  const auto next_state = [&](int64_t step) {
    Items inputs = state;
    inputs.insert(inputs.begin(), builder.size_scalar(DType::kI64, step));
    Items outputs = lower_inline(call, call.graph("body"), inputs);
    collect(outputs, state.size(), scanned);
    return outputs;
  };
  int64_t step = 0;
  for (; step < limit && (!call.has(1) || known_truth(as_condition(tensor_of(state[0], "the condition")))); ++step) {
    require<UnsupportedError>(step < kMaxUnrolledSteps, "the loop must be unrolled, but has over {} steps",
                              kMaxUnrolledSteps);
    state = next_state(step);
  }
  if (step == 0 && call.output_count() >= state.size()) next_state(0);  // only for the types of the scan outputs
  state.erase(state.begin());
  for (const Sequence& column : scanned) state.emplace_back(slice(stack(column, 0), 0, {0, step, 1}));
  return state;
}

Items loop(const Call& call) {
  require<UnsupportedError>(call.has(0) || call.has(1),
                            "the loop has neither a trip count nor a condition, so it never ends");
  const bool is_short =
      call.has(0) && !call.has(1) && call.builder().is_constant(call[0]) && call.constant_integer(0) <= kShortLoop;
  return is_short ? unrolled_loop(call) : region_or_resolved(call, loop_region, unrolled_loop);
}

// The entry for one scanned input or output, from a list that defaults to zeros.
int64_t entry(const Call& call, std::string_view name, size_t index) {
  const Integers values = call.integers(name, Integers(index + 1, 0));
  require<ModelError>(index < values.size(), "{} has only {} values", name, values.size());
  return values[index];
}

Items scan_once(const Call& call, const std::vector<Value>& inputs) {
  const int64_t count = call.integer("num_scan_inputs");
  require<ModelError>(count > 0 && count <= std::ssize(inputs), "num_scan_inputs is {}, but there are {} inputs", count,
                      inputs.size());
  Items state(inputs.begin(), inputs.end() - count);
  std::vector<Value> sequences;
  for (const Value x : std::span(inputs).last(count)) {
    const Value by_time = move_axis(x, x.axis(entry(call, "scan_input_axes", sequences.size())), 0);
    const bool is_reversed =
        entry(call, call.opset() < 9 ? "directions" : "scan_input_directions", sequences.size()) != 0;
    sequences.push_back(is_reversed ? reverse(by_time, 0) : by_time);
    require<ModelError>(call.builder().assume_equal(by_time.size(0), sequences[0].size(0)),
                        "the scanned inputs differ in length");
  }
  const int64_t steps = Builder::require_static(sequences[0].size(0));
  require<UnsupportedError>(steps > 0 && steps <= kMaxUnrolledSteps, "the sequence has {} steps; 1 to {} are supported",
                            steps, kMaxUnrolledSteps);
  std::vector<Sequence> scanned;
  for (int64_t step = 0; step < steps; ++step) {
    for (const Value sequence : sequences) state.emplace_back(take(sequence, 0, step));
    state = lower_inline(call, call.graph("body"), state);
    collect(state, inputs.size() - count, scanned);
  }
  for (size_t i = 0; i < scanned.size(); ++i) {
    if (entry(call, "scan_output_directions", i) != 0) std::ranges::reverse(scanned[i]);
    state.emplace_back(
        stack(scanned[i], checked_axes({entry(call, "scan_output_axes", i)}, scanned[i][0].rank() + 1)[0]));
  }
  return state;
}

// For each output of `lower`, its values for the indices below `count`.
std::vector<Sequence> columns_of(int64_t count, const auto& lower) {
  std::vector<Sequence> columns;
  for (int64_t index = 0; index < count; ++index) {
    Items outputs = lower(index);
    collect(outputs, 0, columns);
  }
  return columns;
}

Items scan(const Call& call) {
  if (call.opset() >= 9) return scan_once(call, call.tensors());
  // In opset 8, every tensor has a batch axis.
  require<UnsupportedError>(!call.has(0), "sequence_lens is not supported");
  const auto scan_entry = [&](int64_t index) {
    std::vector<Value> inputs;
    for (size_t i = 1; i < call.items().size(); ++i) inputs.push_back(take(call[i], 0, index));
    return scan_once(call, inputs);
  };
  Items results;
  for (const Sequence& column : columns_of(Builder::require_static(call[1].size(0)), scan_entry))
    results.emplace_back(stack(column, 0));
  return results;
}

Items sequence_map(const Call& call) {
  const int64_t length = std::ssize(call.sequence(0));
  std::vector<Sequence> columns = columns_of(length, [&](int64_t index) {
    Items inputs = call.items();
    for (Item& input : inputs) {
      const auto* sequence = std::get_if<Sequence>(&input);
      if (!sequence) continue;
      require<ModelError>(std::ssize(*sequence) == length, "the sequences differ in length");
      input = Value((*sequence)[index]);
    }
    return lower_inline(call, call.graph("body"), inputs);
  });
  columns.resize(call.graph("body").outputs.size());
  return {columns.begin(), columns.end()};
}

constexpr Operator kOperators[] = {
    {"If", 1, branch, "where large inputs decide the condition, both branches must give the same shapes"},
    {"Loop", kAnyCount, loop,
     "unrolled if it has scan outputs, sequences or changing shapes; its trip count must then not depend on large "
     "inputs"},
    {"Scan", kAnyCount, scan, "unrolled, so compiled for each sequence length; no sequence_lens"},
    {"SequenceMap", kAnyCount, sequence_map},
};

}  // namespace

OperatorSection control_flow_operators() { return {"Control flow", kOperators}; }

}  // namespace pumice::onnx
