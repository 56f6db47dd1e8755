// A model's source, and the compilations of it that calls have needed.
#include "runtime/specializer.hpp"

#include <algorithm>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/log.hpp"
#include "base/timed_phase.hpp"
#include "graph/print.hpp"
#include "passes/passes.hpp"
#include "runtime/cpu_evaluator.hpp"

namespace pumice::runtime {
namespace {

constexpr size_t kMaxSpecializations = 16;
// A model that keeps asking for exact sizes or values does better as a script, where most of it can stay symbolic. That
// is soon clear if what it computes from them are sizes.
constexpr uint64_t kMaxCompilationsForSizes = 4;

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

bool has_symbols(std::span<const Argument> arguments) {
  return std::ranges::any_of(arguments, [](const Argument& argument) { return !is_static(argument.type.shape); });
}

}  // namespace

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

std::optional<std::vector<int64_t>> Specialization::bind(const CallValues& values) const {
  std::vector<int64_t> symbols;
  for (size_t i = 0; i < values.shapes.size(); ++i) {
    const std::vector<int64_t>& shape = *values.shapes[i];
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
    if (arguments[i].value && arguments[i].value != values.literal(i)) return std::nullopt;
  }
  if (!std::ranges::all_of(executable.outlook().guards, [&](const Guard& guard) { return guard.holds(symbols); }))
    return std::nullopt;
  return symbols;
}

Specializer::Specializer(std::shared_ptr<const Source> source, Interface interface, std::shared_ptr<Compiler> compiler,
                         Precision precision)
    : source_(std::move(source)),
      precision_(precision),
      interface_(std::move(interface)),
      compiler_(std::move(compiler)) {}

std::vector<std::shared_ptr<Specialization>> Specializer::compile_ahead() {
  const std::vector<TensorInfo>& parameters = interface_.parameters;
  if (!std::ranges::all_of(parameters, [](const TensorInfo& input) { return input.shape.has_value(); })) return {};
  const std::vector<Argument> arguments = declared_arguments(parameters, true);
  std::vector<std::shared_ptr<Specialization>> compiled;
  try {
    compiled.push_back(compile(arguments));
  } catch (const ModelError&) {
    if (!has_symbols(arguments)) throw;
    compiled.push_back(compile(declared_arguments(parameters, false)));  // one name may stand for two sizes
  }

  // The first call of a model with a cache finds that empty, which no symbol stands for.
  const std::vector<Argument> first = declared_arguments(interface_.parameters_at_first(), true);
  if (compiled[0] && !interface_.max_dims.empty() && first != arguments) {
    try {
      compiled.push_back(compile(first));
    } catch (const ModelError& error) {
      log_message(LogLevel::kDebug, fmt::format("the state must be set before the first call: {}", error.what()));
    }
  }
  std::erase(compiled, nullptr);
  return compiled;
}

void Specializer::turn_to_script() {
  compiler_->files().require_unchanged();  // or what is compiled would be dropped for what cannot be
  auto script = std::make_unique<ScriptRunner>(*source_, interface_.results, *compiler_, precision_);
  if (!script->is_ready()) return;
  const std::scoped_lock lock(mutex_);
  script_ = std::move(script);
  specializations_.clear();
}

ScriptRunner* Specializer::script() const {
  const std::scoped_lock lock(mutex_);
  return script_.get();
}

void Specializer::select_results(Function& function) const {
  std::vector<Port> ports = std::exchange(function.results, {});
  std::vector<Ref> results = std::exchange(function.body.results, {});
  ports.insert(ports.end(), function.parameters.begin(), function.parameters.end());
  for (uint32_t parameter = 0; parameter < function.body.parameter_count; ++parameter)
    results.push_back({parameter, 0});
  for (const size_t index : interface_.results) {
    function.results.push_back(ports[index]);
    function.body.results.push_back(results[index]);
  }
  for (const auto [parameter, result] : interface_.feedback) {
    const TensorType& before = function.body.parameter_type(parameter);
    const TensorType& after = function.body.type(function.body.results[result]);
    const bool is_left_alone = element_count(after.shape) == 0;
    require<InputError>(is_left_alone || (before.dtype == after.dtype && before.rank() == after.rank()),
                        "the output {:?} is {}, and so cannot be the state {:?}, which is {}",
                        function.results[result].name, after, function.parameters[parameter].name, before);
  }
}

std::vector<int64_t> Specializer::limits_of(std::span<const Argument> arguments) const {
  std::vector<int64_t> limits;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Shape& shape = arguments[i].type.shape;
    const std::vector<Dimension> declared =
        interface_.parameters[i].shape.value_or(std::vector<Dimension>(shape.size()));
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis].is_constant() || shape[axis].symbol_index() < std::ssize(limits)) continue;
      const auto* name = std::get_if<std::string>(&declared[axis]);
      limits.push_back(name && interface_.max_dims.contains(*name) ? interface_.max_dims.at(*name) : 0);
    }
  }
  return limits;
}

