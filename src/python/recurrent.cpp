// The part of pumice._graph that builds recurrent layers.
#include "python/recurrent.hpp"

#include "graph/composites/recurrent.hpp"
#include "python/building.hpp"

namespace pumice::python {
namespace {

using Cell = RecurrentLayer::Cell;

// The weights, their bias, and perhaps a projection.
RecurrentLayer layer_of(Cell cell, const Values& weights, std::optional<Value> is_live, const Size& steps) {
  RecurrentLayer layer{.cell = cell, .weights = weights.at(0), .bias = weights.at(1), .is_live = is_live};
  if (weights.size() > 2) layer.projection = weights[2];
  layer.unrolls = steps == 1;
  return layer;
}

nb::object run_forward(Cell cell, const Values& weights, std::optional<Value> is_live, Value inputs,
                       const Values& initial, bool saves) {
  const RecurrentRun run = run_layer(layer_of(cell, weights, is_live, inputs.size(0)), inputs, initial, saves);
  return nb::make_tuple(run.outputs, run.last, run.saved);
}

nb::object run_backward(Cell cell, const Values& weights, std::optional<Value> is_live, const Values& initial,
                        Value outputs, const Values& saved, Value of_outputs, const Values& of_last) {
  const RecurrentGradients gradients = layer_gradients(layer_of(cell, weights, is_live, outputs.size(0)), initial,
                                                       {outputs, {}, saved}, of_outputs, of_last);
  Values of_weights{gradients.weights, gradients.bias};
  if (gradients.projection) of_weights.push_back(*gradients.projection);
  return nb::make_tuple(gradients.inputs, gradients.initial, of_weights);
}

}  // namespace

void bind_recurrent(nb::module_& module) {
  nb::enum_<Cell>(module, "Cell")
      .value("tanh", Cell::kTanh)
      .value("relu", Cell::kRelu)
      .value("gru", Cell::kGru)
      .value("lstm", Cell::kLstm);
  module.def("recurrent_layer", run_forward);
  module.def("recurrent_layer_gradients", run_backward);
  module.def("sum_outer_products", sum_outer_products);
}

}  // namespace pumice::python
