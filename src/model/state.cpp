// The tensors that one model keeps on its device from call to call, and the recordings that are bound to them.
#include "model/state.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/check.hpp"

namespace pumice::model {
namespace {

using Cache = plan::State::Cache;

// For each function: a first call, the steps after it, and a change of mode or two.
constexpr size_t kMaxRunners = 4;

// A cache starts with this many places, unless they would take more than these bytes.
constexpr int64_t kFirstRoom = 256;
constexpr int64_t kFirstRoomBytes = int64_t{4} << 20;

// A window moves back to the start of its cache when it reaches the end. With this much room, that is rare.
constexpr int64_t kRoomPerWindow = 4;

bool is_empty(std::span<const int64_t> shape) { return std::ranges::count(shape, 0) > 0; }

Array zeros(const Device& device, DType dtype, const std::vector<int64_t>& shape) {
  auto storage = std::make_shared<execute::ArrayStorage>(execute::allocate_array(device, dtype, shape));
  if (!is_empty(shape)) hal_of(device)->write(storage->range, std::vector<std::byte>(storage->range.size));
  return Array(std::move(storage));
}

}  // namespace

State::State(Device device, std::span<const TensorInfo> states, std::span<const Variable> variables)
    : device_(std::move(device)),
      states_(states),
      variables_(variables),
      slots_(states.size()),
      buffers_(slots_.size()) {
  reset_all();
}

void State::require_intact() const {
  if (damage_) fail<Error>("a call failed and left the state unusable until it is reset. The call said: {}", *damage_);
}

Array State::read(size_t index) const {
  require_intact();
  const Slot& slot = slots_[index];
  const DType dtype = states_[index].dtype;
  if (slot.array) return *slot.array;
  if (slot.holds == Slot::Holds::kInitial && index < variables_.size())
    return asarray(HostView{dtype, slot.shape, variables_[index].initial_value.bytes()}, device_);
  if (slot.holds == Slot::Holds::kInitial) return zeros(device_, dtype, slot.shape);
  return execute::copy_to_array(device_, dtype, slot.shape, in_buffer(index), last_call_);
}

void State::write(size_t index, Array value) {
  slots_[index] = {Slot::Holds::kArray, value.shape(), value, slots_[index].housing};
}

void State::reset(size_t index) {
  Slot& slot = slots_[index] = {.housing = slots_[index].housing};
  for (const Dimension& dimension : *states_[index].shape)
    slot.shape.push_back(std::holds_alternative<int64_t>(dimension) ? std::get<int64_t>(dimension) : 0);
}

void State::reset_all() {
  for (size_t index = 0; index < slots_.size(); ++index) reset(index);
  last_call_.reset();
  damage_.reset();
}

void State::copy_from(const State& other) {
  other.require_intact();
  for (size_t index = 0; index < slots_.size(); ++index) {
    if (other.slots_[index].holds != Slot::Holds::kInitial) write(index, other.read(index));
  }
}

void State::begin_call(const Interface& interface, std::span<const InputValue* const> inputs) {
  if (last_call_ && last_call_->is_done()) {
    try {
      std::exchange(last_call_, nullptr)->wait();
    } catch (const Error& error) {
      damage_ = error.what();
    }
  }
  require_intact();
  for (const size_t index : interface.slots) {
    if (slots_[index].holds != Slot::Holds::kInitial) continue;
    const std::vector<Dimension>& declared = *states_[index].shape;
    for (size_t axis = 0; axis < declared.size(); ++axis) {
      if (const auto namesake = interface.input_axis_named(declared[axis]))
        slots_[index].shape[axis] = shape_of(*inputs[namesake->first])[namesake->second];
    }
  }
}

void State::write_empty(const Interface& interface, size_t index, const std::vector<int64_t>& shape,
                        std::span<const InputValue* const> inputs) {
  const auto fits = [&](const Dimension& dimension, int64_t size) {
    if (const auto* fixed = std::get_if<int64_t>(&dimension)) return *fixed == size;
    const auto namesake = interface.input_axis_named(dimension);
    return !namesake || shape_of(*inputs[namesake->first])[namesake->second] == size;
  };
  if (shape != slots_[index].shape && std::ranges::equal(*states_[index].shape, shape, fits))
    write(index, zeros(device_, states_[index].dtype, shape));
}

execute::Strided State::in_buffer(size_t index) const {
  const auto [axis, room, start] = slots_[index].housing;
  std::vector<int64_t> whole = slots_[index].shape;
  if (room > 0) whole[axis] = room;
  execute::Strided place = execute::Strided::dense({buffers_[index], 0, buffers_[index]->size()}, whole);
  if (room > 0) place.offset = start * place.strides[axis];
  return place;
}

void State::move_out(size_t index) {
  if (slots_[index].holds == Slot::Holds::kBuffer) write(index, read(index));
}

void State::move_in(size_t index) {
  Slot& slot = slots_[index];
  if (slot.holds == Slot::Holds::kBuffer || is_empty(slot.shape)) return;
  const Array value = read(index);
  value.wait();
  execute::copy_elements(*hal_of(device_), value.dtype(), slot.shape,
                         execute::Strided::dense(execute::storage_of(value).range, slot.shape), in_buffer(index));
  if (slot.holds == Slot::Holds::kArray) slot = {Slot::Holds::kBuffer, slot.shape, std::nullopt, slot.housing};
}

State::Housing State::choose_housing(const Interface& interface, size_t index, const plan::State& state,
                                     std::span<const int64_t> symbols) const {
  const Cache& cache = *state.cache;
  const Slot& slot = slots_[index];
  const Housing& now = slot.housing;
  const int64_t end = cache.end.evaluate(symbols);
  const bool may_stay = slot.holds == Slot::Holds::kBuffer && (cache.offset_symbol || now.start == 0);
  if (may_stay && now.axis == cache.axis && now.start + end <= now.room) return now;

  const int64_t wanted = cache.offset_symbol ? kRoomPerWindow * end : end;
  if (now.axis == cache.axis && wanted <= now.room) return {cache.axis, now.room, 0};
  Shape place = state.before.shape;
  place[cache.axis] = static_cast<int64_t>(size_of(state.before.dtype));
  const int64_t first =
      std::min(kFirstRoom, kFirstRoomBytes / std::max<int64_t>(1, element_count(place).evaluate(symbols)));
  int64_t reserved = 1;  // whichever of the limits are the past's and the call's own, this holds both
  for (const auto& [name, limit] : interface.max_dims) reserved += limit;
  if (wanted > reserved) reserved = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(wanted)));
  return {cache.axis, round_up(std::max(first, reserved), Cache::kCapacityUnit), 0};
}