std::shared_ptr<Specialization> Specializer::compile(std::vector<Argument> arguments) {
  std::shared_ptr<Specialization> compiled =
      compiler_->files().while_unchanged([&] { return build(std::move(arguments)); });
  if (!compiled) return nullptr;
  const std::scoped_lock lock(mutex_);
  ++compilations_;
  specializations_.push_front(compiled);
  if (specializations_.size() > kMaxSpecializations) specializations_.pop_back();
  return compiled;
}

std::shared_ptr<Specialization> Specializer::build(std::vector<Argument> arguments) {
  const CpuEvaluator evaluator;
  Module module;
  try {
    check_cancelled();
    const TimedPhase phase("importing");
    module = source_->import(arguments, evaluator);
  } catch (const NeedsHost&) {
    turn_to_script();
    require<UnsupportedError>(script() != nullptr, "a size or axis depends on data that is computed at run time");
    return nullptr;
  } catch (const NeedsSpecialization& needs) {
    const auto is_known = [&](int input) { return arguments.at(input).value.has_value(); };
    ensure((needs.static_sizes && has_symbols(arguments)) || !std::ranges::all_of(needs.values_of, is_known),
           "the importer asks for what it was given");
    needs_.static_sizes |= needs.static_sizes;
    needs_.sizes_suffice |= needs.sizes_suffice;
    for (const int input : needs.values_of) {
      if (std::ranges::count(needs_.values_of, input) == 0) needs_.values_of.push_back(input);
    }
    return nullptr;
  }
  check_cancelled();
  select_results(module.functions.at(0));
  passes::optimize(module, evaluator, compiler_->target().fast_paths);
  check_cancelled();
  const Function& function = module.functions.at(0);
  SizeOutlook outlook{function.guards, limits_of(arguments)};
  // NOLINTNEXTLINE(modernize-make-shared): an Executable cannot be moved into place
  return std::shared_ptr<Specialization>(
      new Specialization{std::move(arguments),
                         to_string(module),
                         {*compiler_, function.body, precision_, std::move(outlook), interface_.feedback}});
}

std::vector<Argument> Specializer::arguments_for(const CallValues& values, bool exact) const {
  Symbols symbols;
  std::vector<Argument> arguments;
  for (size_t i = 0; i < values.shapes.size(); ++i) {
    const std::vector<int64_t>& shape = *values.shapes[i];
    Argument& argument =
        arguments.emplace_back(Argument{{interface_.parameters[i].dtype, to_shape(shape)}, std::nullopt});
    if (std::ranges::count(needs_.values_of, i) > 0) {
      argument.value = values.literal(i);
    } else if (!exact && !needs_.static_sizes) {
      const std::vector<Dimension> declared =
          interface_.parameters[i].shape.value_or(std::vector<Dimension>(shape.size()));
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        if (shape[axis] == 0 || std::holds_alternative<int64_t>(declared[axis])) continue;
        argument.type.shape[axis] = symbols.named(declared[axis], shape[axis]);
      }
    }
  }
  return arguments;
}

