// Decides how general the compilation for a call should be.
#include "model/generalizer.hpp"

#include <algorithm>
#include <map>

#include "model/size_relations.hpp"

namespace pumice::model {
namespace {

constexpr size_t kMaxPastCalls = 32;
constexpr size_t kMaxSymbolicElements = 64;

// Hands out symbols: the same one for the same name and size, and a new one each time for no name.
class Symbols {
 public:
  Size named(const Dimension& dimension, int64_t size = 0) {
    const auto* name = std::get_if<std::string>(&dimension);
    if (!name) return Size::symbol(count_++);
    const auto [entry, is_new] = known_.try_emplace({*name, size});
    if (is_new) entry->second = Size::symbol(count_++);
    return entry->second;
  }

  Size for_element_of(const TensorInfo& input, int64_t size = 0) {
    return named(input.shape && input.shape->empty() ? Dimension(input.name) : Dimension(), size);
  }

 private:
  std::map<std::pair<std::string, int64_t>, Size> known_;
  int count_ = 0;
};

bool can_be_sizes(const Literal& value) {
  return (value.dtype() == DType::kI64 || value.dtype() == DType::kI32) && value.size() <= kMaxSymbolicElements;
}

// The numbers of an argument that may become symbols.
std::vector<Size>& numbers_of(Argument& argument) { return argument.sizes ? *argument.sizes : argument.type.shape; }

void generalize_as_declared(const TensorInfo& declared, Argument& argument, Symbols& symbols) {
  std::vector<Size>& numbers = numbers_of(argument);
  for (size_t i = 0; i < numbers.size(); ++i) {
    const int64_t size = numbers[i].constant();
    if (size <= 0 || size > kMaxElements) continue;
    if (argument.sizes) {
      numbers[i] = symbols.for_element_of(declared, size);
    } else if (const Dimension dimension = declared.shape ? (*declared.shape)[i] : Dimension();
               !std::holds_alternative<int64_t>(dimension)) {
      numbers[i] = symbols.named(dimension, size);
    }
  }
}

}  // namespace

std::vector<Argument> declared_arguments(std::span<const TensorInfo> inputs, const SizePolicy& policy,
                                         bool trust_names) {
  Symbols symbols;
  std::vector<Argument> arguments;
  for (const TensorInfo& input : inputs) {
    Argument& argument = arguments.emplace_back(Argument{{input.dtype, {}}});
    for (const Dimension& dimension : input.shape.value_or(std::vector<Dimension>())) {
      const auto* fixed = std::get_if<int64_t>(&dimension);
      argument.type.shape.push_back(fixed ? Size(*fixed) : symbols.named(trust_names ? dimension : Dimension()));
    }
    if (!policy.size_inputs.contains(input.name)) continue;
    argument.sizes.emplace(element_count(argument.type.shape).constant());
    for (Size& size : *argument.sizes) size = trust_names ? symbols.for_element_of(input) : symbols.named({});
  }
  return arguments;
}

Generalizer::Generalizer(std::span<const TensorInfo> declared, SizePolicy policy)
    : declared_(declared), policy_(std::move(policy)) {
  forget_needs();
}

void Generalizer::forget_needs() {
  needs_ = {};
  needs_exact_values_ = false;
  for (size_t index = 0; index < declared_.size(); ++index) {
    if (is_size_input(index)) needs_.values_of.push_back(static_cast<int>(index));
  }
}

bool Generalizer::is_size_input(size_t index) const {
  return index < declared_.size() && policy_.size_inputs.contains(declared_[index].name);
}

// A script passes its weights as inputs. They are compiled in for as long as they never change.
bool Generalizer::is_constant(size_t index, const CallInput& input) const {
  return input.value &&
         std::ranges::all_of(history_, [&](const PastCall& past) { return past[index].value == input.value; });
}

std::vector<Argument> Generalizer::arguments_for(std::span<const CallInput> inputs, bool exact) const {
  Symbols symbols;
  std::vector<Argument> arguments;
  std::vector<size_t> learnt;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& [dtype, shape, value] = inputs[i];
    Argument& argument = arguments.emplace_back(Argument{{dtype, to_shape(*shape)}});
    const bool is_needed = std::ranges::count(needs_.values_of, i) > 0;
    if (value && is_needed && (is_size_input(i) || (!exact && !needs_exact_values_ && can_be_sizes(*value)))) {
      argument.sizes = to_shape(value->integers());
    } else if (is_needed || (declared_.empty() && is_constant(i, inputs[i]))) {
      argument.value = value;
    }
    if (argument.value || exact || needs_.static_sizes) continue;
    if (policy_.starts_exact || (argument.sizes && !is_size_input(i))) {
      learnt.push_back(i);
    } else {
      generalize_as_declared(declared_[i], argument, symbols);
    }
  }
  generalize_by_history(learnt, arguments);
  for (size_t i = 0; i < inputs.size(); ++i) {
    // A size input may be long, and long literals are not compared by value.
    if (arguments[i].sizes && is_static(*arguments[i].sizes) && !is_size_input(i))
      arguments[i] = {arguments[i].type, inputs[i].value};
  }
  return arguments;
}

void Generalizer::generalize_by_history(std::span<const size_t> indices, std::vector<Argument>& arguments) const {
  std::vector<Size*> places;
  for (const size_t index : indices) {
    for (Size& number : numbers_of(arguments[index])) places.push_back(&number);
  }
  std::vector<Observations> observed(places.size());
  for (const PastCall& past : history_) {
    std::vector<int64_t> numbers;
    const auto append = [&](size_t index) {
      const auto& [shape, value] = past[index];
      if (arguments[index].sizes && (!value || to_shape(shape) != arguments[index].type.shape)) return false;
      const std::vector<int64_t> more = arguments[index].sizes ? value->integers() : shape;
      numbers.insert(numbers.end(), more.begin(), more.end());
      return shape.size() == arguments[index].type.shape.size();
    };
    if (!std::ranges::all_of(indices, append)) continue;  // a call of other ranks says nothing about these numbers
    for (size_t i = 0; i < places.size(); ++i) observed[i].push_back(numbers[i]);
  }
  for (size_t i = 0; i < places.size(); ++i) observed[i].push_back(places[i]->constant());
  const std::vector<Size> sizes = relate_sizes(observed, count_symbols(arguments));
  for (size_t i = 0; i < places.size(); ++i) *places[i] = sizes[i];
}

void Generalizer::remember(std::span<const CallInput> inputs) {
  if (history_.size() == kMaxPastCalls) history_.pop_front();
  PastCall& past = history_.emplace_back();
  for (const CallInput& input : inputs) past.push_back({*input.shape, input.value});
}

bool Generalizer::learn(const NeedsSpecialization& needs, std::span<const Argument> arguments) {
  needs_.sizes_suffice |= needs.sizes_suffice;
  bool is_new = false;
  for (const int input : needs.values_of) {
    if (std::ranges::count(needs_.values_of, input) > 0) continue;
    needs_.values_of.push_back(input);
    is_new = true;
  }
  if (!needs.static_sizes || count_symbols(arguments) == 0) return is_new;
  // The importer does not say which symbol is in its way. Values change less often than shapes do, so they go first.
  bool has_symbolic_values = false;
  for (size_t i = 0; i < arguments.size(); ++i) has_symbolic_values |= arguments[i].sizes && !is_size_input(i);
  (has_symbolic_values ? needs_exact_values_ : needs_.static_sizes) = true;
  return true;
}

}  // namespace pumice::model