std::shared_ptr<const compile::KernelSet> State::make_room(const Interface& interface, execute::Executable& executable,
                                                           std::vector<int64_t>& symbols, bool reserved) {
  const plan::Plan& plan = executable.plan();
  symbols.resize(plan.tensors[plan::Plan::kSymbols].elements.constant());
  for (size_t used = 0; used < plan.states.size(); ++used) {
    const std::optional<Cache>& cache = plan.states[used].cache;
    if (!cache || symbols[cache->capacity_symbol] != 0) continue;
    const Housing housing = choose_housing(interface, interface.slots[used], plan.states[used], symbols);
    symbols[cache->capacity_symbol] = housing.room / Cache::kCapacityUnit;
    if (cache->offset_symbol) symbols[*cache->offset_symbol] = housing.start + 1;
  }

  std::shared_ptr<const compile::KernelSet> kernels = executable.graph().kernels_for(symbols, reserved);
  for (size_t used = 0; used < plan.states.size(); ++used) {
    const plan::State& state = plan.states[used];
    const size_t index = interface.slots[used];
    const Housing housing = state.cache ? Housing{state.cache->axis, state.cache->capacity().evaluate(symbols),
                                                  state.cache->offset().evaluate(symbols)}
                                        : Housing{};
    const uint64_t bytes = plan::reserved_bytes(plan.tensors[state.tensor], kernels->capacity);
    const bool is_too_small = !buffers_[index] || buffers_[index]->size() < bytes;
    if (is_too_small || housing != slots_[index].housing) move_out(index);
    slots_[index].housing = housing;
    if (!is_too_small) continue;
    runners_.remove_if([&](const Runner& runner) { return std::ranges::count(runner.function->slots, index) > 0; });
    buffers_[index].reset();
    buffers_[index] = hal_of(device_)->allocate(bytes, hal::Memory::kDevice);
  }
  return kernels;
}

execute::RecordingPool& State::pool_for(const Interface& interface,
                                        const std::shared_ptr<execute::Executable>& executable) {
  const auto known = std::ranges::find(runners_, executable, &Runner::executable);
  if (known != runners_.end()) {
    runners_.splice(runners_.begin(), runners_, known);
  } else {
    runners_.emplace_front().executable = executable;
    runners_.front().function = &interface;
    size_t count = 0;
    runners_.remove_if([&](const Runner& runner) { return runner.function == &interface && ++count > kMaxRunners; });
  }
  return runners_.front().pool;
}

std::vector<std::shared_ptr<hal::Buffer>> State::buffers_of(const Interface& interface) const {
  std::vector<std::shared_ptr<hal::Buffer>> buffers;
  buffers.reserve(interface.slots.size());
  for (const size_t index : interface.slots) buffers.push_back(buffers_[index]);
  return buffers;
}

void State::prepare(const Interface& interface, const std::shared_ptr<execute::Executable>& executable,
                    std::vector<int64_t> symbols) {
  const std::shared_ptr<const compile::KernelSet> kernels = make_room(interface, *executable, symbols, true);
  pool_for(interface, executable).prepare(*kernels, [&] {
    return executable->record(kernels, execute::Destination::kHost, buffers_of(interface));
  });
}

std::vector<Array> State::run(const Interface& interface, const std::shared_ptr<execute::Executable>& executable,
                              execute::Call call) {
  const std::vector<plan::State>& states = executable->plan().states;
  std::vector<int64_t> symbols(call.symbols.begin(), call.symbols.end());
  const std::shared_ptr<const compile::KernelSet> kernels = make_room(interface, *executable, symbols, false);
  for (const size_t index : interface.slots) move_in(index);
  call.symbols = symbols;
  call.chain = &last_call_;

  std::vector<Array> results;
  try {
    results = pool_for(interface, executable).run(*kernels, call, [&] {
      return executable->record(kernels, call.destination, buffers_of(interface));
    });
  } catch (const Error& error) {
    if (std::ranges::any_of(states, &plan::State::overwrites)) damage_ = error.what();
    throw;
  }

  for (size_t used = 0; used < states.size(); ++used) {
    std::vector<int64_t> shape = evaluate(states[used].after.shape, symbols);
    if (is_empty(shape)) {
      write_empty(interface, interface.slots[used], shape, call.inputs);
      continue;
    }
    Slot& slot = slots_[interface.slots[used]];
    slot = {Slot::Holds::kBuffer, std::move(shape), std::nullopt, slot.housing};
    if (states[used].cache) slot.housing.start += states[used].cache->dropped.evaluate(symbols);
  }
  return results;
}

void State::with_latest(const Interface& interface, const std::function<void(const execute::Recording&)>& visit) {
  const auto latest = std::ranges::find(runners_, &interface, &Runner::function);
  if (latest != runners_.end()) latest->pool.with_latest(visit);
}

}  // namespace pumice::model