std::optional<Specializer::Binding> Specializer::find(const CallValues& values) {
  const std::scoped_lock lock(mutex_);
  for (auto candidate = specializations_.begin(); candidate != specializations_.end(); ++candidate) {
    if (auto symbols = (*candidate)->bind(values)) {
      specializations_.splice(specializations_.begin(), specializations_, candidate);
      return Binding{specializations_.front(), std::move(*symbols)};
    }
  }
  return std::nullopt;
}

Specializer::Binding Specializer::specialize(const CallValues& values) {
  if (std::optional<Binding> binding = find(values)) return std::move(*binding);
  const std::scoped_lock compiling(compile_mutex_);
  const auto is_compiled = [&](const std::vector<Argument>& arguments) {
    const std::scoped_lock lock(mutex_);
    return std::ranges::any_of(specializations_, [&](const auto& known) { return known->arguments == arguments; });
  };
  for (bool exact = false;;) {
    if (std::optional<Binding> binding = find(values)) return std::move(*binding);
    const bool keeps_asking = (needs_.static_sizes || !needs_.values_of.empty()) &&
                              compilations_ >= (needs_.sizes_suffice ? kMaxCompilationsForSizes : kMaxSpecializations);
    if (keeps_asking && !script() && interface_.feedback.empty()) turn_to_script();
    if (script()) return {};
    const std::vector<Argument> arguments = arguments_for(values, exact);
    if (is_compiled(arguments)) {  // so this call breaks one of its guards
      ensure(!std::exchange(exact, true), "a model that was compiled for exact sizes refuses them");
      continue;
    }
    try {
      compile(arguments);
    } catch (const SourceChanged&) {
      throw;
    } catch (const ModelError& error) {
      if (has_symbols(arguments)) {
        exact = true;  // which settles it, and puts numbers in the message
        continue;
      }
      std::string given;
      for (size_t i = 0; i < values.shapes.size(); ++i)
        given += fmt::format("{}{:?} is {}", i > 0 ? ", " : "", interface_.parameters[i].name, arguments[i].type);
      fail<InputError>("the inputs do not fit the model ({}): {}", given, error.what());
    }
  }
}

Function Specializer::function_for(std::span<const std::vector<int64_t>* const> shapes) const {
  std::vector<Argument> arguments;
  for (size_t i = 0; i < shapes.size(); ++i)
    arguments.push_back({{interface_.parameters[i].dtype, to_shape(*shapes[i])}, {}});
  const CpuEvaluator evaluator;
  constexpr std::string_view kRefusal = "the model is no single graph with fixed shapes, as values decide its sizes";
  try {
    Module module = source_->import(arguments, evaluator);
    select_results(module.functions.at(0));
    passes::optimize(module, evaluator, compiler_->target().fast_paths);
    return std::move(module.functions[0]);
  } catch (const NeedsSpecialization&) {
    fail<UnsupportedError>(kRefusal);
  } catch (const NeedsHost&) {
    fail<UnsupportedError>(kRefusal);
  }
}

ModelStats Specializer::stats() const {
  const std::scoped_lock lock(mutex_);
  ModelStats stats{.kernels_compiled = compiler_->programs_built(),
                   .specializations = compilations_,
                   .weight_bytes = compiler_->weight_bytes()};
  for (const auto& compiled : specializations_) stats.recordings += compiled->executable.recordings_made();
  return stats;
}

std::vector<std::vector<Argument>> Specializer::compiled_calls() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::vector<Argument>> calls;
  for (const auto& compiled : specializations_) calls.push_back(compiled->arguments);
  return calls;
}

std::shared_ptr<Specialization> Specializer::latest() const {
  const std::scoped_lock lock(mutex_);
  return specializations_.empty() ? nullptr : specializations_.front();
}

}  // namespace pumice::runtime
