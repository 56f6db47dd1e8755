// The operators that a script runs on the host: control flow, sequences and optionals. Tensors stay on the device.
#include <algorithm>

#include "base/check.hpp"
#include "formats/onnx/operators/sequences.hpp"
#include "formats/onnx/script.hpp"
#include "graph/composites/loops.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

using Tensors = std::vector<ScriptTensor>;

bool has(const HostCall& call, size_t index) { return index < call.inputs.size() && call.inputs[index].index() != 0; }

const Datum& input(const HostCall& call, size_t index) {
  require<ModelError>(has(call, index), "input {} is missing", index);
  return call.inputs[index];
}

const ScriptTensor& as_tensor(const Datum& datum) {
  require<ModelError>(std::holds_alternative<ScriptTensor>(datum),
                      "a sequence or an empty optional is used as a tensor");
  return std::get<ScriptTensor>(datum);
}

const Tensors& sequence(const HostCall& call, size_t index = 0) {
  require<ModelError>(std::holds_alternative<Tensors>(input(call, index)), "input {} must be a sequence", index);
  return std::get<Tensors>(call.inputs[index]);
}

ScriptTensor integer(int64_t value, DType dtype = DType::kI64) { return Literal(Scalar::of_integer(dtype, value)); }

int64_t read_integer(const HostCall& call, const Datum& datum) {
  const Literal value = call.host.read(as_tensor(datum));
  require<ModelError>(value.size() == 1 && !is_float(value.dtype()), "{}{} is used as one integer or bool",
                      value.dtype(), to_string(value.shape()));
  return value[0].integer();
}

// `build` must be the same each time for one job, and outlives the call.
Tensors compute(const HostCall& call, const std::string& job, const Tensors& inputs, const BuildGraph& build) {
  std::shared_ptr<LazySubgraph>& subgraph = call.subgraphs[job];
  if (!subgraph) subgraph = call.host.make_subgraph(build);
  return subgraph->run(inputs);
}

// Two at a time, so that one subgraph serves any number of parts.
ScriptTensor joined(const HostCall& call, const std::string& job, std::span<const ScriptTensor> parts, int axis,
                    bool is_new_axis) {
  if (parts.size() > 1) {
    const Tensors halves{joined(call, job, parts.first(parts.size() / 2), axis, is_new_axis),
                         joined(call, job, parts.subspan(parts.size() / 2), axis, is_new_axis)};
    return compute(call, job, halves, [axis](Builder&, const Values& x) { return Values{concat(x, axis)}; })[0];
  }
  if (!is_new_axis) return parts[0];
  return compute(call, job + ", new axis", {parts[0]}, [axis](Builder&, const Values& x) {
    return Values{unsqueeze(x[0], {axis < 0 ? axis + x[0].rank() + 1 : axis})};
  })[0];
}

// The slice at a position of the first axis.
ScriptTensor slice_at(const HostCall& call, const std::string& job, const ScriptTensor& x, int64_t position) {
  return compute(call, job, {x, integer(position, DType::kI32)},
                 [](Builder&, const Values& given) { return Values{gather(given[0], given[1], 0)}; })[0];
}

// What the steps of a body give beyond the values that it carries.
class Columns {
 public:
  Columns(const HostCall& call, size_t kept) : call_(call), body_(call.graph("body")), kept_(kept) {
    require<ModelError>(body_.outputs.size() >= kept, "the body gives {} values, but must give {} at least",
                        body_.outputs.size(), kept);
    columns_.resize(body_.outputs.size() - kept);
  }

  // Gives the carried values.
  Data run_step(Data inputs) {
    Data outputs = call_.run_graph("body", std::move(inputs));
    for (size_t i = 0; i < columns_.size(); ++i) columns_[i].push_back(as_tensor(outputs[kept_ + i]));
    outputs.resize(kept_);
    return outputs;
  }

  Data as_sequences() const { return {columns_.begin(), columns_.end()}; }

  // With no step to tell the sizes of the columns, only importing the node can.
  std::optional<Data> results_if_empty() const {
    return !columns_.empty() && columns_[0].empty() ? call_.run_imported() : std::nullopt;
  }

