// One compilation of a function, and the calls that it serves.
#include "model/specialization.hpp"

#include <algorithm>
#include <map>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "model/signature.hpp"

namespace pumice::model {
namespace {

void require_guards(std::span<const Guard> guards, std::span<const int64_t> symbols) {
  for (const Guard& guard : guards) {
    require<SizesRefused>(guard.holds(symbols), "the sizes that the data decides do not fit the model, which needs {}",
                          Guard{guard.kind, guard.left.evaluate(symbols), guard.right.evaluate(symbols)});
  }
}

// Waits for the subgraph that made `sizes`.
void read_symbols(const passes::Subgraph& subgraph, const Array& sizes, std::span<int64_t> symbols) {
  const std::vector<int64_t> values = sizes.to_vector<int64_t>();
  for (size_t i = 0; i < values.size(); ++i) {
    if (subgraph.reads[i] == passes::Subgraph::kUnused) continue;
    require<SizesRefused>(values[i] >= 0 && values[i] <= kMaxElements,
                          "the data makes a size of {}, but a size is from 0 to {}", values[i], kMaxElements);
    symbols[subgraph.reads[i]] = values[i];
  }
}

}  // namespace

Specialization::Specialization(std::vector<Argument> given,
                               std::span<const std::shared_ptr<compile::CompiledGraph>> compiled)
    : arguments(std::move(given)), symbol_places(count_symbols(arguments)) {
  for (size_t input = 0; input < arguments.size(); ++input) {
    const std::vector<Size>& numbers = arguments[input].sizes ? *arguments[input].sizes : arguments[input].type.shape;
    for (size_t index = 0; index < numbers.size(); ++index) {
      for_each_symbol(numbers[index], [&](int symbol) {
        if (numbers[index] == Size::symbol(symbol)) symbol_places[symbol] = {input, index, 1};
        if (numbers[index] == -Size::symbol(symbol)) symbol_places[symbol] = {input, index, -1};
      });
    }
  }
  for (const auto& graph : compiled) subgraphs.push_back(std::make_shared<execute::Executable>(graph));
}

std::optional<std::vector<int64_t>> Specialization::bind(std::span<const CallInput> inputs) const {
  const auto has_form = [](const Argument& argument, const CallInput& input) {
    return argument.type.dtype == input.dtype && argument.type.shape.size() == input.shape->size() &&
           (!argument.value || argument.value == input.value) &&
           (!argument.sizes || (input.value && input.value->size() == argument.sizes->size()));
  };
  if (!std::ranges::equal(arguments, inputs, has_form)) return std::nullopt;

  const compile::CompiledGraph& first = subgraphs[0]->graph();
  std::vector<int64_t> symbols(first.subgraph.function.symbol_count, 1);
  for (size_t symbol = 0; const auto& [input, index, sign] : symbol_places) {
    const int64_t number =
        arguments[input].sizes ? (*inputs[input].value)[index].integer() : (*inputs[input].shape)[index];
    if (number < -kMaxElements || number > kMaxElements || number * sign < 1) return std::nullopt;
    symbols[symbol++] = number * sign;
  }
  const auto is_value_of = [&](const Size& size, int64_t number) { return size.evaluate(symbols) == number; };
  const auto has_numbers = [&](const Argument& argument, const CallInput& input) {
    return std::ranges::equal(argument.type.shape, *input.shape, is_value_of) &&
           (!argument.sizes || std::ranges::equal(*argument.sizes, input.value->integers(), is_value_of));
  };
  const auto holds = [&](const Guard& guard) { return guard.holds(symbols); };
  if (!std::ranges::equal(arguments, inputs, has_numbers) || !std::ranges::all_of(first.outlook.guards, holds))
    return std::nullopt;
  return symbols;
}

std::vector<Array> run_subgraphs(const Specialization& compiled, const execute::Call& call) {
  // Most functions are one subgraph that uses every input, and take the call as it is.
  execute::Executable& first = *compiled.subgraphs[0];
  if (compiled.subgraphs.size() == 1 && first.graph().subgraph.inputs.size() == call.inputs.size())
    return first.run(call);

  std::vector<int64_t> symbols(call.symbols.begin(), call.symbols.end());
  std::map<size_t, InputValue> computed;  // by number, as passes::Subgraph counts them
  size_t tensor_count = call.inputs.size();
  for (auto next = compiled.subgraphs.begin();;) {
    execute::Executable& executable = **next++;
    const passes::Subgraph& subgraph = executable.graph().subgraph;
    const bool is_last = next == compiled.subgraphs.end();

    std::vector<const InputValue*> inputs;
    inputs.reserve(subgraph.inputs.size());
    for (const size_t tensor : subgraph.inputs)
      inputs.push_back(tensor < call.inputs.size() ? call.inputs[tensor] : &computed.at(tensor));
    std::vector<int64_t> own_symbols = symbols;
    for (size_t symbol = 0; symbol < symbols.size(); ++symbol) {
      if (!subgraph.uses_symbol[symbol]) own_symbols[symbol] = 1;  // or its changes would ask for new kernels
    }
    execute::Call part = call;
    part.inputs = inputs;
    part.symbols = own_symbols;
    if (is_last) return executable.run(part);

    part.destination = execute::Destination::kDevice;
    part.donated = {};  // a later subgraph may still read them
    std::vector<Array> results = executable.run(part);
    read_symbols(subgraph, results.back(), symbols);
    check_cancelled();
    require_guards((*next)->graph().outlook.guards, symbols);
    results.pop_back();
    for (Array& result : results) computed.emplace(tensor_count++, std::move(result));
    std::erase_if(computed, [&](const auto& tensor) {
      return std::none_of(next, compiled.subgraphs.end(), [&](const auto& later) {
        return std::ranges::count(later->graph().subgraph.inputs, tensor.first) > 0;
      });
    });
  }
}

}  // namespace pumice::model
