// Branches and loops. Each becomes a region if its shapes allow, or is resolved while importing. One that can be
// neither throws NeedsHost, and is run by host_operators.cpp.
#include <algorithm>

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "formats/onnx/operators/sequences.hpp"
#include "formats/onnx/scope.hpp"
#include "graph/composites/loops.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/source.hpp"

namespace pumice::onnx {
namespace {

// A computed constant up to this size may be an axis or a shape, so a region gets its value.
constexpr int64_t kMaxCopiedElements = 64;
// A loop that is known to be this short is unrolled even if it need not be, so that its steps can fuse.
constexpr int64_t kShortLoop = 8;
// Up to here, unrolling beats leaving a loop to the host.
constexpr int64_t kMaxUnrolledLoop = 64;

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

  // Defines the captured names in a region's scope, given its parameters for `operands()`.
  void enter(Scope& scope, const Values& parameters) const {
    auto parameter = parameters.begin();
    for (auto [name, item] : items_) {
      for (Value& value : values_in(item))
        value = is_passed(value) ? *parameter++ : scope.builder().add(value.node().primitive, {});
      scope.define(name, std::move(item));
    }
  }

 private:
  static bool is_passed(Value value) {
    return !value.as<op::Constant>() && !value.as<op::Dequantize>() && !value.as<op::Sizes>();
  }

  static std::span<Value> values_in(Item& item) {
    if (auto* sequence = std::get_if<Sequence>(&item)) return *sequence;
    auto* value = std::get_if<Value>(&item);
    return {value, value ? 1U : 0U};
  }

  std::map<std::string_view, Item> items_;
  std::vector<Value> operands_;
};

// Sequences and optionals exist only while importing, so none passes into or out of a region.
Values region_values(std::span<const Item> items) {
  Values values;
  for (const Item& item : items) {
    if (!std::holds_alternative<Value>(item)) throw NeedsHost{};
    values.push_back(std::get<Value>(item));
  }
  return values;
}

Values lower_region(const Call& call, Builder& region, const GraphDef& graph, const Values& inputs,
                    const Captures& captures, const Values& captured) {
  Scope scope = call.scope().inner(region);
  captures.enter(scope, captured);
  return region_values(scope.lower(graph, {inputs.begin(), inputs.end()}));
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
    Values captured;
    for (const Value operand : captures.operands()) captured.push_back(builder.parameter(operand.type()));
    const Values results = lower_region(call, builder, *branch, {}, captures, captured);
    regions.push_back(std::move(builder).finish(results));
  }
  for (size_t i = 0; i < std::min(regions[0].results.size(), regions[1].results.size()); ++i) {
    if (regions[0].type(regions[0].results[i]).shape != regions[1].type(regions[1].results[i]).shape) throw NeedsHost{};
  }
  std::vector<Value> operands = captures.operands();
  operands.insert(operands.begin(), as_condition(call[0]));
  const std::vector<Value> results = call.builder().add(op::If{}, operands, std::move(regions));
  return {results.begin(), results.end()};
}

// A branch may be valid only for the calls that reach it, or give shapes that the other does not. Knowing the condition
// cures both.
Items branch(const Call& call) {
  if (call.builder().is_constant(call[0])) return chosen_branch(call);
  try {
    return branch_regions(call);
  } catch (const NeedsHost&) {
    return chosen_branch(call);
  } catch (const ModelError&) {
    return chosen_branch(call);
  } catch (const UnsupportedError&) {
    return chosen_branch(call);
  }
}

// Zeros in place of an empty tensor, with `size` for each size that is 0.
Item stand_in(const Item& item, int64_t size) {
  const auto* value = std::get_if<Value>(&item);
  if (!value || element_count(value->shape()) != 0) return item;
  Shape shape = value->shape();
  std::ranges::replace(shape, Size(0), Size(size));
  return broadcast_to(scalar_like(*value, 0), shape);
}

// The types of the body's outputs after the first `kept`, with stand-ins of this size. None if it cannot be lowered.
std::optional<std::vector<TensorType>> trial_types(const Call& call, Items inputs, size_t kept, int64_t size) {
  const GraphDef& body = call.graph("body");
  Scope scope = call.scope().inner(call.builder());
  for (const std::string& name : body.captures) scope.define(name, stand_in(call.scope().find(name), size));
  for (Item& input : inputs) input = stand_in(input, size);
  try {
    const Items outputs = scope.lower(body, inputs);
    std::vector<TensorType> types;
    for (size_t i = kept; i < outputs.size(); ++i) types.push_back(tensor_of(outputs[i], "a scan output").type());
    return types;
  } catch (const NeedsHost&) {
    return std::nullopt;
  } catch (const ModelError&) {
    return std::nullopt;
  }
}

