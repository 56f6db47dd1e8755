// What stands behind a Model: its source, and the compilations of it that calls have needed.
#include "runtime/loaded_model.hpp"

#include <algorithm>
#include <ranges>

#include "base/check.hpp"
#include "graph/print.hpp"
#include "passes/passes.hpp"
#include "runtime/cpu_evaluator.hpp"

namespace pumice::runtime {
namespace {

constexpr size_t kMaxSpecializations = 16;

// Hands out symbols: the same one for the same name and size, and a new one each time for no name.
class Symbols {
 public:
  Size named(const Dimension& dimension, int64_t size = 0) {
    const auto* name = std::get_if<std::string>(&dimension);
    if (!name) return fresh();
    const auto [entry, is_new] = known_.try_emplace({*name, size});
    if (is_new) entry->second = fresh();
    return entry->second;
  }
  Size fresh() { return Size::symbol(count_++); }

 private:
  std::map<std::pair<std::string, int64_t>, Size> known_;
  int count_ = 0;
};

std::vector<Argument> declared_arguments(std::span<const TensorInfo> inputs, bool trust_names) {
  Symbols symbols;
  std::vector<Argument> arguments;
  for (const TensorInfo& input : inputs) {
    TensorType& type = arguments.emplace_back(Argument{{input.dtype, {}}, std::nullopt}).type;
    for (const Dimension& dimension : input.shape.value_or(std::vector<Dimension>())) {
      const auto* fixed = std::get_if<int64_t>(&dimension);
      type.shape.push_back(fixed ? Size(*fixed) : symbols.named(trust_names ? dimension : Dimension()));
    }
  }
  return arguments;
}

bool has_symbols(std::span<const Argument> arguments) {
  return std::ranges::any_of(arguments, [](const Argument& argument) { return !is_static(argument.type.shape); });
}

Literal to_literal(const InputValue& value) {
  std::vector<std::byte> bytes;
  if (const auto* view = std::get_if<HostView>(&value)) {
    bytes.assign(view->bytes.begin(), view->bytes.end());
  } else {
    const auto& array = std::get<Array>(value);
    bytes.resize(array.size_bytes());
    array.copy_to(array.dtype(), bytes);
  }
  return {dtype_of(value), shape_of(value), std::move(bytes)};
}

}  // namespace

std::optional<std::vector<int64_t>> LoadedModel::Specialization::bind(Values values) const {
  std::vector<int64_t> symbols;
  for (size_t i = 0; i < values.size(); ++i) {
    const std::vector<int64_t>& shape = shape_of(*values[i]);
    const Shape& expected = arguments[i].type.shape;
    if (shape.size() != expected.size()) return std::nullopt;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      // Symbols are numbered in the order that they first appear.
      if (!expected[axis].is_constant() && expected[axis].symbol_index() == std::ssize(symbols)) {
        if (shape[axis] == 0) return std::nullopt;
        symbols.push_back(shape[axis]);
      }
      if (expected[axis].evaluate(symbols) != shape[axis]) return std::nullopt;
    }
    if (arguments[i].value && arguments[i].value != to_literal(*values[i])) return std::nullopt;
  }
  if (!std::ranges::all_of(guards, [&](const Guard& guard) { return guard.holds(symbols); })) return std::nullopt;
  return symbols;
}

LoadedModel::LoadedModel(std::unique_ptr<Source> source, const LoadOptions& options)
    : source_(std::move(source)),
      precision_(options.precision),
      inputs_(with_fixed_dims(source_->inputs(), options.dims)),
      outputs_(with_fixed_dims(source_->outputs(), options.dims)),
      compiler_(options.device ? *options.device : get_first_device()) {
  check_dims(source_->inputs(), options.dims);
  if (std::ranges::all_of(inputs_, [](const TensorInfo& input) { return input.shape.has_value(); }))
    compile_ahead(options.stop);
}

void LoadedModel::compile_ahead(const std::stop_token& stop) {
  const std::vector<Argument> arguments = declared_arguments(inputs_, true);
  try {
    const std::shared_ptr<Specialization> compiled = compile(arguments, stop);
    if (compiled && !has_symbols(arguments)) compiled->executable.prepare({});
  } catch (const ModelError&) {
    if (!has_symbols(arguments)) throw;
    compile(declared_arguments(inputs_, false), stop);  // one name may stand for two sizes
  }
}

