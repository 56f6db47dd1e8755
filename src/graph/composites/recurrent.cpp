// One step of a recurrent layer.
#include "graph/composites/recurrent.hpp"

namespace pumice {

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

}  // namespace pumice
