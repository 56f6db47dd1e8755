// Recurrent layers: single steps, for which the caller multiplies by the weights, and whole layers with their
// gradients.
#pragma once

#include <array>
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

/// A layer with the usual activations. Any axes before those that are named here hold layers that run side by side.
struct RecurrentLayer {
  enum class Cell : uint8_t { kTanh, kRelu, kGru, kLstm };

  Cell cell = Cell::kTanh;
  Value weights;                         ///< Of the hidden state: [state, gates * hidden]
  Value bias;                            ///< That goes with those: [1, gates * hidden]
  std::optional<Value> projection = {};  ///< [hidden, state], by which an LSTM makes its hidden state smaller.
  /// bool [steps, ..., batch, 1]. Where it is false, the states stay and the output is zero.
  std::optional<Value> is_live = {};
  std::array<int, 4> gate_places = {0, 1, 2, 3};  ///< Where in the weights each of LstmGates or GruGates is.
  bool resets_product = true;                     ///< As in op::Recurrence.
  /// A few steps are unrolled. They may then fuse, but each compiles kernels of its own.
  bool unrolls = false;
};

struct RecurrentRun {
  Value outputs;  ///< [steps, ..., batch, state]
  Values last;    ///< The hidden state, and then an LSTM's memory.
  Values saved;   ///< What the gradients need: an LSTM's sums and memories, or a GRU's inputs and recalled sums.
};

/// `inputs`, [steps, ..., batch, gates * hidden], have been multiplied by their weights. An iteration is a matmul and
/// one elementwise kernel.
RecurrentRun run_layer(const RecurrentLayer& layer, Value inputs, const Values& initial, bool saves);

struct RecurrentGradients {
  Value inputs;
  Value weights;
  Value bias;
  std::optional<Value> projection;
  Values initial;
};

/// Backpropagation through time, for a layer with the default `gate_places` and `resets_product`, in which each
/// sequence's live steps are consecutive. Of the run, `last` is not read.
RecurrentGradients layer_gradients(const RecurrentLayer& layer, const Values& initial, const RecurrentRun& run,
                                   Value of_outputs, const Values& of_last);

/// The sum over all steps and the batch of the outer products of [steps, ..., batch, M] and [steps, ..., batch, N].
Value sum_outer_products(Value a, Value b);

/// What op::Recurrence gives for these operands, from other primitives.
Value recurrence_as_loop(const op::Recurrence& layer, const Values& operands);

}  // namespace pumice
