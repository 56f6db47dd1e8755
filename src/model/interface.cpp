// How a model's own inputs and outputs appear to its caller, once some are state and others are dropped.
#include "model/interface.hpp"

#include <algorithm>

#include "base/check.hpp"
#include "base/dtype.hpp"
#include "execute/cpu_evaluator.hpp"
#include "graph/last_positions.hpp"
#include "model/generalizer.hpp"
#include "model/signature.hpp"

namespace pumice::model {
namespace {

// The input's name for an output's, if that fits the pattern.
std::optional<std::string> rename(std::string_view name, std::string_view from, std::string to) {
  const size_t star = from.find('*');
  if (star == std::string_view::npos) return name == from ? std::optional(to) : std::nullopt;
  const size_t fixed = from.size() - 1;
  if (name.size() < fixed || !name.starts_with(from.substr(0, star)) || !name.ends_with(from.substr(star + 1)))
    return std::nullopt;
  return to.replace(to.find('*'), 1, name.substr(star, name.size() - fixed));
}

// For each input that is state, the output that feeds it.
std::map<size_t, size_t> link_state(std::span<const TensorInfo> inputs, std::span<const TensorInfo> outputs,
                                    const std::map<std::string, std::string>& patterns) {
  std::map<size_t, size_t> links;
  for (const auto& [from, to] : patterns) {
    const auto stars = std::ranges::count(from, '*');
    require<InputError>(stars <= 1 && std::ranges::count(to, '*') == stars,
                        "state maps {:?} to {:?}, but both names must be exact, or both hold one *", from, to);
    bool matches = false;
    for (size_t index = 0; index < outputs.size(); ++index) {
      const TensorInfo& output = outputs[index];
      const std::optional<std::string> name = rename(output.name, from, to);
      if (!name) continue;
      matches = true;
      const auto input = std::ranges::find(inputs, *name, &TensorInfo::name);
      if (input == inputs.end()) {
        fail<InputError>("state feeds the output {:?} to {:?}, but the model has no such input; it takes {}",
                         output.name, *name, quoted_names(inputs));
      }
      require<InputError>(input->shape.has_value(), "{:?} cannot be state, as its number of axes is unknown", *name);
      const size_t linked = links.try_emplace(input - inputs.begin(), index).first->second;
      require<InputError>(linked == index, "state feeds both {:?} and {:?} to {:?}", outputs[linked].name, output.name,
                          *name);
    }
    if (!matches) fail<InputError>("the state {:?} matches no output; the model gives {}", from, quoted_names(outputs));
  }
  return links;
}

void link_variables(std::span<const TensorInfo> inputs, std::span<const TensorInfo> outputs,
                    std::span<const Variable> variables, std::map<size_t, size_t>& links) {
  for (const auto& [name, value] : variables) {
    const size_t input = std::ranges::find(inputs, name, &TensorInfo::name) - inputs.begin();
    const size_t output = std::ranges::find(outputs, name, &TensorInfo::name) - outputs.begin();
    require<ModelError>(input < inputs.size() || output == outputs.size(),
                        "a function gives the variable {:?}, but does not take it", name);
    if (input == inputs.size()) continue;
    const std::vector<Dimension> shape(value.shape().begin(), value.shape().end());
    require<ModelError>(inputs[input].dtype == value.dtype() && inputs[input].shape == shape,
                        "the variable {:?} is {}{}, but a function takes it as {}", name, value.dtype(),
                        to_string(value.shape()), describe_type(inputs[input]));
    links[input] = output < outputs.size() ? output : outputs.size() + input;
  }
}

std::vector<size_t> choose_outputs(std::span<const TensorInfo> outputs, const std::map<size_t, size_t>& links,
                                   const std::optional<std::vector<std::string>>& names) {
  std::vector<bool> is_state(outputs.size());
  for (const auto& [input, output] : links) {
    if (output < outputs.size()) is_state[output] = true;
  }
  std::vector<size_t> chosen;
  for (size_t index = 0; !names && index < outputs.size(); ++index) {
    if (!is_state[index]) chosen.push_back(index);
  }
  for (const std::string& name : names.value_or(std::vector<std::string>())) {
    const size_t index = std::ranges::find(outputs, name, &TensorInfo::name) - outputs.begin();
    if (index == outputs.size())
      fail<InputError>("the model has no output named {:?}; it gives {}", name, quoted_names(outputs));
    require<InputError>(!is_state[index], "the output {:?} is state, and is read as that", name);
    require<InputError>(std::ranges::count(chosen, index) == 0, "the output {:?} is asked for twice", name);
    chosen.push_back(index);
  }
  require<InputError>(!names || !chosen.empty() || !links.empty(), "no output is asked for");
  return chosen;
}

// Takes "[:, -1]" off the names that end in it, and gives the positions of those outputs.
std::set<size_t> take_last_positions(std::span<const TensorInfo> outputs, std::span<std::string> names) {
  std::set<size_t> positions;
  const auto position_of = [&](const std::string& name) -> size_t {
    return std::ranges::find(outputs, name, &TensorInfo::name) - outputs.begin();
  };
  for (std::string& name : names) {
    if (position_of(name) < outputs.size() || (!name.ends_with("[:, -1]") && !name.ends_with("[:,-1]"))) continue;
    name.erase(name.rfind('['));
    if (position_of(name) < outputs.size()) positions.insert(position_of(name));
  }
  return positions;
}

// The symbols that the source requires to have one value.
std::map<int, int64_t> required_symbols(const Source& source, std::span<const Argument> arguments) {
  std::vector<Guard> guards;
  try {
    guards = import(source, arguments, execute::CpuEvaluator(), Reading::kAll, Guessing::kNone).guards;
  } catch (const NeedsSpecialization&) {
    return {};
  } catch (const NeedsHost&) {
    return {};
  } catch (const ModelError&) {  // which compiling will report, if it holds for real sizes too
    return {};
  } catch (const UnsupportedError&) {
    return {};
  }
  std::map<int, int64_t> values;
  for (auto& [kind, left, right] : guards) {
    if (left.is_constant()) std::swap(left, right);
    if (kind != Guard::Kind::kEqual || !right.is_constant()) continue;
    for_each_symbol(left, [&, bare = left, value = right.constant()](int symbol) {
      if (bare == Size::symbol(symbol)) values[symbol] = value;
    });
  }
  return values;
}

}  // namespace

Interface::Interface(std::shared_ptr<const Source> whole, std::span<const Variable> variables,
                     const LoadOptions& options)
    : parameters(with_fixed_dims(whole->inputs(), options.dims)), max_dims(options.max_dims) {
  check_dims(whole->inputs(), options.dims);
  check_dims(whole->inputs(), max_dims);
  std::optional<std::vector<std::string>> names = options.outputs;
  std::set<size_t> cut = names ? take_last_positions(whole->outputs(), *names) : std::set<size_t>();
  source = with_last_positions(std::move(whole), std::move(cut));
  const std::vector<TensorInfo> all_outputs = with_fixed_dims(source->outputs(), options.dims);
  std::map<size_t, size_t> links = link_state(parameters, all_outputs, options.state);
  link_variables(parameters, all_outputs, variables, links);
  results = choose_outputs(all_outputs, links, names);
  for (const size_t result : results) outputs.push_back(all_outputs[result]);

  for (size_t index = 0; index < parameters.size(); ++index) {
    (links.contains(index) ? states : inputs).push_back(parameters[index]);
    if (!links.contains(index)) continue;
    feedback.push_back({index, results.size()});
    results.push_back(links.at(index));
    // With a symbol of its own, each layer's cache would have kernels of its own. A wrong guess only costs a compile.
    std::vector<Dimension>& shape = *parameters[index].shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis].index() == 0) shape[axis] = fmt::format("axis {} of the state", axis);
    }
  }
  declared_parameters = parameters;
}

