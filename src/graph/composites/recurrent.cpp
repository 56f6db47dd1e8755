// The steps of a recurrent layer.
#include "graph/composites/recurrent.hpp"

#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

constexpr int64_t kMaxUnrolledTime = 16;

Values advance_usual_cell(const op::Recurrence& layer, Value input, const Values& state, Value weights, Value bias) {
  const auto recalled = [&](Value hidden, int first_gate, int gates) {
    const op::Slice::Range columns{weights.size(0) * first_gate, weights.size(0) * gates, 1};
    return matmul(hidden, slice(weights, 1, columns)) + slice(bias, 0, columns);
  };
  if (layer.gates == op::Recurrence::kElman) return {tanh(input + recalled(state[0], 0, 1))};
  if (layer.gates == op::Recurrence::kLstm) {
    const Values sums = split_evenly(input + recalled(state[0], 0, 4), 1, 4);
    const LstmStep next = lstm_step({sums[0], sums[2], sums[3], sums[1]}, state[1]);
    return {next.hidden, next.memory};
  }
  const int at_once = layer.resets_product ? 3 : 2;
  const Values given = split_evenly(input, 1, 3);
  const Values sums = split_evenly(recalled(state[0], 0, at_once), 1, at_once);
  const auto recall = [&](Value reset) {
    return layer.resets_product ? reset * sums[2] : recalled(reset * state[0], 2, 1);
  };
  return {gru_step({given[1] + sums[1], given[0] + sums[0], given[2]}, state[0], recall).hidden};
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

Value recurrence_as_loop(const op::Recurrence& layer, const Values& operands) {
  const Value initial = operands[3];
  const Size& steps = operands[0].size(0);
  if (steps == 0) return initial;
  Values state;
  for (int64_t i = 0; i < layer.states(); ++i) state.push_back(take(initial, 0, i));
  Values fixed = operands;
  fixed.erase(fixed.begin() + 3);
  const auto advance = [&](Value step, const Values& now, const Values& given) {
    Values next = advance_usual_cell(layer, at_step(given[0], step), now, given[1], given[2]);
    next.push_back(next[0]);
    if (given.size() > 3) {
      const Value is_live = unsqueeze(at_step(given[3], step), {1});
      for (size_t i = 0; i < now.size(); ++i) next[i] = select(is_live, next[i], now[i]);
      next.back() = select(is_live, next.back(), 0);
    }
    return next;
  };
  state = run_over_time(initial.builder(), steps, state, fixed, advance);
  Values parts{state.back()};
  for (int64_t i = 0; i < layer.states(); ++i) parts.push_back(unsqueeze(state[i], {0}));
  return concat(parts, 0);
}

}  // namespace pumice