  Tensors stacked() const {
    Tensors tensors;
    for (const Tensors& column : columns_) {
      const size_t index = tensors.size();
      tensors.push_back(column.empty() ? declared_empty_column(body_, kept_ + index)
                                       : joined(call_, fmt::format("stack {}", index), column, 0, true));
    }
    return tensors;
  }

 private:
  const HostCall& call_;
  const GraphDef& body_;
  size_t kept_;
  std::vector<Tensors> columns_;
};

Data followed_by(Data data, const Tensors& more) {
  data.insert(data.end(), more.begin(), more.end());
  return data;
}

Data branch(const HostCall& call) {
  return call.run_graph(read_integer(call, input(call, 0)) != 0 ? "then_branch" : "else_branch", {});
}

Data loop(const HostCall& call) {
  require<UnsupportedError>(has(call, 0) || has(call, 1),
                            "the loop has neither a trip count nor a condition, so it never ends");
  const int64_t limit = has(call, 0) ? read_integer(call, call.inputs[0]) : INT64_MAX;
  Data state = call.inputs;  // the condition, and what is carried
  state.resize(std::max<size_t>(state.size(), 2));
  state.erase(state.begin());
  Columns columns(call, state.size());
  for (int64_t step = 0; step < limit && (!has(call, 1) || read_integer(call, state[0]) != 0); ++step) {
    state[0] = integer(1, DType::kBool);
    state.insert(state.begin(), integer(step));
    state = columns.run_step(std::move(state));
  }
  if (std::optional<Data> results = columns.results_if_empty()) return std::move(*results);
  return followed_by({state.begin() + 1, state.end()}, columns.stacked());
}

Data scan(const HostCall& call) {
  require<UnsupportedError>(call.opset >= 9, "before opset 9, no size in a scan may depend on data");
  const ScanAxes axes(call, call.inputs.size(), call.opset);
  Tensors sequences;
  for (const Datum& x : std::span(call.inputs).subspan(axes.states())) sequences.push_back(as_tensor(x));
  sequences = compute(call, "by time", sequences, [axes](Builder&, const Values& x) { return axes.by_time(x); });

  Data state(call.inputs.begin(), call.inputs.begin() + axes.states());
  Columns columns(call, state.size());
  for (int64_t step = 0; step < call.host.shape(sequences[0])[0]; ++step) {
    for (const ScriptTensor& x : sequences)
      state.emplace_back(slice_at(call, fmt::format("input {}", state.size()), x, step));
    state = columns.run_step(std::move(state));
  }
  if (std::optional<Data> results = columns.results_if_empty()) return std::move(*results);
  return followed_by(state, compute(call, "from time", columns.stacked(),
                                    [axes](Builder&, const Values& x) { return axes.from_time(x); }));
}

Data sequence_map(const HostCall& call) {
  Columns columns(call, 0);
  const size_t length = sequence(call).size();
  for (size_t index = 0; index < length; ++index) {
    Data inputs;
    for (const Datum& given : call.inputs) {
      const auto* items = std::get_if<Tensors>(&given);
      require<ModelError>(!items || items->size() == length, "the sequences differ in length");
      inputs.push_back(items ? (*items)[index] : given);
    }
    columns.run_step(std::move(inputs));
  }
  return columns.as_sequences();
}

int64_t position(const HostCall& call, size_t index, int64_t beyond = 0) {
  const int64_t length = std::ssize(sequence(call));
  return sequence_position(has(call, index) ? std::optional(read_integer(call, call.inputs[index])) : std::nullopt,
                           length, length + beyond);
}

Data sequence_insert(const HostCall& call) {
  Tensors items = sequence(call);
  items.insert(items.begin() + position(call, 2, 1), as_tensor(input(call, 1)));
  return {std::move(items)};
}

Data sequence_erase(const HostCall& call) {
  Tensors items = sequence(call);
  items.erase(items.begin() + position(call, 1));
  return {std::move(items)};
}

