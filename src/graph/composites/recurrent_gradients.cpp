// Backpropagation through time.
//
// Once the forward pass is known, each step's gradients are linear in those of its states. So the factors are computed
// for all steps at once, and the loop is left with a matmul and one product. The weights' gradients come after it.
#include "graph/composites/recurrent.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice {
namespace {

// The derivatives of all steps, as [steps, ..., batch, size].
struct StepDerivatives {
  Value by_recalled;  // of the new state, by each gate's product with the old one. The gates are the last axis but one
  Value by_inputs;    // the same by the inputs, which differs only in a GRU
  Value by_hidden;    // of the new hidden state by the old, apart from the matmul
  // An LSTM's first three gates act on its memory, and its last on `shown`, the hidden state before any projection.
  std::optional<Value> memory_by_memory = {};
  std::optional<Value> shown_by_memory = {};
  std::optional<Value> shown = {};
};

Value sigmoid_slope(Value result) { return result * (1 - result); }
Value tanh_slope(Value result) { return 1 - result * result; }

StepDerivatives differentiate_steps(const RecurrentLayer& layer, const RecurrentRun& run, Value hidden_before) {
  const auto if_live = [&](Value x, double otherwise) {
    return layer.is_live ? select(*layer.is_live, x, otherwise) : x;
  };
  const auto by_gate = [&](Values slopes) {
    for (Value& slope : slopes) slope = if_live(slope, 0);
    return stack(slopes, run.outputs.rank() - 1);
  };
  const Value zeros = broadcast_to(widen(scalar_like(run.outputs, 0)), run.outputs.shape());

  if (layer.cell == RecurrentLayer::Cell::kLstm) {
    const Values sums = split_evenly(run.saved[0], -1, 4);
    const LstmStep step = lstm_step({sums[0], sums[1], sums[2], sums[3]}, run.saved[1]);
    const auto [input, forget, candidate, output] = step.gates;
    const Value squashed = tanh(step.memory);
    const Value slopes = by_gate({candidate * sigmoid_slope(input), run.saved[1] * sigmoid_slope(forget),
                                  input * tanh_slope(candidate), squashed * sigmoid_slope(output)});
    return {slopes,
            slopes,
            if_live(zeros, 1),
            if_live(forget, 1),
            if_live(output * tanh_slope(squashed), 0),
            if_live(step.hidden, 0)};
  }
  if (layer.cell == RecurrentLayer::Cell::kGru) {
    const Values given = split_evenly(widen(run.saved[0]), -1, 3);
    const Values sums = split_evenly(run.saved[1], -1, 3);
    const Value hidden = widen(hidden_before);
    const auto recall = [&](Value reset) { return reset * sums[2]; };
    const auto [reset, update, candidate] =
        gru_step({given[0] + sums[0], given[1] + sums[1], given[2]}, hidden, recall).gates;
    const Value by_candidate = (1 - update) * tanh_slope(candidate);
    const Value by_reset = by_candidate * sums[2] * sigmoid_slope(reset);
    const Value by_update = (hidden - candidate) * sigmoid_slope(update);
    return {by_gate({by_reset, by_update, by_candidate * reset}), by_gate({by_reset, by_update, by_candidate}),
            if_live(update, 1)};
  }
  const Value hidden = widen(run.outputs);
  const Value slopes =
      by_gate({layer.cell == RecurrentLayer::Cell::kTanh ? tanh_slope(hidden) : cast(hidden > 0, hidden.dtype())});
  return {slopes, slopes, if_live(zeros, 1)};
}

// The hidden state that each live step starts from.
Value hidden_states_before(const RecurrentLayer& layer, Value initial, Value outputs) {
  const Value earlier = maximum(outputs.builder().iota(outputs.size(0)) - 1, 0);
  const auto shifted = [&](Value x) { return gather(x, earlier, 0, op::Gather::Bounds::kClamped); };
  Value continues = positions(outputs, 0) > 0;
  if (layer.is_live) continues = continues & shifted(*layer.is_live);
  return select(continues, shifted(outputs), initial);
}

// The gradient of the gates' sums, as [..., batch, gates * hidden].
Value through_gates(Value slopes, Value of_shown, std::optional<Value> of_memory, DType dtype) {
  const int gate_axis = slopes.rank() - 2;
  Value factor = unsqueeze(of_shown, {gate_axis});
  if (of_memory) factor = select(positions(slopes, gate_axis) < 3, unsqueeze(*of_memory, {gate_axis}), factor);
  return merge_axes(cast(slopes * factor, dtype), gate_axis, gate_axis + 2);
}

// [steps, ..., batch, N] -> [..., steps * batch, N]
Value as_rows(Value x) { return merge_axes(move_axis(x, 0, x.rank() - 3), x.rank() - 3, x.rank() - 1); }

}  // namespace