// An exporter may leave open a size that the operators fix, such as a cache's head size. The state would start with 0
// there, and no call would fit. Finding those takes an import, so an axis that is declared to grow is passed over.
void Interface::fix_required_state_sizes(const SourceFiles& files) {
  const auto may_be_fixed = [&](const plan::Feedback& state) {
    if (results[state.result] >= source->outputs().size()) return false;
    const std::vector<Dimension>& before = *source->inputs()[state.parameter].shape;
    const std::vector<Dimension> after = source->outputs()[results[state.result]].shape.value_or(before);
    for (size_t axis = 0; axis < std::min(before.size(), after.size()); ++axis) {
      const Dimension& open = (*parameters[state.parameter].shape)[axis];
      const bool grows = std::holds_alternative<std::string>(after[axis]) && before[axis] != after[axis];
      if (!std::holds_alternative<int64_t>(open) && !input_axis_named(open) && !grows) return true;
    }
    return false;
  };
  if (std::ranges::none_of(feedback, may_be_fixed) ||
      !std::ranges::all_of(parameters, [](const TensorInfo& input) { return input.shape.has_value(); })) {
    return;
  }
  const std::vector<Argument> arguments = declared_arguments(parameters, source->size_policy(), false);
  const std::map<int, int64_t> required = files.while_unchanged([&] { return required_symbols(*source, arguments); });
  for (size_t index = 0; index < feedback.size(); ++index) {
    const size_t parameter = feedback[index].parameter;
    for (size_t axis = 0; const Size& size : arguments[parameter].type.shape) {
      const auto value = size.is_constant() ? required.end() : required.find(size.symbol_index());
      if (value != required.end()) (*states[index].shape)[axis] = (*parameters[parameter].shape)[axis] = value->second;
      ++axis;
    }
  }
}

std::vector<TensorInfo> Interface::parameters_at_first() const {
  std::vector<TensorInfo> first = parameters;
  for (const plan::Feedback& state : feedback) {
    for (Dimension& dimension : *first[state.parameter].shape) {
      if (!std::holds_alternative<int64_t>(dimension) && !input_axis_named(dimension)) dimension = 0;
    }
  }
  return first;
}

std::optional<std::pair<size_t, size_t>> Interface::input_axis_named(const Dimension& dimension) const {
  for (size_t index = 0; index < inputs.size() && std::holds_alternative<std::string>(dimension); ++index) {
    if (!inputs[index].shape) continue;
    const std::vector<Dimension>& shape = *inputs[index].shape;
    if (const auto found = std::ranges::find(shape, dimension); found != shape.end())
      return std::pair(index, found - shape.begin());
  }
  return std::nullopt;
}

}  // namespace pumice::model
