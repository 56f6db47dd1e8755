// Recurrent layers.
#include <algorithm>
#include <cctype>
#include <ranges>

#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "formats/onnx/operators/quantization.hpp"
#include "graph/composites/loops.hpp"
#include "graph/composites/math.hpp"
#include "graph/composites/quantization.hpp"
#include "graph/composites/recurrent.hpp"
#include "graph/composites/shapes.hpp"

namespace pumice::onnx {
namespace {

// Up to this many weights of the hidden state, about what one core's cache holds, a layer is one primitive.
constexpr int64_t kMostWeightsOfSmallLayer = int64_t{1} << 18;

struct Activation {
  std::string_view name;
  Value (*apply)(Value x, double alpha, double beta);
  // The defaults, for those that take them.
  std::optional<double> alpha = {};
  std::optional<double> beta = {};
};

constexpr Activation kActivations[] = {
    {"affine", [](Value x, double alpha, double beta) { return x * alpha + beta; }, 1, 0},
    {"elu", [](Value x, double alpha, double) { return elu(x, alpha); }, 1},
    {"hardsigmoid", hard_sigmoid, 0.2, 0.5},
    {"leakyrelu", [](Value x, double alpha, double) { return leaky_relu(x, alpha); }, 0.01},
    {"relu", [](Value x, double, double) { return relu(x); }},
    {"scaledtanh", [](Value x, double alpha, double beta) { return tanh(x * beta) * alpha; }, 1, 1},
    {"sigmoid", [](Value x, double, double) { return sigmoid(x); }},
    {"softplus", [](Value x, double, double) { return softplus(x); }},
    {"softsign", [](Value x, double, double) { return x / (1 + abs(x)); }},
    {"tanh", [](Value x, double, double) { return tanh(x); }},
    {"thresholdedrelu", [](Value x, double alpha, double) { return select(x > alpha, x, 0); }, 1},
};

// Each activation takes the next alpha and beta, if it has a use for them.
std::vector<Activation> activations(const Call& call, const std::vector<std::string>& defaults) {
  const std::vector<double> alphas = call.reals("activation_alpha", std::vector<double>());
  const std::vector<double> betas = call.reals("activation_beta", std::vector<double>());
  auto alpha = alphas.begin();
  auto beta = betas.begin();
  std::vector<Activation> chosen;
  for (std::string name : call.texts("activations", defaults)) {
    for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    const auto* found = std::ranges::find(kActivations, name, &Activation::name);
    require<UnsupportedError>(found != std::end(kActivations), "the activation {:?} is not supported", name);
    Activation& activation = chosen.emplace_back(*found);
    if (activation.alpha && alpha != alphas.end()) activation.alpha = *alpha++;
    if (activation.beta && beta != betas.end()) activation.beta = *beta++;
  }
  require<ModelError>(chosen.size() >= defaults.size(), "there are {} activations, but must be {}", chosen.size(),
                      defaults.size());
  return chosen;
}

// One direction of a layer.
struct Cell {
  const Call& call;
  Value weights;  // of the hidden state, as [hidden, gates * hidden]
  Value bias;     // that goes with them
  Value peepholes;
  std::span<const Activation> activations;

  Value activate(size_t index, Value x, bool is_clipped = true) const {
    if (is_clipped && call.attribute("clip")) x = clamp(x, -call.real("clip"), call.real("clip"));
    const Activation& activation = activations[index];
    return activation.apply(x, activation.alpha.value_or(0), activation.beta.value_or(0));
  }