std::shared_ptr<LoadedModel::Specialization> LoadedModel::compile(std::vector<Argument> arguments,
                                                                  const std::stop_token& stop) {
  const auto check_not_stopped = [&] { require<Error>(!stop.stop_requested(), "compiling was cancelled"); };
  const CpuEvaluator evaluator;
  Module module;
  try {
    check_not_stopped();
    module = source_->import(arguments, evaluator);
  } catch (const NeedsSpecialization& needs) {
    const auto is_known = [&](int input) { return arguments.at(input).value.has_value(); };
    ensure((needs.static_sizes && has_symbols(arguments)) || !std::ranges::all_of(needs.values_of, is_known),
           "the importer asks for what it was given");
    needs_.static_sizes |= needs.static_sizes;
    for (const int input : needs.values_of) {
      if (std::ranges::count(needs_.values_of, input) == 0) needs_.values_of.push_back(input);
    }
    return nullptr;
  }
  check_not_stopped();
  passes::optimize(module, evaluator);
  check_not_stopped();
  const Function& function = module.functions.at(0);
  std::shared_ptr<Specialization> compiled(new Specialization{
      std::move(arguments), function.guards, to_string(module), {compiler_, function.body, precision_}});

  const std::scoped_lock lock(mutex_);
  ++compilations_;
  specializations_.push_front(compiled);
  if (specializations_.size() > kMaxSpecializations) specializations_.pop_back();
  return compiled;
}

std::vector<Argument> LoadedModel::arguments_for(Values values, bool exact) const {
  Symbols symbols;
  std::vector<Argument> arguments;
  for (size_t i = 0; i < values.size(); ++i) {
    const std::vector<int64_t>& shape = shape_of(*values[i]);
    Argument& argument = arguments.emplace_back(Argument{{inputs_[i].dtype, to_shape(shape)}, std::nullopt});
    if (std::ranges::count(needs_.values_of, i) > 0) {
      argument.value = to_literal(*values[i]);
    } else if (!exact && !needs_.static_sizes) {
      const std::vector<Dimension> declared = inputs_[i].shape.value_or(std::vector<Dimension>(shape.size()));
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        if (shape[axis] == 0 || std::holds_alternative<int64_t>(declared[axis])) continue;
        argument.type.shape[axis] = symbols.named(declared[axis], shape[axis]);
      }
    }
  }
  return arguments;
}

std::optional<LoadedModel::Binding> LoadedModel::find(Values values) {
  const std::scoped_lock lock(mutex_);
  for (auto candidate = specializations_.begin(); candidate != specializations_.end(); ++candidate) {
    if (auto symbols = (*candidate)->bind(values)) {
      specializations_.splice(specializations_.begin(), specializations_, candidate);
      return Binding{specializations_.front(), std::move(*symbols)};
    }
  }
  return std::nullopt;
}

LoadedModel::Binding LoadedModel::specialize(Values values, const std::stop_token& stop) {
  const std::scoped_lock compiling(compile_mutex_);
  const auto is_compiled = [&](const std::vector<Argument>& arguments) {
    const std::scoped_lock lock(mutex_);
    return std::ranges::any_of(specializations_, [&](const auto& known) { return known->arguments == arguments; });
  };
  for (bool exact = false;;) {
    if (std::optional<Binding> binding = find(values)) return std::move(*binding);
    const std::vector<Argument> arguments = arguments_for(values, exact);
    if (is_compiled(arguments)) {  // so this call breaks one of its guards
      ensure(!std::exchange(exact, true), "a model that was compiled for exact sizes refuses them");
      continue;
    }
    try {
      compile(arguments, stop);
    } catch (const SourceChanged&) {
      throw;
    } catch (const ModelError& error) {
      if (has_symbols(arguments)) {
        exact = true;  // which settles it, and puts numbers in the message
        continue;
      }
      std::string given;
      for (size_t i = 0; i < values.size(); ++i)
        given += fmt::format("{}{:?} is {}", i > 0 ? ", " : "", inputs_[i].name, arguments[i].type);
      fail<InputError>("the inputs do not fit the model ({}): {}", given, error.what());
    }
  }
}

Outputs LoadedModel::run(const std::vector<Input>& inputs, Destination destination, const std::stop_token& stop) {
  std::vector<const InputValue*> values = match_inputs(inputs_, inputs);
  std::list<InputValue> moved;
  for (const InputValue*& value : values) {
    const auto* array = std::get_if<Array>(value);
    if (!array || array->device() == device()) continue;
    const bool is_on_host = array->device().hal()->target().kind == Target::Kind::kCpu;
    value = &moved.emplace_back(is_on_host ? InputValue(array->host_view()) : asarray(*array, device()));
  }
  std::optional<Binding> binding = find(values);
  const auto [compiled, symbols] = binding ? std::move(*binding) : specialize(values, stop);
  std::vector<Array> arrays = compiled->executable.run({values, symbols, destination, stop});

  std::vector<Output> named;
  named.reserve(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) named.push_back({outputs_[i].name, std::move(arrays[i])});
  return Outputs(std::move(named));
}

ModelStats LoadedModel::stats() const {
  const std::scoped_lock lock(mutex_);
  ModelStats stats{.kernels_compiled = compiler_.programs_built(),
                   .specializations = compilations_,
                   .weight_bytes = compiler_.weight_bytes()};
  for (const auto& compiled : std::views::reverse(specializations_)) compiled->executable.add_stats(stats);
  return stats;
}

std::string LoadedModel::dump() const {
  const std::scoped_lock lock(mutex_);
  if (specializations_.empty()) return "The model is compiled when it is first called.\n";
  return specializations_.front()->text + specializations_.front()->executable.dump();
}

}  // namespace pumice::runtime
