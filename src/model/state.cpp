// The tensors that one model keeps on its device from call to call.
#include "model/state.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/check.hpp"

namespace pumice::model {
namespace {

using Cache = plan::State::Cache;

// A cache starts with the capacity for this many entries, unless they would take more than these bytes.
constexpr int64_t kFirstCapacity = 256;
constexpr int64_t kFirstCapacityBytes = int64_t{4} << 20;

// A sliding window moves back to offset 0 when it reaches the end. With this many times its length, that is rare.
constexpr int64_t kCapacityPerWindow = 4;

bool is_empty(std::span<const int64_t> shape) { return std::ranges::count(shape, 0) > 0; }

Array zeros(const Device& device, DType dtype, const std::vector<int64_t>& shape) {
  return asarray(HostView(dtype, shape, std::vector<std::byte>(execute::byte_count(dtype, shape))), device);
}

}  // namespace

StateStore::StateStore(Device device, std::span<const TensorInfo> states, std::span<const Variable> variables)
    : device_(std::move(device)), states_(states), variables_(variables), entries_(states.size()) {
  reset_all();
}

void StateStore::require_intact() const {
  if (damage_) fail<Error>("a call failed and left the state unusable until it is reset. The call said: {}", *damage_);
}

execute::Strided StateStore::elements_in(const execute::Lease& memory, std::vector<int64_t> shape,
                                         const CacheLayout& layout) {
  if (layout.capacity == 0) return execute::Strided::dense(*memory, shape);
  shape[layout.axis] = layout.capacity;
  execute::Strided elements = execute::Strided::dense(*memory, shape);
  elements.offset = layout.offset * elements.strides[layout.axis];
  return elements;
}

Array StateStore::read(size_t index) const {
  require_intact();
  const Entry& entry = entries_[index];
  const DType dtype = states_[index].dtype;
  if (entry.is_initial && index < variables_.size())
    return asarray(HostView{dtype, entry.shape, variables_[index].initial_value.bytes()}, device_);
  if (entry.is_initial || is_empty(entry.shape)) return zeros(device_, dtype, entry.shape);
  const std::shared_ptr<execute::Completion>& source = entry.source ? entry.source : donated_.last_call;
  if (entry.layout.capacity == 0) return execute::make_array(device_, dtype, entry.shape, entry.memory, source);
  return execute::copy_to_array(device_, dtype, entry.shape, elements_in(entry.memory, entry.shape, entry.layout),
                                source);
}

void StateStore::write(size_t index, const Array& value) {
  const execute::ArrayStorage& storage = execute::storage_of(value);
  entries_[index] = {false, storage.shape, storage.memory(), {}, storage.completion};
}

void StateStore::reset(size_t index) {
  Entry& entry = entries_[index];
  entry = {.memory = std::move(entry.memory), .layout = entry.layout};
  for (const Dimension& dimension : *states_[index].shape)
    entry.shape.push_back(std::holds_alternative<int64_t>(dimension) ? std::get<int64_t>(dimension) : 0);
}

void StateStore::reset_all() {
  for (size_t index = 0; index < entries_.size(); ++index) reset(index);
  forget_failures();
}

void StateStore::forget_failures() {
  donated_.last_call.reset();
  damage_.reset();
}

void StateStore::copy_from(const StateStore& other) {
  other.require_intact();
  for (size_t index = 0; index < entries_.size(); ++index) {
    if (!other.is_initial(index)) write(index, other.read(index));
  }
}

void StateStore::begin_call(const Interface& interface, std::span<const InputValue* const> inputs) {
  if (donated_.last_call && donated_.last_call->is_done()) {
    try {
      std::exchange(donated_.last_call, nullptr)->wait();
    } catch (const Error& error) {
      damage_ = error.what();
    }
  }
  require_intact();
  for (const size_t index : interface.state_indices) {
    if (!is_initial(index)) continue;
    const std::vector<Dimension>& declared = *states_[index].shape;
    for (size_t axis = 0; axis < declared.size(); ++axis) {
      if (const auto namesake = interface.input_axis_named(declared[axis]))
        entries_[index].shape[axis] = shape_of(*inputs[namesake->first])[namesake->second];
    }
  }
}

void StateStore::write_empty(const Interface& interface, size_t index, const std::vector<int64_t>& shape,
                             std::span<const InputValue* const> inputs) {
  const auto fits = [&](const Dimension& dimension, int64_t size) {
    if (const auto* fixed = std::get_if<int64_t>(&dimension)) return *fixed == size;
    const auto namesake = interface.input_axis_named(dimension);
    return !namesake || shape_of(*inputs[namesake->first])[namesake->second] == size;
  };
  Entry& entry = entries_[index];
  if (shape != entry.shape && std::ranges::equal(*states_[index].shape, shape, fits))
    entry = {false, shape, std::move(entry.memory), entry.layout};
}

StateStore::CacheLayout StateStore::choose_layout(const Interface& interface, const Entry& entry,
                                                  const plan::State& state, std::span<const int64_t> symbols) const {
  const Cache& cache = *state.cache;
  const CacheLayout& now = entry.layout;
  const int64_t end = cache.end.evaluate(symbols);
  const int64_t wanted = cache.offset_symbol ? kCapacityPerWindow * end : end;
  if (now.capacity > 0 && now.axis == cache.axis) {
    const bool may_stay = !entry.is_initial && (cache.offset_symbol || now.offset == 0);
    if (may_stay && now.offset + end <= now.capacity) return now;
    if (wanted <= now.capacity) return {cache.axis, now.capacity, 0};
  }

  Shape entry_bytes = state.before.shape;
  entry_bytes[cache.axis] = static_cast<int64_t>(size_of(state.before.dtype));
  const int64_t first = std::min(
      kFirstCapacity, kFirstCapacityBytes / std::max<int64_t>(1, element_count(entry_bytes).evaluate(symbols)));
  // We cannot tell which limits bound the past and which the new entries, so we reserve their sum.
  int64_t reserved = 1;
  for (const auto& [name, limit] : interface.max_dims) reserved += limit;
  if (wanted > reserved) reserved = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(wanted)));
  return {cache.axis, round_up(std::max(first, reserved), Cache::kCapacityUnit), 0};
}

