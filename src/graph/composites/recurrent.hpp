// The steps of a recurrent layer. The caller multiplies by the weights, since each framework lays them out its own way.
#pragma once

#include <functional>
#include <optional>

#include "graph/composites/loops.hpp"
#include "graph/composites/math.hpp"

namespace pumice {

struct CellActivations {
  std::function<Value(Value)> gate = sigmoid;
  std::function<Value(Value)> candidate = [](Value x) { return tanh(x); };
  std::function<Value(Value)> memory = candidate;  ///< What an LSTM applies to the memory on its way out.
};

/// Each is [batch, hidden].
struct LstmGates {
  Value input;
  Value forget;
  Value candidate;
  Value output;
};

struct LstmOptions {
  struct Peepholes {
    Value input;
    Value forget;
    Value output;
  };
  CellActivations activations = {};
  std::optional<Peepholes> peepholes = {};  ///< Weights by which the gates see the memory.
  bool couples_gates = false;               ///< The forget gate is one minus the input gate.
};

struct LstmStep {
  Value hidden;
  Value memory;
  LstmGates gates;  ///< After their activations.
};

/// `sums` has the step's input and the hidden state, each times its weights, and the biases.
LstmStep lstm_step(const LstmGates& sums, Value memory, const LstmOptions& options = {});

struct GruGates {
  Value reset;
  Value update;
  Value candidate;
};

struct GruStep {
  Value hidden;
  GruGates gates;  ///< After their activations.
};

/// `sums` is as for an LSTM, but its candidate lacks the hidden state's part. `recall` gives that part from the reset
/// gate, which some layers apply before the matmul and others after it.
GruStep gru_step(const GruGates& sums, Value hidden, const std::function<Value(Value reset)>& recall,
                 const CellActivations& activations = {});

/// As `repeat`, but a few steps are unrolled, so that they can fuse. There must be one at least, if that is a constant.
Values run_over_time(Builder& builder, const Size& steps, Values state, const Values& fixed,
                     const std::function<Values(Value step, const Values& state, const Values& fixed)>& advance);

/// The entry of a sequence for a step of `run_over_time`.
Value at_step(Value sequence, Value step);

/// What op::Recurrence gives for these operands, from other primitives.
Value recurrence_as_loop(const op::Recurrence& layer, const Values& operands);

}  // namespace pumice
