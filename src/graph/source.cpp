// Turning a source into a function.
#include "graph/source.hpp"

#include <algorithm>

namespace pumice {
namespace {

class FunctionAsSource final : public Source {
 public:
  FunctionAsSource(std::vector<TensorInfo> inputs, std::vector<TensorInfo> outputs, BuildGraph build, SizePolicy policy)
      : inputs_(std::move(inputs)),
        outputs_(std::move(outputs)),
        build_(std::move(build)),
        policy_(std::move(policy)) {}

  const std::vector<TensorInfo>& inputs() const override { return inputs_; }
  const std::vector<TensorInfo>& outputs() const override { return outputs_; }
  SizePolicy size_policy() const override { return policy_; }
  std::vector<Value> build(Builder& builder, const std::vector<Value>& inputs) const override {
    return build_(builder, inputs);
  }

 private:
  std::vector<TensorInfo> inputs_;
  std::vector<TensorInfo> outputs_;
  BuildGraph build_;
  SizePolicy policy_;
};

// A subgraph of a script declares nothing, so its names are empty.
std::vector<std::string> names_of(std::span<const TensorInfo> declared, size_t count) {
  std::vector<std::string> names(count);
  std::ranges::transform(declared.first(std::min(count, declared.size())), names.begin(), &TensorInfo::name);
  return names;
}

}  // namespace

std::shared_ptr<const Source> make_source(std::vector<TensorInfo> inputs, std::vector<TensorInfo> outputs,
                                          BuildGraph build, SizePolicy policy) {
  return std::make_shared<FunctionAsSource>(std::move(inputs), std::move(outputs), std::move(build), std::move(policy));
}

int count_symbols(std::span<const Argument> arguments) {
  int count = 0;
  const auto include = [&](std::span<const Size> sizes) {
    for (const Size& size : sizes) for_each_symbol(size, [&](int symbol) { count = std::max(count, symbol + 1); });
  };
  for (const Argument& argument : arguments) include(argument.sizes ? *argument.sizes : argument.type.shape);
  return count;
}

Function import(const Source& source, std::span<const Argument> arguments, const Evaluator& evaluator, Reading reading,
                Guessing guessing) {
  Function function{"main", count_symbols(arguments), names_of(source.inputs(), arguments.size())};
  Builder builder(evaluator, function.guards);
  builder.allow_reading(reading, function.symbol_count);
  builder.limit_guessing(guessing, function.choices);
  std::vector<Value> inputs;
  for (size_t i = 0; i < arguments.size(); ++i) {
    builder.set_node_name(function.parameter_names[i]);
    inputs.push_back(builder.parameter(arguments[i].type));
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    const auto& [type, value, sizes] = arguments[i];
    builder.set_node_name(function.parameter_names[i]);
    if (value) inputs[i] = builder.constant(*value);
    if (sizes) inputs[i] = builder.sizes(type, *sizes);
  }
  const std::vector<Value> results = source.build(builder, inputs);
  function.result_names = names_of(source.outputs(), results.size());
  function.body = std::move(builder).finish(results);
  return function;
}

}  // namespace pumice