// Of the caches that share their symbols, the first decides.
void StateStore::choose_layouts(const Interface& interface, const plan::Plan& plan,
                                std::vector<int64_t>& symbols) const {
  symbols.resize(plan.tensors[plan::Plan::kSymbols].elements.constant());
  for (size_t used = 0; used < plan.states.size(); ++used) {
    const std::optional<Cache>& cache = plan.states[used].cache;
    if (!cache || symbols[cache->capacity_symbol] != 0) continue;
    const CacheLayout layout =
        choose_layout(interface, entries_[interface.state_indices[used]], plan.states[used], symbols);
    symbols[cache->capacity_symbol] = layout.capacity / Cache::kCapacityUnit;
    if (cache->offset_symbol) symbols[*cache->offset_symbol] = layout.offset + 1;
  }
}

void StateStore::lay_out(Entry& entry, bool has_value, const plan::Plan& plan, const plan::State& state,
                         std::span<const int64_t> symbols) {
  CacheLayout layout;
  if (const std::optional<Cache>& cache = state.cache)
    layout = {cache->axis, cache->capacity().evaluate(symbols), cache->offset().evaluate(symbols)};
  const int64_t elements = plan.tensors[state.tensor].elements.evaluate(symbols);
  require<InputError>(elements <= kMaxElements, "inputs of these sizes need a state of {} elements; the most is {}",
                      elements, kMaxElements);
  uint64_t bytes = elements * size_of(state.before.dtype);
  const bool is_outgrown = entry.memory && entry.memory->size < bytes;
  const bool can_stay = entry.memory && !is_outgrown && execute::may_overwrite(device_, entry.memory);
  if (!can_stay || (has_value && layout != entry.layout)) {
    if (is_outgrown && !state.cache)  // it may well grow again
      bytes = std::max(bytes, std::min(bytes + bytes / 4, hal_of(device_)->target().max_buffer_bytes));
    if (!has_value) entry.memory.reset();
    execute::Lease memory = execute::allocate_array(device_, bytes);
    if (has_value) {
      execute::copy_elements(*hal_of(device_), state.before.dtype, entry.shape,
                             elements_in(entry.memory, entry.shape, entry.layout),
                             elements_in(memory, entry.shape, layout));
    }
    entry.memory = std::move(memory);
  }
  entry.layout = layout;
}

void StateStore::reserve(const Interface& interface, const plan::Plan& plan, std::vector<int64_t>& symbols) {
  choose_layouts(interface, plan, symbols);
  for (size_t used = 0; used < plan.states.size(); ++used) {
    if (plan.states[used].cache)
      lay_out(entries_[interface.state_indices[used]], false, plan, plan.states[used], symbols);
  }
}

execute::DonatedState& StateStore::donate(const Interface& interface, const plan::Plan& plan,
                                          std::vector<int64_t>& symbols) {
  choose_layouts(interface, plan, symbols);
  donated_.memory.clear();
  donated_.is_touched = false;
  for (size_t used = 0; used < plan.states.size(); ++used) {
    const size_t index = interface.state_indices[used];
    Entry& entry = entries_[index];
    if (entry.source) entry.source->wait();
    entry.source.reset();
    const bool has_value = !is_empty(entry.shape);
    if (has_value && entry.is_initial) {
      entry.memory.reset();
      entry.layout = {};
      entry.memory = execute::storage_of(read(index)).memory();
    }
    lay_out(entry, has_value, plan, plan.states[used], symbols);
    donated_.memory.push_back(entry.memory.get());
  }
  return donated_;
}

void StateStore::note_success(const Interface& interface, const plan::Plan& plan, const execute::Call& call) {
  for (size_t used = 0; used < plan.states.size(); ++used) {
    const plan::State& state = plan.states[used];
    std::vector<int64_t> shape = evaluate(state.after.shape, call.symbols);
    if (is_empty(shape)) {
      write_empty(interface, interface.state_indices[used], shape, call.inputs);
      continue;
    }
    Entry& entry = entries_[interface.state_indices[used]];
    entry.is_initial = false;
    entry.shape = std::move(shape);
    if (state.cache) entry.layout.offset += state.cache->dropped.evaluate(call.symbols);
  }
}

void StateStore::note_failure(const plan::Plan& plan, const Error& error) {
  if (donated_.is_touched && std::ranges::any_of(plan.states, &plan::State::overwrites)) damage_ = error.what();
}

}  // namespace pumice::model
