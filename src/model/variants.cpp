// A function that a framework lowers to StableHLO once for each set of sizes.
#include "model/variants.hpp"

#include <algorithm>
#include <utility>

#include "base/check.hpp"
#include "formats/stablehlo/import.hpp"

namespace pumice::model {

std::shared_ptr<Variants> Variants::create(std::vector<TensorInfo> inputs, std::vector<TensorInfo> outputs) {
  auto variants = std::make_shared<Variants>();
  variants->inputs_ = std::move(inputs);
  variants->outputs_ = std::move(outputs);
  return variants;
}

void Variants::add(std::span<const std::byte> text, std::vector<size_t> results) {
  std::shared_ptr<const Source> source = stablehlo::open(text).functions[0].source;
  require<UnsupportedError>(
      std::ranges::equal(source->inputs(), inputs_, {}, &TensorInfo::dtype, &TensorInfo::dtype) &&
          source->outputs().size() == results.size(),
      "the framework lowered the function with {} inputs and {} outputs, where {} and {} were expected",
      source->inputs().size(), source->outputs().size(), inputs_.size(), results.size());
  const std::scoped_lock lock(mutex_);
  variants_.push_back({std::move(source), std::move(results)});
}

Variants::Variant Variants::find(std::span<const Value> arguments) const {
  const auto fits = [](const Value argument, const TensorInfo& input) {
    if (!is_static(argument.shape())) throw NeedsSpecialization{.static_sizes = true, .values_of = {}};
    const std::vector<int64_t> sizes = to_constants(argument.shape());
    return input.shape == std::vector<Dimension>(sizes.begin(), sizes.end());
  };
  const std::scoped_lock lock(mutex_);
  for (const Variant& variant : variants_) {
    if (std::ranges::equal(arguments, variant.source->inputs(), fits)) return variant;
  }
  for (const Value argument : arguments) fits(argument, {});
  fail<ModelError>("the function was not lowered for these sizes");
}

std::vector<Value> Variants::build(Builder& builder, const std::vector<Value>& inputs) const {
  const auto [source, results] = find(inputs);
  const std::vector<Value> computed = source->build(builder, inputs);
  std::vector<Value> outputs;
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const size_t result = std::ranges::find(results, i) - results.begin();
    const size_t input = std::ranges::find(inputs_, outputs_[i].name, &TensorInfo::name) - inputs_.begin();
    ensure(result < results.size() || input < inputs_.size(), "an output is neither computed nor an input");
    outputs.push_back(result < results.size() ? computed[result] : inputs[input]);
  }
  return outputs;
}

}  // namespace pumice::model
