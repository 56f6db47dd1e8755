// The steps of a recurrent layer, and the loop over them.
#include "graph/composites/recurrent.hpp"

#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

constexpr int64_t kMaxUnrolledTime = 16;

// The next states, and then what the gradients need of this step.
Values advance_usual_cell(const RecurrentLayer& layer, Value input, const Values& state) {
  using enum RecurrentLayer::Cell;
  const DType narrow = layer.weights.dtype();
  const auto recalled = [&](Value hidden, int first_gate, int gates) {
    const Size size = state.back().size(-1);
    const op::Slice::Range columns{size * first_gate, size * gates, 1};
    const Value product = widen(matmul(cast(hidden, narrow), slice(layer.weights, -1, columns)));
    return product + widen(slice(layer.bias, -1, columns));
  };
  const auto [first, second, third, fourth] = layer.gate_places;
  if (layer.cell == kLstm) {
    const Value all = input + recalled(state[0], 0, 4);
    const Values sums = split_evenly(all, -1, 4);
    const LstmStep next = lstm_step({sums[first], sums[second], sums[third], sums[fourth]}, state[1]);
    const Value hidden = cast(next.hidden, narrow);
    return {layer.projection ? matmul(hidden, *layer.projection) : hidden, next.memory, all, state[1]};
  }
  if (layer.cell == kGru) {
    const int at_once = layer.resets_product ? 3 : 2;
    const Value all = recalled(state[0], 0, at_once);
    const Values given = split_evenly(input, -1, 3);
    const Values sums = split_evenly(all, -1, at_once);
    const Value hidden = widen(state[0]);
    const auto recall = [&](Value reset) {
      return layer.resets_product ? reset * sums[2] : recalled(reset * hidden, 2, 1);
    };
    const GruGates gates{given[first] + sums[first], given[second] + sums[second], given[2]};
    return {cast(gru_step(gates, hidden, recall).hidden, narrow), all};
  }
  const Value sum = input + recalled(state[0], 0, 1);
  return {cast(layer.cell == kTanh ? tanh(sum) : relu(sum), narrow)};
}

}  // namespace

LstmStep lstm_step(const LstmGates& sums, Value memory, const LstmOptions& options) {
  using Peepholes = LstmOptions::Peepholes;
  const auto gate = [&](Value sum, Value Peepholes::* weights, Value seen) {
    return options.activations.gate(options.peepholes ? sum + (*options.peepholes).*weights * seen : sum);
  };
  const Value input = gate(sums.input, &Peepholes::input, memory);
  const Value forget = options.couples_gates ? 1 - input : gate(sums.forget, &Peepholes::forget, memory);
  const Value candidate = options.activations.candidate(sums.candidate);
  memory = forget * memory + input * candidate;
  const Value output = gate(sums.output, &Peepholes::output, memory);
  return {output * options.activations.memory(memory), memory, {input, forget, candidate, output}};
}

GruStep gru_step(const GruGates& sums, Value hidden, const std::function<Value(Value)>& recall,
                 const CellActivations& activations) {
  const Value update = activations.gate(sums.update);
  const Value reset = activations.gate(sums.reset);
  const Value candidate = activations.candidate(sums.candidate + recall(reset));
  return {(1 - update) * candidate + update * hidden, {reset, update, candidate}};
}

Values run_over_time(Builder& builder, const Size& steps, Values state, const Values& fixed,
                     const std::function<Values(Value, const Values&, const Values&)>& advance) {
  if (!steps.is_constant() || steps.constant() > kMaxUnrolledTime) return repeat(builder, steps, state, fixed, advance);
  std::vector<Values> outputs;
  for (int64_t step = 0; step < steps.constant(); ++step) {
    const Values next = advance(index_scalar(builder, step), state, fixed);
    outputs.resize(next.size() - state.size());
    for (size_t i = 0; i < outputs.size(); ++i) outputs[i].push_back(next[state.size() + i]);
    state.assign(next.begin(), next.begin() + std::ssize(state));
  }
  for (const Values& by_time : outputs) state.push_back(stack(by_time, 0));
  return state;
}

Value at_step(Value sequence, Value step) {
  if (const auto* known = step.as<op::Constant>()) return take(sequence, 0, known->value[0].integer());
  return gather(sequence, step, 0, op::Gather::Bounds::kClamped);
}

RecurrentRun run_layer(const RecurrentLayer& layer, Value inputs, const Values& initial, bool saves) {
  Values state = initial;
  if (state.size() > 1) state[1] = widen(state[1]);
  const auto states = std::ssize(state);
  Values fixed{inputs, layer.weights, layer.bias};
  if (layer.projection) fixed.push_back(*layer.projection);
  if (layer.is_live) fixed.push_back(*layer.is_live);

  const auto advance = [&](Value step, const Values& now, const Values& given) {
    RecurrentLayer inner = layer;
    inner.weights = given[1];
    inner.bias = given[2];
    if (layer.projection) inner.projection = given[3];
    Values next = advance_usual_cell(inner, widen(at_step(given[0], step)), now);
    if (!saves) next.erase(next.begin() + states, next.end());
    next.push_back(next[0]);
    if (layer.is_live) {
      const Value is_live = at_step(given.back(), step);
      for (size_t i = 0; i < now.size(); ++i) next[i] = select(is_live, next[i], now[i]);
      next.back() = select(is_live, next.back(), 0);
    }
    return next;
  };
  const Size& steps = inputs.size(0);
  const Values all = layer.unrolls ? run_over_time(inputs.builder(), steps, state, fixed, advance)
                                   : repeat(inputs.builder(), steps, state, fixed, advance);
  RecurrentRun run{all.back(), {all.begin(), all.begin() + states}, {all.begin() + states, all.end() - 1}};
  if (saves && layer.cell == RecurrentLayer::Cell::kGru) run.saved.insert(run.saved.begin(), inputs);
  return run;
}

Value recurrence_as_loop(const op::Recurrence& recurrence, const Values& operands) {
  const Value initial = operands[3];
  if (operands[0].size(0) == 0) return initial;
  RecurrentLayer layer{
      .weights = operands[1], .bias = operands[2], .resets_product = recurrence.resets_product, .unrolls = true};
  if (recurrence.gates == op::Recurrence::kLstm) {
    layer.cell = RecurrentLayer::Cell::kLstm;
    layer.gate_places = {0, 2, 3, 1};
  } else if (recurrence.gates == op::Recurrence::kGru) {
    layer.cell = RecurrentLayer::Cell::kGru;
    layer.gate_places = {1, 0, 2};
  }
  if (operands.size() > 4) layer.is_live = unsqueeze(operands[4], {2});
  Values state;
  for (int64_t i = 0; i < recurrence.states(); ++i) state.push_back(take(initial, 0, i));
  const RecurrentRun run = run_layer(layer, operands[0], state, false);
  Values parts{run.outputs};
  for (const Value last : run.last) parts.push_back(unsqueeze(last, {0}));
  return concat(parts, 0);
}

}  // namespace pumice
