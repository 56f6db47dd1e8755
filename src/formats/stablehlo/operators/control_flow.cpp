// Calls, branches and loops.
#include <algorithm>

#include "base/check.hpp"
#include "formats/stablehlo/operator_table.hpp"
#include "formats/stablehlo/operators/sizes.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::stablehlo {
namespace {

// A loop that ends within this many iterations, whatever the inputs, is unrolled. Its work then fuses, and its indices
// are constants. A longer one would have too many kernels to compile.
constexpr int kMaxUnrolledIterations = 8;
// Trying to unroll lowers the body that many times, which multiplies with each level of nested loops.
constexpr int kMaxNestedTrials = 2;

std::optional<int64_t> known(Value scalar) {
  Builder& builder = scalar.builder();
  return builder.is_constant(scalar) ? std::optional(builder.require_constant(scalar)[0].integer()) : std::nullopt;
}

Values call_function(const OperationCall& call, std::string_view attribute) {
  const Scope& scope = call.scope();
  const FunctionDef& callee = call.function(call.word(attribute));
  if (const std::optional<Value> size = fold_size_division(call, callee)) return {*size};
  return Scope::call(scope.progress(), call.builder(), callee, call.parts(), scope.is_mapped());
}

// Runs the branch at `index`, or the last if there is no such branch. Each level of `if` halves the branches.
Values choose(const Scope& scope, std::span<const Region> branches, Value index) {
  const size_t last = branches.size() - 1;
  if (last == 0) return scope.run(branches[0], {});
  if (const std::optional<int64_t> chosen = known(index))
    return scope.run(branches[std::min<size_t>(*chosen, last)], {});
  const size_t half = branches.size() / 2;
  const auto split = static_cast<double>(half);
  Values operands;
  std::vector<Graph> regions;
  for (const bool is_low : {true, false}) {
    Enclosure inside(scope, branches, {}, {index});
    const Value position = inside.fixed()[0];
    Values results = is_low ? choose(inside.scope(), branches.first(half), position)
                            : choose(inside.scope(), branches.subspan(half), position - split);
    for (size_t i = 0; !is_low && i < std::min(results.size(), regions[0].results.size()); ++i) {
      const Shape& shape = regions[0].type(regions[0].results[i]).shape;
      // A branch that sizes choose may give a shape of its own. With exact sizes, only that branch is lowered.
      if (!assume_shape(results[i], shape))
        std::ranges::for_each(joined(shape, results[i].shape()), Builder::require_static);
      results[i] = conformed(results[i], shape);
    }
    operands = inside.operands();
    regions.push_back(std::move(inside).finish(results));
  }
  operands.insert(operands.begin(), index < split);
  return regions[0].results.empty() ? Values() : scope.builder().add(op::If{}, operands, std::move(regions));
}

Results choose_case(const OperationCall& call) {
  call.region(0);
  const std::span branches(call.operation().regions);
  const Value index = sole_scalar(call.parts(), DType::kI32);
  return choose(call.scope(), branches, select(index < 0, static_cast<double>(branches.size()), index));
}

Results choose_of_two(const OperationCall& call) {
  call.region(1);
  const Value index = cast(~sole_scalar(call.parts(), DType::kBool), DType::kI32);
  return choose(call.scope(), std::span(call.operation().regions).first(2), index);
}

Value goes_on(const OperationCall& loop, const Scope& scope, const Values& carried) {
  return sole_scalar(scope.run(loop.region(0), carried), DType::kBool);
}

Values iterate(const OperationCall& loop, const Scope& scope, const Values& carried) {
  Values next = scope.run(loop.region(1), carried);
  for (size_t i = 0; i < std::min(next.size(), carried.size()); ++i) next[i] = conformed(next[i], carried[i].shape());
  require<ModelError>(std::ranges::equal(next, carried, {}, &Value::type, &Value::type),
                      "the body must give values of the types that it takes");
  return next;
}

std::optional<Values> unrolled(const OperationCall& call) {
  int& trials = call.scope().progress().trials;
  if (trials == kMaxNestedTrials) return std::nullopt;
  ++trials;
  Values carried = call.parts();
  std::optional<int64_t> continues = known(goes_on(call, call.scope(), carried));
  for (int iterations = 0; continues == 1 && iterations < kMaxUnrolledIterations; ++iterations) {
    carried = iterate(call, call.scope(), carried);
    continues = known(goes_on(call, call.scope(), carried));
  }
  --trials;
  return continues == 0 ? std::optional(carried) : std::nullopt;
}

// Frameworks carry all that a loop reads, weights included. What an iteration leaves alone need not be carried.
std::vector<bool> find_changing(const OperationCall& call) {
  const Enclosure inside(call.scope(), call.operation().regions, call.parts());
  const Values next = iterate(call, inside.scope(), inside.own());
  std::vector<bool> changes(next.size());
  for (size_t i = 0; i < next.size(); ++i) changes[i] = next[i] != inside.own()[i];
  return changes;
}

Results loop(const OperationCall& call) {
  if (std::optional<Values> results = unrolled(call)) return std::move(*results);
  const Values initial = call.parts();
  const std::vector<bool> changes = find_changing(call);
  const auto those = [&](const Values& all, bool changing) {
    Values some;
    for (size_t i = 0; i < all.size(); ++i) {
      if (changes[i] == changing) some.push_back(all[i]);
    }
    return some;
  };
  // A graph's loop carries its condition first.
  const auto carried = [&](const Scope& scope, const Values& all) {
    Values values = those(all, true);
    values.insert(values.begin(), goes_on(call, scope, all));
    return values;
  };
  const auto merged = [&](const Values& changing, const Values& fixed) {
    Values all;
    for (size_t i = 0, taken = 0; i < changes.size(); ++i)
      all.push_back(changes[i] ? changing[++taken] : fixed[i - taken]);
    return all;
  };

  const Values fixed = those(initial, false);
  Enclosure inside(call.scope(), call.operation().regions, carried(call.scope(), initial), fixed);
  const Values next = carried(inside.scope(), iterate(call, inside.scope(), merged(inside.own(), inside.fixed())));
  const Values operands = inside.operands();
  return merged(call.builder().add(op::While{}, operands, {std::move(inside).finish(next)}), fixed);
}

// The region takes a slice of each input and the carried values, and gives slices of the outputs and the next values.
Results scan_slices(const OperationCall& call) {
  const auto input_count = static_cast<size_t>(call.integers("operandSegmentSizes", 2)[0]);
  const Values inputs = call.parts(0, input_count);
  const Values initial = call.parts(input_count);
  const auto axis = static_cast<int>(call.integer("dimension"));
  const Size steps = inputs.empty() ? call.integer("scan_dim_size") : inputs[0].size(axis);
  require<ModelError>(axis >= 0 && call.builder().assume_at_most(0, steps), "the dimension or its size is negative");
  const auto in_order = [&](Value x) { return call.integer("is_reverse", 0) != 0 ? reverse(x, 0) : x; };

  Values sequences;
  Values arguments;
  for (const Value input : inputs) {
    require<ModelError>(call.builder().assume_equal(input.size(axis), steps), "the inputs differ in length");
    const Value sequence = sequences.emplace_back(in_order(move_axis(input, axis, 0)));
    arguments.push_back(broadcast_to(scalar_like(input, 0), sizes_between(sequence, 1, sequence.rank())));
  }
  arguments.insert(arguments.end(), initial.begin(), initial.end());
  Enclosure inside(call.scope(), {&call.region(), 1}, arguments);
  Values given = inside.scope().run(call.region(), inside.own());
  require<ModelError>(given.size() >= initial.size(), "the region must give each carried value");
  std::ranges::rotate(given, given.end() - std::ssize(initial));  // `repeat` has the carried values first
  for (size_t i = 0; i < initial.size(); ++i) {
    given[i] = conformed(given[i], initial[i].shape());
    require<ModelError>(given[i].type() == initial[i].type(), "the region must give values of the types that it takes");
  }
  Values fixed = sequences;
  fixed.insert(fixed.end(), inside.operands().begin() + std::ssize(arguments), inside.operands().end());
  const Graph once = std::move(inside).finish(given);

  Values results = repeat(call.builder(), steps, initial, fixed, [&](Value step, const Values& carried, Values all) {
    for (size_t i = 0; i < sequences.size(); ++i) all[i] = gather(all[i], step, 0, op::Gather::Bounds::kClamped);
    all.insert(all.begin() + std::ssize(sequences), carried.begin(), carried.end());
    return inlined(step.builder(), once, all);
  });
  for (Value& output : std::span(results).subspan(initial.size())) output = move_axis(in_order(output), 0, axis);
  std::ranges::rotate(results, results.begin() + std::ssize(initial));
  return results;
}

constexpr int kCalls = Operator::kElementwise | Operator::kAnyShapes;

constexpr auto kOperators = std::to_array<Operator>({
    {"func.call", [](const OperationCall& call) -> Results { return call_function(call, "callee"); }, kCalls},
    {"composite", [](const OperationCall& call) -> Results { return call_function(call, "decomposition"); }, kCalls},
    {"map", [](const OperationCall& call) -> Results { return call.map(0, call.parts()); }},
    {"case", choose_case},
    {"if", choose_of_two},
    {"while", loop},
    {"chlo.scan", scan_slices},
});

}  // namespace

std::span<const Operator> control_flow_operators() { return kOperators; }

}  // namespace pumice::stablehlo