  CellActivations by_role() const {
    return {[this](Value x) { return activate(0, x); }, [this](Value x) { return activate(1, x); },
            [this](Value x) { return activate(2, x, false); }};
  }
};

// The hidden state, and then an LSTM's memory.
using CellState = std::vector<Value>;

// In these three, `input` is the step's input times its weights, with its bias.

CellState advance_rnn(const Cell& cell, Value input, const CellState& state) {
  return {cell.activate(0, input + matmul(state[0], cell.weights) + cell.bias)};
}

// ONNX orders the gates as update, reset, candidate.
CellState advance_gru(const Cell& cell, Value input, const CellState& state) {
  const std::vector<Value> given = split_evenly(input, 1, 3);
  const int64_t at_once = cell.call.flag("linear_before_reset") ? 3 : 2;
  const op::Slice::Range columns{0, cell.weights.size(0) * at_once, 1};
  const std::vector<Value> recalled =
      split_evenly(matmul(state[0], slice(cell.weights, 1, columns)) + slice(cell.bias, 0, columns), 1, at_once);
  const auto recall = [&](Value reset) {
    if (at_once == 3) return reset * recalled[2];
    return matmul(reset * state[0], split_evenly(cell.weights, 1, 3)[2]) + split_evenly(cell.bias, 0, 3)[2];
  };
  return {
      gru_step({given[1] + recalled[1], given[0] + recalled[0], given[2]}, state[0], recall, cell.by_role()).hidden};
}

// ONNX orders the gates as input, output, forget, candidate, and the peepholes likewise.
CellState advance_lstm(const Cell& cell, Value input, const CellState& state) {
  const std::vector<Value> sums = split_evenly(input + matmul(state[0], cell.weights) + cell.bias, 1, 4);
  LstmOptions options{.activations = cell.by_role(), .couples_gates = cell.call.flag("input_forget")};
  if (cell.call.has(7)) {
    const std::vector<Value> peepholes = split_evenly(cell.peepholes, 0, 3);
    options.peepholes = {peepholes[0], peepholes[2], peepholes[1]};
  }
  const LstmStep next = lstm_step({sums[0], sums[2], sums[3], sums[1]}, state[1], options);
  return {next.hidden, next.memory};
}

struct Layer {
  CellState (*step)(const Cell&, Value, const CellState&);
  int64_t gates;
  size_t states;
  std::vector<std::string> activations;
};

// With layout=1, the batch comes before the time or the direction.
Value time_major(const Call& call, size_t index) {
  return call.flag("layout") ? swap_axes(call.ranked(index, 3), 0, 1) : call.ranked(index, 3);
}

// Whether op::Recurrence can stand for one direction of the layer, whose hidden state has these weights.
bool is_small_and_usual(const Call& call, const Layer& layer, std::span<const Activation> activations, Value weights) {
  const auto names = activations.first(layer.activations.size()) | std::views::transform(&Activation::name);
  const bool has_usual_step = layer.step == advance_rnn || layer.step == advance_gru || layer.step == advance_lstm;
  return has_usual_step && weights.dtype() == DType::kF32 && std::ranges::equal(names, layer.activations) &&
         !call.attribute("clip") && !call.flag("input_forget") && !call.has(7) && is_static(weights.shape()) &&
         is_at_most(element_count(weights.shape()), kMostWeightsOfSmallLayer);
}

// The last state, and then the hidden state at every time, from op::Recurrence.
Values run_small_layer(const op::Recurrence& layer, Value inputs, Value weights, Value bias, const CellState& state,
                       std::optional<Value> is_live) {
  Builder& builder = inputs.builder();
  // The weights are a transposed view, which would be copied in every call.
  if (builder.is_constant(weights)) weights = builder.constant(builder.require_constant(weights));
  Values operands{inputs, weights, bias, stack(state, 0)};
  if (is_live) operands.push_back(broadcast_to(*is_live, sizes_between(inputs, 0, 2)));
  const Value all = builder.add(layer, operands);
  Values results;
  for (int64_t i = 0; i < layer.states(); ++i)
    results.push_back(squeeze(slice(all, 0, {inputs.size(0) + i, 1, 1}), {0}));
  results.push_back(slice(all, 0, {0, inputs.size(0), 1}));
  return results;
}

// The last state, and then the hidden state at every time.
std::vector<Value> run_direction(const Call& call, const Layer& layer, int64_t direction, bool is_reversed,
                                 std::span<const Activation> activations) {
  const Value x = time_major(call, 0);
  const Size& steps = x.size(0);
  const auto weights = [&](size_t index) { return swap_axes(take(call.ranked(index, 3), 0, direction), 0, 1); };
  const Size hidden = call[2].size(-1);
  require<ModelError>(call[2].size(1) == layer.gates * hidden && call[1].size(1) == layer.gates * hidden,
                      "the weights {} and {} do not suit {} gates", call[1].type(), call[2].type(), layer.gates);
  const Value zero = scalar_like(x, 0);
  const std::vector<Value> biases = split_evenly(
      call.has(3) ? take(call.ranked(3, 2), 0, direction) : broadcast_to(zero, {2 * layer.gates * hidden}), 0, 2);
  const auto directed = [&](Value by_time) { return is_reversed ? reverse(by_time, 0) : by_time; };
  const Values fixed{directed(matmul(x, weights(1)) + biases[0]), weights(2), biases[1],
                     call.has(7) ? take(call.ranked(7, 2), 0, direction) : zero,
                     call.has(4) ? unsqueeze(cast(call.ranked(4, 1), DType::kI32), {1}) : zero};

  CellState state;
  for (size_t index = 5; index < 5 + layer.states; ++index) {
    state.push_back(
        broadcast_to(call.has(index) ? take(time_major(call, index), 0, direction) : zero, {x.size(1), hidden}));
  }
  // Gives the next state, and then the step's output.
  const auto advance = [&](Value step, const CellState& now, const Values& given) {
    const Cell cell{call, given[1], given[2], given[3], activations};
    CellState next = layer.step(cell, at_step(given[0], step), now);
    next.push_back(next[0]);
    if (call.has(4)) {  // Beyond the end of a sequence, its state stays and its output is zero.
      const Value is_live = given[4] > (is_reversed ? index_scalar(step.builder(), steps - 1) - step : step);
      for (size_t i = 0; i < now.size(); ++i) next[i] = select(is_live, next[i], now[i]);
      next.back() = select(is_live, next.back(), 0);
    }
    return next;
  };
  if (steps == 0) {
    state.push_back(broadcast_to(zero, {0, x.size(1), hidden}));
  } else if (is_small_and_usual(call, layer, activations, fixed[1])) {
    const Value time = directed(unsqueeze(call.builder().iota(steps), {1}));
    state = run_small_layer({static_cast<int>(layer.gates), call.flag("linear_before_reset")}, fixed[0], fixed[1],
                            fixed[2], state, call.has(4) ? std::optional(time < flat(fixed[4])) : std::nullopt);
  } else {
    state = run_over_time(call.builder(), steps, state, fixed, advance);
  }
  state.back() = directed(state.back());
  return state;
}

Items recurrent(const Call& call, const Layer& layer) {
  require_float(call[0]);
  const std::string_view directions = call.choice("direction", {"forward", "reverse", "bidirectional"});
  const int64_t count = directions == "bidirectional" ? 2 : 1;
  std::vector<std::string> defaults = layer.activations;
  if (count == 2) defaults.insert(defaults.end(), layer.activations.begin(), layer.activations.end());
  const std::vector<Activation> chosen = activations(call, defaults);

  std::vector<std::vector<Value>> parts(1 + layer.states);
  for (int64_t direction = 0; direction < count; ++direction) {
    const auto own = std::span(chosen).subspan(direction * layer.activations.size());
    const std::vector<Value> results =
        run_direction(call, layer, direction, direction == 1 || directions == "reverse", own);
    for (size_t i = 0; i < parts.size(); ++i) parts[(i + 1) % parts.size()].push_back(results[i]);
  }
  Items results;
  for (const std::vector<Value>& part : parts) {
    const Value both = stack(part, results.empty() ? 1 : 0);
    results.emplace_back(call.flag("layout") ? move_axis(both, -2, 0) : both);
  }
  return results;
}

Value rounded_to_bytes(Value x) {
  const auto [bytes, scale, zero_point] = quantize_dynamically(x);
  return (cast(bytes, x.dtype()) - cast(zero_point, x.dtype())) * scale;
}

// An LSTM whose weights are bytes, transposed, with scales and zero points as inputs 8 to 11. ONNX Runtime rounds what
// it multiplies by them to bytes too: the whole input at once, and the hidden state in each step.
Items dynamic_quantize_lstm(const Call& call) {
  const auto weights = [&](size_t index, size_t scale) {
    const auto per_column = [&](Value x) { return reshape(x, {x.size(0), 1, x.rank() > 1 ? x.size(1) : 1}); };
    const std::vector<int64_t> block{1, kWholeAxis, call[scale].rank() > 1 ? 1 : kWholeAxis};
    const Value zero_points = per_column(call[scale + 1]);
    return swap_axes(dequantize(call.ranked(index, 3), per_column(call[scale]), zero_points, block, DType::kF32), 1, 2);
  };
  Items inputs = call.items();
  inputs.resize(8);
  inputs[0] = rounded_to_bytes(call[0]);
  inputs[1] = weights(1, 8);
  inputs[2] = weights(2, 10);
  const auto advance = [](const Cell& cell, Value input, const CellState& state) {
    return advance_lstm(cell, input, {rounded_to_bytes(state[0]), state[1]});
  };
  return recurrent(call.with_inputs(inputs), {advance, 4, 2, {"sigmoid", "tanh", "tanh"}});
}

constexpr Operator kOperators[] = {
    {"GRU", 6, [](const Call& call) { return recurrent(call, {advance_gru, 3, 1, {"sigmoid", "tanh"}}); }},
    {"LSTM", 8, [](const Call& call) { return recurrent(call, {advance_lstm, 4, 2, {"sigmoid", "tanh", "tanh"}}); }},
    {"RNN", 6, [](const Call& call) { return recurrent(call, {advance_rnn, 1, 1, {"tanh"}}); }},
    {"com.microsoft.DynamicQuantizeLSTM", 12, dynamic_quantize_lstm},
};

}  // namespace

OperatorSection recurrent_operators() { return {"Recurrent layers", kOperators}; }

}  // namespace pumice::onnx
