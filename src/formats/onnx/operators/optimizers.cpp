// One step of an optimiser. The inputs are the learning rate, the step's number, the parameters, their gradients, and
// then each kind of state for all of them. The outputs are the same without the first two and the gradients.
#include "base/check.hpp"
#include "formats/onnx/operator_table.hpp"
#include "graph/composites/loops.hpp"
#include "graph/composites/math.hpp"

namespace pumice::onnx {
namespace {

// Of one parameter, and all in its type.
struct Step {
  Value rate;
  Value number;
  Value parameter;
  Value gradient;  // with that of the L2 penalty
  Values state;
};

Values adagrad(const Call& call, const Step& step) {
  const Value rate = step.rate / (1 + step.number * call.real("decay_factor", 0));
  const Value squares = step.state[0] + step.gradient * step.gradient;
  return {step.parameter - rate * step.gradient / (sqrt(squares) + call.real("epsilon", 1e-6F)), squares};
}

Values adam(const Call& call, const Step& step) {
  const double alpha = call.real("alpha", 0.9F);
  const double beta = call.real("beta", 0.999F);
  const Value mean = alpha * step.state[0] + (1 - alpha) * step.gradient;
  const Value squares = beta * step.state[1] + (1 - beta) * step.gradient * step.gradient;
  const Value correction = sqrt(1 - power(beta, step.number)) / (1 - power(alpha, step.number));
  const Value rate = step.rate * select(step.number > 0, correction, 1);
  const Value moved = step.parameter - rate * mean / (sqrt(squares) + call.real("epsilon", 1e-6F));
  return {(1 - call.real("norm_coefficient_post", 0)) * moved, mean, squares};
}

Values momentum(const Call& call, const Step& step) {
  const double alpha = call.real("alpha");
  const Value velocity =
      alpha * step.state[0] + select(step.number > 0, step.gradient * call.real("beta"), step.gradient);
  const bool looks_ahead = call.choice("mode", {"standard", "nesterov"}) == "nesterov";
  return {step.parameter - step.rate * (looks_ahead ? step.gradient + alpha * velocity : velocity), velocity};
}

template <Values (*kUpdate)(const Call&, const Step&), size_t kStates>
Items optimize(const Call& call) {
  const size_t inputs = call.items().size();
  require<ModelError>(inputs > 2 && (inputs - 2) % (2 + kStates) == 0,
                      "there are {} inputs, but must be 2, and {} for each parameter", inputs, 2 + kStates);
  const size_t count = (inputs - 2) / (2 + kStates);
  Items results((1 + kStates) * count);
  for (size_t i = 0; i < count; ++i) {
    const auto input = [&](size_t kind) { return call[2 + kind * count + i]; };
    const Value x = input(0);
    require_float(x);
    Step step{cast(call.scalar(0), x.dtype()),
              cast(call.scalar(1), x.dtype()),
              x,
              input(1) + x * call.real("norm_coefficient", 0),
              {}};
    for (size_t kind = 0; kind < kStates; ++kind) step.state.push_back(input(2 + kind));
    const Values updated = kUpdate(call, step);
    for (size_t kind = 0; kind <= kStates; ++kind) results[kind * count + i] = updated[kind];
  }
  return results;
}

constexpr Operator kOperators[] = {
    {"ai.onnx.preview.training.Adagrad", kAnyCount, optimize<adagrad, 1>},
    {"ai.onnx.preview.training.Adam", kAnyCount, optimize<adam, 2>},
    {"ai.onnx.preview.training.Momentum", kAnyCount, optimize<momentum, 1>},
};

}  // namespace

OperatorSection optimizer_operators() { return {"Optimisers", kOperators}; }

}  // namespace pumice::onnx