// The scan outputs of a body that never runs. They are empty, but later nodes need their other sizes.
//
// Such a body often reads a row of an empty tensor, and cannot be lowered as it is. It is then lowered on stand-ins of
// two sizes, and a size that differs between those is taken to be 0. Failing that, the declared types serve.
Values empty_scan_outputs(const Call& call, const Items& inputs, size_t kept) {
  const GraphDef& body = call.graph("body");
  if (body.outputs.size() <= kept) return {};
  std::optional<std::vector<TensorType>> types = trial_types(call, inputs, kept, 0);
  const auto other = types ? types : trial_types(call, inputs, kept, 2);
  if (!types) types = trial_types(call, inputs, kept, 3);
  Values outputs;
  for (size_t i = 0; kept + i < body.outputs.size(); ++i) {
    if (!types || !other || (*types)[i].rank() != (*other)[i].rank()) {
      outputs.push_back(call.builder().constant(declared_empty_column(body, kept + i)));
      continue;
    }
    const auto& [dtype, sizes] = (*types)[i];
    Shape shape{0};
    for (size_t axis = 0; axis < sizes.size(); ++axis)
      shape.push_back(sizes[axis] == (*other)[i].shape[axis] ? sizes[axis] : 0);
    outputs.push_back(broadcast_to(call.builder().scalar(dtype, 0), shape));
  }
  return outputs;
}

// A loop's inputs are (trip count, condition, carried...). Its body maps (step, condition, carried...) to (condition,
// carried..., scanned...).
Items carried_inputs(const Call& call) {
  return {call.items().begin() + std::min<int64_t>(2, std::ssize(call.items())), call.items().end()};
}

bool has_no_steps(const Call& call) {
  Builder& builder = call.builder();
  if (call.has(1) && builder.is_constant(call[1]) && !known_truth(as_condition(call[1]))) return true;
  return call.has(0) && builder.is_constant(call[0]) && call.constant_integer(0) <= 0;
}

Items loop_of_no_steps(const Call& call) {
  Items results = carried_inputs(call);
  Items inputs{call.builder().scalar(DType::kI64, 0), call.builder().scalar(DType::kBool, 1)};
  inputs.insert(inputs.end(), results.begin(), results.end());
  for (const Value output : empty_scan_outputs(call, inputs, 1 + results.size())) results.emplace_back(output);
  return results;
}

Items conditional_loop(const Call& call) {
  Builder& outer = call.builder();
  const Value limit = call.has(0) ? call.scalar(0) : outer.size_scalar(DType::kI64, INT64_MAX);
  Values state = region_values(carried_inputs(call));
  state.insert(state.begin(),
               {call.has(1) ? as_condition(call[1]) & (limit > 0) : limit > 0, outer.scalar(DType::kI64, 0), limit});
  const Captures captures(call, {&call.graph("body")});
  state = repeat_while(state, captures.operands(), [&](const Values& now, const Values& captured) {
    Values next(now.begin() + 3, now.end());
    next.insert(next.begin(), {now[1], now[0]});
    next = lower_region(call, now[0].builder(), call.graph("body"), next, captures, captured);
    const Value has_steps = now[1] + 1 < now[2];
    next[0] = call.has(1) ? has_steps & as_condition(next[0]) : has_steps;
    next.insert(next.begin() + 1, {now[1] + 1, now[2]});
    return next;
  });
  return {state.begin() + 3, state.end()};
}

// Scan outputs need room, and so a number of steps that is known beforehand.
Items counted_loop(const Call& call) {
  const auto require_true = [&](Value condition) {
    if (call.has(1) && !(condition.builder().is_constant(condition) && known_truth(as_condition(condition))))
      throw NeedsHost{};
  };
  if (call.has(1)) require_true(call[1]);
  if (!call.has(0)) throw NeedsHost{};
  const Captures captures(call, {&call.graph("body")});
  const auto body = [&](Value step, Values state, const Values& captured) {
    state.insert(state.begin(), {cast(step, DType::kI64), step.builder().scalar(DType::kBool, 1)});
    state = lower_region(call, step.builder(), call.graph("body"), state, captures, captured);
    require_true(state[0]);
    return Values(state.begin() + 1, state.end());
  };
  const Size steps = call.size(0);
  if (is_at_most(kMaxElements, steps)) throw NeedsHost{};
  const Values results =
      repeat(call.builder(), max(steps, 0), region_values(carried_inputs(call)), captures.operands(), body);
  return {results.begin(), results.end()};
}

// Moves the items after the first `kept` to the ends of the columns.
void collect(Items& outputs, size_t kept, std::vector<Sequence>& columns) {
  require<ModelError>(outputs.size() >= kept, "the body gives {} values, but must give {} at least", outputs.size(),
                      kept);
  columns.resize(outputs.size() - kept);
  for (size_t i = 0; i < columns.size(); ++i) columns[i].push_back(tensor_of(outputs[kept + i], "a scan output"));
  outputs.resize(kept);
}