Value sum_outer_products(Value a, Value b) { return matmul(swap_axes(as_rows(a), -1, -2), as_rows(b)); }

RecurrentGradients layer_gradients(const RecurrentLayer& layer, const Values& initial, const RecurrentRun& run,
                                   Value of_outputs, const Values& of_last) {
  const DType narrow = layer.weights.dtype();
  const bool has_memory = initial.size() > 1;
  const Value hidden_before = hidden_states_before(layer, initial[0], run.outputs);
  const StepDerivatives derivatives = differentiate_steps(layer, run, hidden_before);
  const auto back_through = [&](Value gradient, Value weights) {
    return widen(matmul(cast(gradient, narrow), swap_axes(weights, -1, -2)));
  };

  // The weights are carried, though they never change. That copies them once, so that mat-vecs find K contiguous.
  enum Carried : uint8_t { kOfRecalled, kOfHidden, kWeights, kOfMemory, kProjection };
  enum Fixed : uint8_t { kOfOutputs, kByRecalled, kByHidden, kMemoryByMemory, kShownByMemory };
  const Shape sums_shape = joined(sizes_between(initial[0], 0, initial[0].rank() - 1), {layer.weights.size(-1)});
  Values carried{broadcast_to(scalar_like(layer.weights, 0), sums_shape), widen(of_last[0]), layer.weights};
  Values fixed{layer.is_live ? select(*layer.is_live, of_outputs, 0) : of_outputs, derivatives.by_recalled,
               derivatives.by_hidden};
  if (derivatives.memory_by_memory && derivatives.shown_by_memory) {
    carried.push_back(widen(of_last[1]));
    fixed.insert(fixed.end(), {*derivatives.memory_by_memory, *derivatives.shown_by_memory});
  }
  if (layer.projection) carried.push_back(*layer.projection);
  for (Value& by_step : fixed) by_step = reverse(by_step, 0);

  // It starts with the matmul that the later step has left undone, so that most of the rest is that one's epilogue.
  const auto retreat = [&](Value step, const Values& now, const Values& given) {
    const auto at = [&](Fixed which) { return widen(at_step(given[which], step)); };
    const Value of_hidden = back_through(now[kOfRecalled], now[kWeights]) + now[kOfHidden] + at(kOfOutputs);
    const Value of_shown = layer.projection ? back_through(of_hidden, now[kProjection]) : of_hidden;
    Values next = now;
    next[kOfHidden] = of_hidden * at(kByHidden);
    next.push_back(of_shown);
    std::optional<Value> of_memory;
    if (has_memory) {
      of_memory = now[kOfMemory] + of_shown * at(kShownByMemory);
      next[kOfMemory] = *of_memory * at(kMemoryByMemory);
      next.push_back(*of_memory);
    }
    if (layer.projection) next.push_back(of_hidden);
    next[kOfRecalled] = through_gates(at(kByRecalled), of_shown, of_memory, narrow);
    return next;
  };
  Builder& builder = of_outputs.builder();
  const Size& steps = of_outputs.size(0);
  const Values all = layer.unrolls ? run_over_time(builder, steps, carried, fixed, retreat)
                                   : repeat(builder, steps, carried, fixed, retreat);

  const auto collected = [&](size_t index) { return reverse(all[carried.size() + index], 0); };
  const std::optional<Value> of_memories = has_memory ? std::optional(collected(1)) : std::nullopt;
  const Value of_recalled = through_gates(derivatives.by_recalled, collected(0), of_memories, narrow);
  const Value of_bias = reduce(ScalarOp::kAdd, widen(as_rows(of_recalled)), {of_recalled.rank() - 3});
  RecurrentGradients gradients{.inputs = through_gates(derivatives.by_inputs, collected(0), of_memories, narrow),
                               .weights = swap_axes(sum_outer_products(of_recalled, hidden_before), -1, -2),
                               .bias = of_bias,
                               .projection = {},
                               .initial = {back_through(all[kOfRecalled], layer.weights) + all[kOfHidden]}};
  if (has_memory) gradients.initial.push_back(all[kOfMemory]);
  if (layer.projection && derivatives.shown)
    gradients.projection = sum_outer_products(cast(*derivatives.shown, narrow), cast(collected(2), narrow));
  return gradients;
}

}  // namespace pumice