Data sequence_construct(const HostCall& call) {
  Tensors items;
  for (const Datum& item : call.inputs) items.push_back(as_tensor(item));
  return {std::move(items)};
}

int checked_axis(int64_t axis, int64_t rank) {
  require<ModelError>(axis >= -rank && axis < rank, "axis {} is out of range for rank {}", axis, rank);
  return static_cast<int>(axis);
}

Data split_to_sequence(const HostCall& call) {
  const ScriptTensor& x = as_tensor(input(call, 0));
  const Integers shape = call.host.shape(x);
  const int axis = checked_axis(call.integer("axis", 0), std::ssize(shape));
  const int64_t extent = shape[axis < 0 ? axis + shape.size() : axis];
  const Literal split = call.host.read(has(call, 1) ? as_tensor(call.inputs[1]) : integer(1));
  const Integers sizes = split.integers();
  const bool is_even = split.shape().empty();
  const bool drops_axis = !has(call, 1) && !call.flag("keepdims", true);
  const auto cut = [axis, drops_axis](Builder& builder, const Values& given) {
    const Value places = builder.iota(builder.require_sizes(given[2])[0]) + given[1];
    return Values{gather(given[0], drops_axis ? given[1] : places, axis)};
  };
  Tensors parts;
  int64_t start = 0;
  while (is_even ? start < extent : parts.size() < sizes.size()) {
    const int64_t size = is_even ? std::min(sizes[0], extent - start) : sizes[parts.size()];
    require<ModelError>(size >= (is_even ? 1 : 0) && size <= extent - start, "a size of {} cannot be split into {}",
                        extent, to_string(sizes));
    parts.push_back(compute(call, "part", {x, integer(start, DType::kI32), integer(size)}, cut)[0]);
    start += size;
  }
  require<ModelError>(start == extent, "a size of {} cannot be split into {}", extent, to_string(sizes));
  return {std::move(parts)};
}

Data concat_from_sequence(const HostCall& call) {
  const Tensors& parts = sequence(call);
  require<ModelError>(!parts.empty(), "the sequence is empty");
  const bool is_new_axis = call.flag("new_axis");
  const int axis = checked_axis(call.integer("axis"), std::ssize(call.host.shape(parts[0])) + (is_new_axis ? 1 : 0));
  return {joined(call, "join", parts, axis, is_new_axis)};
}

struct HostOperator {
  std::string_view name;
  Data (*run)(const HostCall&);
};

constexpr HostOperator kOperators[] = {
    {"ConcatFromSequence", concat_from_sequence},
    {"Identity", [](const HostCall& call) { return call.inputs; }},
    {"If", branch},
    {"Loop", loop},
    {"Optional", [](const HostCall& call) { return Data{has(call, 0) ? call.inputs[0] : Datum()}; }},
    {"OptionalGetElement", [](const HostCall& call) { return Data{input(call, 0)}; }},
    {"OptionalHasElement", [](const HostCall& call) { return Data{integer(has(call, 0) ? 1 : 0, DType::kBool)}; }},
    {"Scan", scan},
    {"SequenceAt", [](const HostCall& call) { return Data{sequence(call)[position(call, 1)]}; }},
    {"SequenceConstruct", sequence_construct},
    {"SequenceEmpty", [](const HostCall&) { return Data{Tensors()}; }},
    {"SequenceErase", sequence_erase},
    {"SequenceInsert", sequence_insert},
    {"SequenceLength", [](const HostCall& call) { return Data{integer(std::ssize(sequence(call)))}; }},
    {"SequenceMap", sequence_map},
    {"SplitToSequence", split_to_sequence},
};

}  // namespace

Data run_on_host(const std::string& operator_name, const HostCall& call) {
  const auto* found = std::ranges::find(kOperators, operator_name, &HostOperator::name);
  if (found != std::end(kOperators)) return found->run(call);
  for (const Datum& given : call.inputs)
    require<ModelError>(!std::holds_alternative<Tensors>(given), "an input is a sequence, but must be a tensor");
  fail<UnsupportedError>("a size or axis depends on data that is computed at run time");
}

}  // namespace pumice::onnx
