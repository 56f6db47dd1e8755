// What stands behind a Model: compilations that it shares with its clones, and state of its own.
#include "runtime/loaded_model.hpp"

#include <algorithm>
#include <chrono>
#include <list>
#include <utility>

#include "base/activity.hpp"
#include "base/check.hpp"
#include "formats/stablehlo/write.hpp"

namespace pumice::runtime {
namespace {

// Long enough for a GPU's clock to rise.
constexpr std::chrono::milliseconds kWarmUp(200);

std::shared_ptr<Executable> executable_of(const std::shared_ptr<Specialization>& compiled) {
  return {compiled, &compiled->executable};
}

}  // namespace

LoadedModel::LoadedModel(std::shared_ptr<const Functions> functions, size_t index, std::shared_ptr<Shared> shared)
    : functions_(std::move(functions)),
      index_(index),
      specializer_(functions_->specializers[index]),
      shared_(shared ? std::move(shared) : std::make_shared<Shared>(*functions_)),
      turn_(shared_->turn),
      state_(shared_->state) {}

LoadedModel::Shared::Shared(const Functions& functions)
    : state(functions.specializers[0]->device(), functions.states, functions.bundle.variables) {}

std::shared_ptr<LoadedModel> LoadedModel::load(Bundle bundle, const LoadOptions& options) {
  auto model = std::make_shared<LoadedModel>(std::make_shared<const Functions>(std::move(bundle), options), 0);
  for (const Bundle::Function& function : model->bundle().functions) model->function(function.name)->compile_ahead();
  model->bundle().files.while_unchanged([&] {
    for (const auto& [name, value] : model->bundle().saved.snapshot) {
      if (std::ranges::count(model->states(), name, &TensorInfo::name) > 0)  // its function may have been left out
        model->write_state(name, HostView{value.dtype(), value.shape(), value.bytes()});
    }
  });
  return model;
}

void LoadedModel::compile_ahead() {
  for (const std::shared_ptr<Specialization>& compiled : specializer_->compile_ahead()) {
    Executable& executable = compiled->executable;
    if (!executable.outlook().limits.empty() && interface().max_dims.empty()) continue;  // the first call will tell
    for (const std::vector<int64_t>& symbols : sizes_to_prepare(executable.plan(), executable.outlook())) {
      check_cancelled();
      has_state() ? state_.prepare(interface(), executable_of(compiled), symbols) : executable.prepare(symbols);
    }
  }
}

std::shared_ptr<LoadedModel> LoadedModel::function(std::string_view name) const {
  return std::make_shared<LoadedModel>(functions_, functions_->find(name), shared_);
}

std::shared_ptr<LoadedModel> LoadedModel::clone() {
  auto copy = std::make_shared<LoadedModel>(functions_, index_);
  const std::scoped_lock lock(turn_);
  copy->state_.copy_from(state_);
  return copy;
}

CallValues LoadedModel::values_of(std::span<const InputValue* const> inputs) const {
  const std::vector<plan::Feedback>& feedback = interface().feedback;
  CallValues values;
  values.shapes.reserve(inputs.size() + feedback.size());
  for (size_t parameter = 0, states = 0; parameter < inputs.size() + feedback.size(); ++parameter) {
    const bool is_state = states < feedback.size() && feedback[states].parameter == parameter;
    values.shapes.push_back(is_state ? &state_.shape(interface().slots[states++])
                                     : &shape_of(*inputs[parameter - states]));
  }
  values.literal = [this, inputs, &feedback](size_t parameter) {
    const auto state = std::ranges::lower_bound(feedback, parameter, {}, &plan::Feedback::parameter);
    const size_t states = state - feedback.begin();
    if (state != feedback.end() && state->parameter == parameter)
      return to_literal(state_.read(interface().slots[states]));
    return to_literal(*inputs[parameter - states]);
  };
  return values;
}

Outputs LoadedModel::run(const std::vector<Input>& inputs, Destination destination, Profiler* profiler) {
  std::vector<const InputValue*> values = match_inputs(interface().inputs, inputs);
  std::list<InputValue> moved;
  for (const InputValue*& value : values) {
    const auto* array = std::get_if<Array>(value);
    if (!array || array->device() == device()) continue;
    const bool is_on_host = array->device().hal()->target().kind == Target::Kind::kCpu;
    value = &moved.emplace_back(is_on_host ? InputValue(array->host_view()) : asarray(*array, device()));
  }

  std::unique_lock turn(turn_, std::defer_lock);
  if (has_state()) {
    turn.lock();
    state_.begin_call(interface(), values);
  }
  const auto [compiled, symbols] = specializer_->specialize(values_of(values));
  Call call{values, symbols, destination};
  call.serial = calls_++;
  call.profiler = profiler;
  std::vector<Array> arrays = !compiled     ? run_script(call)
                              : has_state() ? state_.run(interface(), executable_of(compiled), call)
                                            : compiled->executable.run(call);

  std::vector<Output> named;
  named.reserve(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) named.push_back({interface().outputs[i].name, std::move(arrays[i])});
  return Outputs(std::move(named));
}

// State goes in and comes out as any other array does, and changes only if the call succeeds.
std::vector<Array> LoadedModel::run_script(Call call) {
  std::vector<const InputValue*> values(call.inputs.begin(), call.inputs.end());
  std::list<InputValue> states;
  for (const plan::Feedback& link : interface().feedback)
    values.insert(values.begin() + static_cast<int64_t>(link.parameter),
                  &states.emplace_back(state_.read(interface().slots[states.size()])));
  const std::span<const InputValue* const> fed = std::exchange(call.inputs, values);
  std::vector<Array> results = specializer_->script()->run(call);

  const size_t outputs = interface().outputs.size();
  for (size_t i = 0; i < states.size(); ++i) {
    results[outputs + i].wait();
    if (results[outputs + i].size() > 0) check_value(interface().states[i], results[outputs + i]);
  }
  for (size_t i = 0; i < outputs && call.destination == Destination::kHost; ++i) {
    results[i].wait();
    if (device().hal()->target().kind != Target::Kind::kCpu) results[i] = asarray(results[i], get_device("cpu"));
  }
  for (size_t i = 0; i < states.size(); ++i) {
    const Array& next = results[outputs + i];
    const size_t slot = interface().slots[i];
    next.size() > 0 ? state_.write(slot, next) : state_.write_empty(interface(), slot, next.shape(), fed);
  }
  results.erase(results.begin() + static_cast<int64_t>(outputs), results.end());
  return results;
}

// Each run starts from a copy of the state as it is now, so all runs do the same work, and the model keeps its own.
Profile LoadedModel::profile(const std::vector<Input>& inputs, int runs) {
  require<InputError>(runs > 0, "a profile needs 1 or more runs, not {}", runs);
  const std::shared_ptr<LoadedModel> start = clone();
  LoadedModel copy(functions_, index_);
  Profiler profiler(device().info(), specializer_->source().node_types());
  const auto run_once = [&] {
    copy.state_.reset_all();
    copy.state_.copy_from(start->state_);
    profiler.begin_run();
    copy.run(inputs, Destination::kHost, &profiler);
  };
  run_once();  // which may compile
  const Target& target = device().hal()->target();
  if (target.kind != Target::Kind::kCpu && !target.is_emulated) {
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
  Array array = std::visit([&](const auto& given) { return asarray(given, device()); }, value);
  const std::scoped_lock lock(turn_);
  state_.write(index, std::move(array));
}

void LoadedModel::reset_state(std::optional<std::string_view> name) {
  const std::scoped_lock lock(turn_);
  name ? state_.reset(find_state(*name)) : state_.reset_all();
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

void LoadedModel::with_latest_recording(const std::function<void(const Recording&)>& visit) {
  if (ScriptRunner* script = specializer_->script()) {
    script->for_each_latest([&](const std::string&, const Executable& piece) { piece.pool().with_latest(visit); });
  } else if (has_state()) {
    const std::scoped_lock lock(turn_);
    state_.with_latest(interface(), visit);
  } else if (const std::shared_ptr<Specialization> compiled = specializer_->latest()) {
    compiled->executable.pool().with_latest(visit);
  }
}

ModelStats LoadedModel::stats() {
  ModelStats stats = specializer_->stats();
  if (ScriptRunner* script = specializer_->script()) script->count(stats);
  with_latest_recording([&](const Recording& recording) { recording.describe(stats); });
  return stats;
}

Function LoadedModel::function_for(const std::vector<std::vector<int64_t>>& shapes) {
  const std::vector<TensorInfo>& inputs = interface().inputs;
  require<InputError>(shapes.empty() || shapes.size() == inputs.size(), "there must be a shape for each input");
  std::vector<InputValue> blanks;
  for (const TensorInfo& input : inputs) {
    std::vector<int64_t> shape = shapes.empty() ? std::vector<int64_t>() : shapes[blanks.size()];
    for (size_t axis = 0; shapes.empty() && (!input.shape || axis < input.shape->size()); ++axis) {
      const int64_t* size = input.shape ? std::get_if<int64_t>(&(*input.shape)[axis]) : nullptr;
      if (!size)
        fail<UnsupportedError>("StableHLO is written for fixed shapes, but {:?} is {}", input.name,
                               describe_type(input));
      shape.push_back(*size);
    }
    blanks.emplace_back(HostView{input.dtype, std::move(shape), {}});
  }
  std::vector<const InputValue*> values;
  for (const InputValue& blank : blanks) values.push_back(&blank);
  const std::scoped_lock lock(turn_);
  state_.begin_call(interface(), values);
  return specializer_->function_for(values_of(values).shapes);
}

std::string LoadedModel::mlir(const std::vector<std::vector<int64_t>>& shapes) {
  return bundle().files.while_unchanged([&] { return stablehlo::write(function_for(shapes)); });
}

void LoadedModel::for_each_latest(const std::function<void(const std::string&, const Executable&)>& visit) {
  if (const std::shared_ptr<Specialization> compiled = specializer_->latest())
    visit(compiled->text, compiled->executable);
  if (ScriptRunner* script = specializer_->script()) script->for_each_latest(visit);
}

std::string LoadedModel::dump() {
  std::string text;
  for_each_latest(
      [&](const std::string& graph, const Executable& executable) { text += graph + to_string(executable.plan()); });
  if (text.empty()) return "The model is compiled when it is first called.\n";
  with_latest_recording([&](const Recording& recording) { text += recording.list_launches(); });
  return text;
}

}  // namespace pumice::runtime