bool has_at_most(const Call& call, int64_t steps) {
  return call.has(0) && call.builder().is_constant(call[0]) && call.constant_integer(0) <= steps;
}

Items unrolled_loop(const Call& call) {
  Builder& builder = call.builder();
  Items state = carried_inputs(call);
  state.insert(state.begin(), call.has(1) ? call[1] : builder.scalar(DType::kBool, 1));
  const auto goes_on = [&] {
    const Value condition = as_condition(tensor_of(state[0], "the condition"));
    if (!builder.is_constant(condition)) throw NeedsHost{};
    return known_truth(condition);
  };
  std::vector<Sequence> scanned;
  for (int64_t step = 0; step < call.constant_integer(0) && (!call.has(1) || goes_on()); ++step) {
    const size_t kept = state.size();
    state.insert(state.begin(), builder.size_scalar(DType::kI64, step));
    state = lower_inline(call, call.graph("body"), state);
    collect(state, kept, scanned);
  }
  state.erase(state.begin());
  for (const Sequence& column : scanned) state.emplace_back(stack(column, 0));
  return state;
}

Items loop(const Call& call) {
  require<UnsupportedError>(call.has(0) || call.has(1),
                            "the loop has neither a trip count nor a condition, so it never ends");
  const size_t outputs = call.graph("body").outputs.size();
  const size_t kept = 1 + carried_inputs(call).size();
  require<ModelError>(outputs >= kept, "the body gives {} values, but must give {} at least", outputs, kept);
  if (has_no_steps(call)) return loop_of_no_steps(call);
  if (!call.has(1) && has_at_most(call, kShortLoop)) return unrolled_loop(call);
  try {
    return outputs == kept ? conditional_loop(call) : counted_loop(call);
  } catch (const NeedsHost&) {
    if (!has_at_most(call, kMaxUnrolledLoop)) throw;
  } catch (const ModelError&) {  // which a loop of no steps never meets
    if (!has_at_most(call, kMaxUnrolledLoop)) throw NeedsHost{};
  }
  return unrolled_loop(call);
}

// The last state, and then the scan outputs by time. The sequences have time as their first axis.
Values scan_steps(const Call& call, const Values& initial, const Values& sequences) {
  const GraphDef& body = call.graph("body");
  const Size& steps = sequences[0].size(0);
  if (steps == 0) {
    Items inputs(initial.begin(), initial.end());
    for (const Value sequence : sequences)
      inputs.emplace_back(broadcast_to(scalar_like(sequence, 0), sizes_between(sequence, 1, sequence.rank())));
    Values results = initial;
    for (const Value output : empty_scan_outputs(call, inputs, initial.size())) results.push_back(output);
    return results;
  }
  if (steps.is_constant() && steps.constant() <= kShortLoop) {
    Items state(initial.begin(), initial.end());
    std::vector<Sequence> scanned;
    for (int64_t step = 0; step < steps.constant(); ++step) {
      for (const Value sequence : sequences) state.emplace_back(take(sequence, 0, step));
      state = lower_inline(call, body, state);
      collect(state, initial.size(), scanned);
    }
    for (const Sequence& column : scanned) state.emplace_back(stack(column, 0));
    return region_values(state);
  }
  const Captures captures(call, {&body});
  Values fixed = sequences;
  fixed.insert(fixed.end(), captures.operands().begin(), captures.operands().end());
  return repeat(call.builder(), steps, initial, fixed, [&](Value step, Values state, const Values& given) {
    for (const Value sequence : std::span(given).first(sequences.size()))
      state.push_back(gather(sequence, step, 0, op::Gather::Bounds::kClamped));
    return lower_region(call, step.builder(), body, state, captures,
                        {given.begin() + std::ssize(sequences), given.end()});
  });
}

Items scan_once(const Call& call, const Values& inputs) {
  const ScanAxes axes(call, inputs.size(), call.opset());
  const Values initial(inputs.begin(), inputs.begin() + axes.states());
  const Values results = scan_steps(call, initial, axes.by_time({inputs.begin() + axes.states(), inputs.end()}));
  Items outputs(results.begin(), results.begin() + axes.states());
  for (const Value output : axes.from_time({results.begin() + axes.states(), results.end()}))
    outputs.emplace_back(output);
  return outputs;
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
    {"If", 1, branch},
    {"Loop", kAnyCount, loop},
    {"Scan", kAnyCount, scan, "no sequence_lens"},
    {"SequenceMap", kAnyCount, sequence_map},
};

}  // namespace

OperatorSection control_flow_operators() { return {"Control flow", kOperators}; }

}  // namespace pumice::onnx
