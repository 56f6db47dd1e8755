// Sequences and optionals, which exist only while importing.
#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

// Input `index` as a position below `end`, or else the last one.
int64_t position(const Call& call, size_t index, int64_t end) {
  const int64_t length = std::ssize(call.sequence(0));
  const int64_t given = call.has(index) ? call.constant_integer(index) : end - 1;
  require<ModelError>(given >= -length && given < end, "position {} is out of range for a sequence of {}", given,
                      length);
  return given < 0 ? given + length : given;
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
  require<UnsupportedError>(count <= kMaxUnrolledSteps, "the sequence has {} tensors; the most is {}", count,
                            kMaxUnrolledSteps);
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
