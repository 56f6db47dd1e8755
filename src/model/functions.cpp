// What a model shares with its clones: its functions, each with its compilations, and how their state starts.
#include "model/functions.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "execute/array_storage.hpp"
#include "graph/fixed_inputs.hpp"
#include "model/signature.hpp"

namespace pumice::model {
namespace {

// As NumPy's default types have to be. What cannot be converted is left for the check of its type to refuse.
Literal converted(Literal value, DType dtype) {
  if (value.dtype() == dtype || std::max(value.dtype(), dtype) > DType::kF64) return value;
  if (is_float(dtype)) return Literal::of_reals(dtype, value.shape(), value.reals());
  if (is_float(value.dtype())) return value;
  Literal narrowed = Literal::of_integers(dtype, value.shape(), value.integers());
  return narrowed.reals() == value.reals() ? narrowed : value;
}

void fix_weights(Bundle& bundle, const std::vector<Input>& weights) {
  std::map<std::string, Literal> values;
  for (const auto& [name, value, donate] : weights) {
    if (const auto* view = std::get_if<HostView>(&value)) execute::check_view(*view);
    Literal literal = to_literal(value);
    bool is_taken = false;
    for (const Bundle::Function& function : bundle.functions) {
      const std::vector<TensorInfo>& inputs = function.source->inputs();
      const auto input = std::ranges::find(inputs, name, &TensorInfo::name);
      if (input == inputs.end()) continue;
      literal = converted(std::move(literal), input->dtype);
      check_value(*input, HostView{literal.dtype(), literal.shape(), literal.bytes()});
      is_taken = true;
    }
    if (!is_taken) {
      fail<InputError>("the weight {:?} is no input of the model, which takes {}", name,
                       quoted_names(bundle.functions[0].source->inputs()));
    }
    require<InputError>(std::ranges::count(bundle.variables, name, &Variable::name) == 0,
                        "{:?} is state, and cannot be a weight", name);
    require<InputError>(values.emplace(name, literal).second, "the weight {:?} is given twice", name);
  }
  for (Bundle::Function& function : bundle.functions) function.source = with_fixed_inputs(function.source, values);
}

bool has_dimension(const Bundle::Function& function, const std::string& name) {
  return std::ranges::any_of(function.source->inputs(), [&](const TensorInfo& input) {
    return input.shape && std::ranges::count(*input.shape, Dimension(name)) > 0;
  });
}

void keep_only(Bundle& bundle, size_t index) {
  bundle.functions = {bundle.functions[index]};
  std::erase_if(bundle.saved.dims, [&](const auto& dim) { return !has_dimension(bundle.functions[0], dim.first); });
  if (index == 0) return;
  bundle.saved.outputs.reset();
  bundle.saved.state.clear();
}

// A load may narrow a saved model further, and a later save keeps both.
void merge_options(Bundle::Saved& saved, const LoadOptions& options) {
  for (const auto& [name, size] : options.dims) {
    const int64_t fixed = saved.dims.try_emplace(name, size).first->second;
    require<InputError>(fixed == size, "the dimension {:?} was fixed at {} when the model was saved", name, fixed);
  }
  for (const auto& [output, input] : options.state) {
    const std::string& linked = saved.state.try_emplace(output, input).first->second;
    require<InputError>(linked == input, "{:?} was made to feed {:?} when the model was saved", output, linked);
  }
  if (options.outputs) saved.outputs = options.outputs;
}

// Outputs and state are chosen for the first function, and a dimension is for those that have it.
LoadOptions options_for(const Bundle& bundle, size_t index, const LoadOptions& all) {
  LoadOptions options{.precision = all.precision, .dims = bundle.saved.dims, .max_dims = all.max_dims};
  if (index == 0) std::tie(options.outputs, options.state) = std::tie(bundle.saved.outputs, bundle.saved.state);
  const auto is_for_others = [&](const auto& dimension) {
    const auto has_it = [&](const Bundle::Function& function) { return has_dimension(function, dimension.first); };
    return !has_it(bundle.functions[index]) && std::ranges::any_of(bundle.functions, has_it);
  };
  std::erase_if(options.dims, is_for_others);
  std::erase_if(options.max_dims, is_for_others);
  return options;
}

size_t position_of(const Bundle& bundle, std::string_view name) {
  const auto function = std::ranges::find(bundle.functions, name, &Bundle::Function::name);
  if (function == bundle.functions.end())
    fail<InputError>("the model has no function named {:?}; it has {}", name, quoted_names(bundle.functions));
  return function - bundle.functions.begin();
}

Bundle with_options(Bundle bundle, const LoadOptions& options) {
  require<ModelError>(!bundle.functions.empty(), "the model has no functions");
  if (options.function) keep_only(bundle, position_of(bundle, *options.function));
  merge_options(bundle.saved, options);
  fix_weights(bundle, options.weights);
  return bundle;
}

}  // namespace

Functions::Functions(Bundle whole, const LoadOptions& options)
    : bundle(with_options(std::move(whole), options)),
      precision(options.precision == Precision::kModel ? bundle.saved.precision : options.precision),
      compiler(options.device ? *options.device : get_first_device(), options.tune, bundle.files) {
  for (auto& [name, value] : bundle.variables) {
    value = bundle.files.detached(value);  // each reset reads it again
    states.push_back({name, value.dtype(), std::vector<Dimension>(value.shape().begin(), value.shape().end())});
  }

  compiler.tuner().take_hints(bundle.saved.tuning);
  for (size_t index = 0; index < bundle.functions.size(); ++index)
    load(bundle.functions[index].source, options_for(bundle, index, options));
}

void Functions::add(Bundle::Function function, const LoadOptions& options) {
  load(bundle.functions.emplace_back(std::move(function)).source, options);
}

void Functions::load(const std::shared_ptr<const Source>& source, const LoadOptions& options) {
  Interface interface(source, bundle.variables, options);
  interface.fix_required_state_sizes(bundle.files);
  for (const TensorInfo& state : interface.states) {
    interface.state_indices.push_back(std::ranges::find(states, state.name, &TensorInfo::name) - states.begin());
    if (interface.state_indices.back() == states.size()) states.push_back(state);
  }
  loaded.emplace_back(*source, std::move(interface), compiler, precision);
}

size_t Functions::find(std::string_view name) const { return position_of(bundle, name); }

}  // namespace pumice::model
