// A function that a framework lowers to StableHLO once for each set of sizes.
#include "runtime/variants.hpp"

#include <algorithm>
#include <utility>

#include "base/check.hpp"
#include "formats/stablehlo/import.hpp"

namespace pumice::runtime {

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

Variants::Variant Variants::find(std::span<const Argument> arguments) const {
  const auto fits = [](const Argument& argument, const TensorInfo& input) {
    if (!is_static(argument.type.shape)) throw NeedsSpecialization{.static_sizes = true, .values_of = {}};
    const std::vector<int64_t> sizes = to_constants(argument.type.shape);
    return input.shape == std::vector<Dimension>(sizes.begin(), sizes.end());
  };
  const std::scoped_lock lock(mutex_);
  for (const Variant& variant : variants_) {
    if (std::ranges::equal(arguments, variant.source->inputs(), fits)) return variant;
  }
  for (const Argument& argument : arguments) fits(argument, {});
  fail<ModelError>("the function was not lowered for these sizes");
}

Module Variants::import(std::span<const Argument> arguments, const Evaluator& evaluator) const {
  const auto [source, results] = find(arguments);
  Module module = source->import(arguments, evaluator);
  Function& function = module.functions[0];
  const std::vector<Ref> computed = std::exchange(function.body.results, {});
  for (size_t i = 0; i < inputs_.size(); ++i) function.parameters[i].name = inputs_[i].name;
  function.results.clear();
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const size_t result = std::ranges::find(results, i) - results.begin();
    const auto input =
        static_cast<uint32_t>(std::ranges::find(inputs_, outputs_[i].name, &TensorInfo::name) - inputs_.begin());
    ensure(result < results.size() || input < inputs_.size(), "an output is neither computed nor an input");
    function.results.push_back({outputs_[i].name, {}});
    function.body.results.push_back(result < results.size() ? computed[result] : Ref{input, 0});
  }
  return module;
}

}  // namespace pumice::runtime
