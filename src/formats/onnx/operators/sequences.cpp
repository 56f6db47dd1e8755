// Sequences and optionals while importing. Those that a run decides are in host_operators.cpp.
#include "formats/onnx/operators/sequences.hpp"

#include "base/check.hpp"
#include "formats/onnx/definitions.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/shapes.hpp"
#include "graph/source.hpp"

namespace pumice::onnx {

int64_t sequence_position(std::optional<int64_t> given, int64_t length, int64_t end) {
  const int64_t position = given.value_or(end - 1);
  require<ModelError>(position >= -length && position < end, "position {} is out of range for a sequence of {}",
                      position, length);
  return position < 0 ? position + length : position;
}

Literal declared_empty_column(const GraphDef& body, size_t output) {
  const auto declared = body.declared_outputs.find(output);
  require<UnsupportedError>(declared != body.declared_outputs.end(),
                            "there are no steps, and the body does not state the type of its output {}", output);
  Integers shape{0};
  for (const Dimension& size : declared->second.shape.value_or(std::vector<Dimension>()))
    shape.push_back(std::holds_alternative<int64_t>(size) ? std::get<int64_t>(size) : 0);
  return {declared->second.dtype, shape, {}};
}

ScanAxes::ScanAxes(const Attributes& scan, size_t inputs, int64_t opset)
    : scan_(scan),
      opset_(opset),
      states_(static_cast<int64_t>(inputs) - std::max<int64_t>(scan.integer("num_scan_inputs"), 0)) {
  require<ModelError>(states_ >= 0 && std::cmp_less(states_, inputs), "num_scan_inputs is {}, but there are {} inputs",
                      scan.integer("num_scan_inputs"), inputs);
}

// Each list defaults to zeros.
int64_t ScanAxes::entry(std::string_view name, size_t index) const {
  const Integers values = scan_.integers(name, Integers(index + 1, 0));
  require<ModelError>(index < values.size(), "{} has only {} values", name, values.size());
  return values[index];
}

std::vector<Value> ScanAxes::by_time(std::vector<Value> inputs) const {
  for (size_t i = 0; i < inputs.size(); ++i) {
    Value& x = inputs[i];
    x = move_axis(x, x.axis(entry("scan_input_axes", i)), 0);
    if (entry(opset_ < 9 ? "directions" : "scan_input_directions", i) != 0) x = reverse(x, 0);
    require<ModelError>(x.builder().assume_equal(x.size(0), inputs[0].size(0)), "the scanned inputs differ in length");
  }
  return inputs;
}

std::vector<Value> ScanAxes::from_time(std::vector<Value> outputs) const {
  for (size_t i = 0; i < outputs.size(); ++i) {
    Value& x = outputs[i];
    if (entry("scan_output_directions", i) != 0) x = reverse(x, 0);
    x = move_axis(x, 0, x.axis(entry("scan_output_axes", i)));
  }
  return outputs;
}

namespace {

// The host splits a tensor into more parts than this, each of which would be a node.
constexpr int64_t kMaxImportedLength = 4096;

int64_t position(const Call& call, size_t index, int64_t end) {
  return sequence_position(call.has(index) ? std::optional(call.constant_integer(index)) : std::nullopt,
                           std::ssize(call.sequence(0)), end);
}

Value sequence_at(const Call& call) { return call.sequence(0)[position(call, 1, std::ssize(call.sequence(0)))]; }

Items sequence_insert(const Call& call) {
  Sequence sequence = call.sequence(0);
  sequence.insert(sequence.begin() + position(call, 2, std::ssize(sequence) + 1), call[1]);
  return {sequence};
}

Items sequence_erase(const Call& call) {
  Sequence sequence = call.sequence(0);
  sequence.erase(sequence.begin() + position(call, 1, std::ssize(sequence)));
  return {sequence};
}

Items split_to_sequence(const Call& call) {
  const Value x = call[0];
  const int axis = call.axis(x, 0);
  if (call.has(1) && call[1].rank() > 0) return {split(x, axis, call.sizes(1))};
  const Size each = call.has(1) ? call.size(1) : 1;
  require<ModelError>(call.builder().assume_at_most(1, each), "the size of the parts is {}", each);
  const int64_t count = Builder::require_static(ceil_div(x.size(axis), each));
  if (count > kMaxImportedLength) throw NeedsHost{};
  Shape sizes(count, each);
  if (count > 0) sizes.back() = x.size(axis) - each * (count - 1);
  Sequence parts = split(x, axis, sizes);
  if (!call.has(1) && !call.flag("keepdims", true)) {
    for (Value& part : parts) part = squeeze(part, {axis});
  }
  return {parts};
}

Value concat_from_sequence(const Call& call) {
  const Sequence& parts = call.sequence(0);
  require<ModelError>(!parts.empty(), "the sequence is empty");
  if (!call.flag("new_axis")) return concat(parts, call.axis(parts[0], {}));
  return stack(parts, checked_axes({call.integer("axis")}, parts[0].rank() + 1)[0]);
}

constexpr Operator kOperators[] = {
    {"ConcatFromSequence", 1, concat_from_sequence},
    {"Optional", 1, [](const Call& call) { return Items{call.has(0) ? call.item(0) : Item()}; }},
    {"OptionalGetElement", 1, [](const Call& call) { return Items{call.item(0)}; }},
    {"OptionalHasElement", 1,
     [](const Call& call) { return call.builder().scalar(DType::kBool, call.has(0) ? 1 : 0); }},
    {"SequenceAt", 2, sequence_at},
    {"SequenceConstruct", kAnyCount, [](const Call& call) { return Items{call.tensors()}; }},
    {"SequenceEmpty", 0, [](const Call&) { return Items{Sequence()}; }},
    {"SequenceErase", 2, sequence_erase},
    {"SequenceInsert", 3, sequence_insert},
    {"SequenceLength", 1,
     [](const Call& call) { return call.builder().size_scalar(DType::kI64, std::ssize(call.sequence(0))); }},
    {"SplitToSequence", 2, split_to_sequence},
};

}  // namespace

OperatorSection sequence_operators() { return {"Sequences and optionals", kOperators}; }

}  // namespace pumice::onnx
