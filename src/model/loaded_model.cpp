// What stands behind a Model: compilations that it shares with its clones, and state of its own.
#include "model/loaded_model.hpp"

#include <algorithm>
#include <chrono>
#include <list>
#include <utility>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "base/log.hpp"
#include "execute/profiler.hpp"

namespace pumice::model {
namespace {

// Long enough for a GPU's clock to rise.
constexpr std::chrono::milliseconds kWarmUp(200);

}  // namespace

LoadedModel::LoadedModel(std::shared_ptr<Functions> functions, size_t index, std::shared_ptr<Shared> shared)
    : functions_(std::move(functions)),
      index_(index),
      shared_(shared ? std::move(shared) : std::make_shared<Shared>(*functions_)),
      turn_(shared_->turn),
      state_(shared_->state) {}

LoadedModel::Shared::Shared(const Functions& functions)
    : state(functions.compiler.device(), functions.states, functions.bundle.variables) {}

std::shared_ptr<LoadedModel> LoadedModel::load(Bundle bundle, const LoadOptions& options) {
  auto model = std::make_shared<LoadedModel>(std::make_shared<Functions>(std::move(bundle), options), 0);
  for (const Bundle::Function& function : model->bundle().functions)
    model->with_function(function.name)->compile_ahead();
  model->bundle().files.while_unchanged([&] {
    for (const auto& [name, value] : model->bundle().saved.snapshot) {
      if (std::ranges::count(model->states(), name, &TensorInfo::name) > 0)  // its function may have been left out
        model->write_state(name, HostView{value.dtype(), value.shape(), value.bytes()});
    }
  });
  return model;
}

void LoadedModel::compile_ahead() try {
  for (const std::shared_ptr<const Specialization>& compiled : function().cache.compile_ahead()) {
    const std::shared_ptr<execute::Executable>& first = compiled->subgraphs[0];
    if (!compiled->symbol_places.empty() && interface().max_dims.empty()) continue;  // the first call will tell
    for (std::vector<int64_t>& symbols : compile::sizes_to_prepare(first->plan(), first->graph().outlook)) {
      check_cancelled();
      if (!first->plan().states.empty()) state_.reserve(interface(), first->plan(), symbols);
      first->prepare(symbols);
    }
  }
} catch (const NeedsHost&) {
  turn_to_script();
}

void LoadedModel::turn_to_script() {
  function().script.activate();
  function().cache.clear();
}

std::shared_ptr<LoadedModel> LoadedModel::with_function(std::string_view name) const {
  return std::make_shared<LoadedModel>(functions_, functions_->find(name), shared_);
}

std::shared_ptr<LoadedModel> LoadedModel::clone() {
  auto copy = std::make_shared<LoadedModel>(functions_, index_);
  const std::scoped_lock lock(turn_);
  copy->state_.copy_from(state_);
  return copy;
}

// An entry for each of the source's inputs, state included.
std::vector<CallInput> LoadedModel::describe(std::span<const InputValue* const> inputs) const {
  const std::vector<plan::Feedback>& feedback = interface().feedback;
  std::vector<CallInput> described;
  described.reserve(interface().parameters.size());
  for (size_t states = 0; const TensorInfo& parameter : interface().parameters) {
    const bool is_state = states < feedback.size() && feedback[states].parameter == described.size();
    described.push_back({parameter.dtype, is_state ? &state_.shape(interface().state_indices[states++])
                                                   : &shape_of(*inputs[described.size() - states])});
  }
  return described;
}

SpecializationCache::Binding LoadedModel::specialize(std::span<const InputValue* const> inputs) {
  const auto read = [&](size_t parameter) {
    const std::vector<plan::Feedback>& feedback = interface().feedback;
    const auto state = std::ranges::lower_bound(feedback, parameter, {}, &plan::Feedback::parameter);
    const size_t states = state - feedback.begin();
    if (state != feedback.end() && state->parameter == parameter)
      return to_literal(state_.read(interface().state_indices[states]));
    return to_literal(*inputs[parameter - states]);
  };
  std::vector<CallInput> described = describe(inputs);
  try {
    return function().cache.find_or_compile(described, read);
  } catch (const SourceChanged&) {
    throw;
  } catch (const ModelError& error) {
    std::vector<std::vector<int64_t>> shapes;
    for (const CallInput& input : described) shapes.push_back(*input.shape);
    refuse_inputs(interface().parameters, shapes, error.what());
  }
}

Outputs LoadedModel::run(const std::vector<Input>& inputs, execute::Destination destination,
                         execute::Profiler* profiler) {
  std::vector<const InputValue*> values = match_inputs(interface().inputs, inputs);
  std::list<InputValue> moved;
  for (const InputValue*& value : values) {
    const auto* array = std::get_if<Array>(value);
    if (!array || array->device() == device()) continue;
    const bool is_on_host = hal_of(array->device())->target().has_host_memory;
    // Through a view, as an array whose address has been handed out keeps its memory even if it is donated.
    if (is_on_host) array = &std::get<Array>(moved.emplace_back(array->reshape(array->shape())));
    value = &moved.emplace_back(is_on_host ? InputValue(array->host_view()) : asarray(*array, device()));
  }
  std::vector<const InputValue*> donated;
  for (const Input& input : inputs) {
    if (input.donate && std::holds_alternative<Array>(input.value)) donated.push_back(&input.value);
  }

  std::unique_lock turn(turn_, std::defer_lock);
  if (has_state()) {
    turn.lock();
    state_.begin_call(interface(), values);
  }
  execute::Call call{values, {}, destination, donated};
  call.serial = calls_++;
  call.profiler = profiler;
  std::vector<Array> arrays = dispatch(call);
  for (const InputValue* value : donated) execute::storage_of(std::get<Array>(*value)).donate();

  std::vector<Output> named;
  named.reserve(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) named.push_back({interface().outputs[i].name, std::move(arrays[i])});
  return Outputs(std::move(named));
}

void LoadedModel::prepare(const std::vector<Input>& inputs) {
  const std::scoped_lock lock(turn_);
  const auto [compiled, symbols] = specialize(match_inputs(interface().inputs, inputs));
  compiled->subgraphs[0]->prepare(symbols);
}

std::vector<Array> LoadedModel::dispatch(execute::Call call) {
  ScriptRunner& script = function().script;
  if (script.is_active()) return run_with_state_as_arrays(call, std::bind_front(&ScriptRunner::run, &script));
  const bool guesses_at_data = function().cache.guesses_at_data();
  try {
    const auto [compiled, symbols] = specialize(call.inputs);
    call.symbols = symbols;
    if (!has_state()) return run_subgraphs(*compiled, call);
    if (compiled->subgraphs.size() == 1) return run_with_state(*compiled->subgraphs[0], call);
    return run_with_state_as_arrays(call, std::bind_front(run_subgraphs, std::cref(*compiled)));
  } catch (const NeedsHost&) {
    turn_to_script();
  } catch (const SizesRefused& refusal) {  // the graph guessed at sizes, where a script knows them
    if (function().source.has_script()) {
      log_message(LogLevel::kDebug, fmt::format("the model now runs as a script: {}", refusal.what()));
      turn_to_script();
    } else {
      if (!guesses_at_data) throw;
      function().cache.stop_guessing_at_data();
    }
  }
  call.symbols = {};
  return dispatch(call);
}

std::vector<Array> LoadedModel::run_with_state(execute::Executable& executable, execute::Call call) {
  std::vector<int64_t> symbols(call.symbols.begin(), call.symbols.end());
  call.state = &state_.donate(interface(), executable.plan(), symbols);
  call.symbols = symbols;
  std::vector<Array> results;
  try {
    results = executable.run(call);
  } catch (const Error& error) {
    state_.note_failure(executable.plan(), error);
    throw;
  }
  state_.note_success(interface(), executable.plan(), call);
  return results;
}

// State goes in and comes out as any other array does, and changes only if the call succeeds.
std::vector<Array> LoadedModel::run_with_state_as_arrays(
    execute::Call call, const std::function<std::vector<Array>(const execute::Call&)>& run) {
  std::vector<const InputValue*> values(call.inputs.begin(), call.inputs.end());
  std::list<InputValue> states;
  for (const plan::Feedback& link : interface().feedback)
    values.insert(values.begin() + static_cast<int64_t>(link.parameter),
                  &states.emplace_back(state_.read(interface().state_indices[states.size()])));
  const std::span<const InputValue* const> fed = std::exchange(call.inputs, values);
  const bool is_for_host =
      std::exchange(call.destination, execute::Destination::kDevice) == execute::Destination::kHost;
  std::vector<Array> results = run(call);

  const size_t outputs = interface().outputs.size();
  for (size_t i = 0; i < states.size(); ++i) {
    results[outputs + i].wait();
    if (results[outputs + i].size() > 0) check_value(interface().states[i], results[outputs + i]);
  }
  for (size_t i = 0; i < outputs && is_for_host; ++i) {
    results[i].wait();
    if (!hal_of(device())->target().has_host_memory) {
      results[i] = asarray(results[i], get_device("cpu"));
    } else if (execute::storage_of(results[i]).is_shared()) {  // Python hands these out as the caller's to change
      results[i] = asarray(results[i].host_view(), device());
    }
  }
  for (size_t i = 0; i < states.size(); ++i) {
    const Array& next = results[outputs + i];
    const size_t index = interface().state_indices[i];
    next.size() > 0 ? state_.write(index, next) : state_.write_empty(interface(), index, next.shape(), fed);
  }
  results.erase(results.begin() + static_cast<int64_t>(outputs), results.end());
  return results;
}

// Each run starts from a copy of the state as it is now, so all runs do the same work, and the model keeps its own.
Profile LoadedModel::profile(const std::vector<Input>& inputs, int runs) {
  require<InputError>(runs > 0, "a profile needs 1 or more runs, not {}", runs);
  const std::shared_ptr<LoadedModel> start = clone();
  LoadedModel copy(functions_, index_);
  execute::Profiler profiler(device().info(), function().source.node_types());
  const auto run_once = [&] {
    copy.state_.reset_all();
    copy.state_.copy_from(start->state_);
    profiler.begin_run();
    copy.run(inputs, execute::Destination::kHost, &profiler);
  };
  run_once();  // which may compile
  const Target& target = hal_of(device())->target();
  if (!target.has_host_memory && !target.is_emulated) {
    for (const auto end = std::chrono::steady_clock::now() + kWarmUp; std::chrono::steady_clock::now() < end;)
      run_once();
  }
  profiler.clear();
  for (int run = 0; run < runs; ++run) run_once();
  return std::move(profiler).finish();
}

size_t LoadedModel::find_state(std::string_view name) const {
  const std::vector<TensorInfo>& states = functions_->states;
  const auto state = std::ranges::find(states, name, &TensorInfo::name);
  if (state == states.end())
    fail<InputError>("the model has no state named {:?}; it has {}", name, quoted_names(states));
  return state - states.begin();
}

Array LoadedModel::read_state(std::string_view name) {
  const std::scoped_lock lock(turn_);
  return state_.read(find_state(name));
}

void LoadedModel::write_state(std::string_view name, const InputValue& value) {
  const size_t index = find_state(name);
  check_value(states()[index], value);
  const Array array = std::visit([&](const auto& given) { return asarray(given, device()); }, value);
  const std::scoped_lock lock(turn_);
  state_.write(index, array);
}

void LoadedModel::reset_state(std::optional<std::string_view> name) {
  const std::scoped_lock lock(turn_);
  name ? state_.reset(find_state(*name)) : state_.reset_all();
}

void LoadedModel::trust_state() {
  const std::scoped_lock lock(turn_);
  state_.forget_failures();
}

std::vector<Variable> LoadedModel::changed_states(size_t count) {
  const std::scoped_lock lock(turn_);
  std::vector<Variable> changed;
  for (size_t index = 0; index < count; ++index) {
    if (state_.is_initial(index)) continue;
    Literal value = to_literal(state_.read(index));
    const bool is_variable = index < bundle().variables.size();
    if (is_variable && std::ranges::equal(value.bytes(), bundle().variables[index].initial_value.bytes())) continue;
    changed.push_back({states()[index].name, std::move(value)});
  }
  return changed;
}

std::vector<std::shared_ptr<execute::Executable>> LoadedModel::latest_subgraphs() const {
  std::vector<std::shared_ptr<execute::Executable>> subgraphs;
  const auto add_latest = [&](const SpecializationCache& cache) {
    const std::vector<std::shared_ptr<const Specialization>> kept = cache.kept();
    if (kept.empty()) return;
    std::ranges::copy_if(kept[0]->subgraphs, std::back_inserter(subgraphs), [](const auto& subgraph) {
      return !subgraph->plan().outputs.empty() || !subgraph->plan().states.empty();
    });
  };
  add_latest(function().cache);
  function().script.for_each_cache(add_latest);
  return subgraphs;
}

ModelStats LoadedModel::stats() {
  const compile::Compiler& compiler = functions_->compiler;
  ModelStats stats{.kernels_compiled = compiler.programs_built(), .weight_bytes = compiler.weight_bytes()};
  function().cache.count(stats);
  function().script.for_each_cache([&](const SpecializationCache& cache) { cache.count(stats); });
  for (const std::shared_ptr<execute::Executable>& subgraph : latest_subgraphs()) subgraph->describe(stats);
  return stats;
}

std::vector<Argument> LoadedModel::exact_arguments(const std::vector<std::vector<int64_t>>& shapes) {
  std::vector<InputValue> blanks;
  for (const TensorInfo& input : interface().inputs)
    blanks.emplace_back(HostView{input.dtype, shapes.at(blanks.size()), {}});
  std::vector<const InputValue*> values;
  for (const InputValue& blank : blanks) values.push_back(&blank);
  const std::scoped_lock lock(turn_);
  state_.begin_call(interface(), values);
  std::vector<Argument> arguments;
  for (const CallInput& input : describe(values)) arguments.push_back({{input.dtype, to_shape(*input.shape)}});
  return arguments;
}

}  // namespace pumice::model
