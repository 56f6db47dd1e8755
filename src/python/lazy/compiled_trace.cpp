// A model that runs the traces of one structure.
#include "python/lazy/compiled_trace.hpp"

#include <algorithm>
#include <exception>

#include "execute/array_storage.hpp"
#include "model/assembly.hpp"
#include "python/interpreter.hpp"

namespace pumice::python::lazy {
namespace {

template <typename Element>
Element as(const Number& number) {
  return std::visit([](auto value) { return static_cast<Element>(value); }, number);
}

bool are_equal(const Number& a, const Number& b) {
  return a.index() == b.index() ? a == b : as<double>(a) == as<double>(b);
}

template <typename Element>
std::vector<std::byte> gather(std::span<const Number> numbers, std::span<const size_t> places) {
  std::vector<Element> elements;
  for (const size_t place : places) elements.push_back(as<Element>(numbers[place]));
  const auto bytes = std::as_bytes(std::span(elements));
  return {bytes.begin(), bytes.end()};
}

std::variant<HostView, Array> contents_of(const Value& leaf, const Device& device) {
  if (leaf.array && (!leaf.host || leaf.array->device() == device)) return *leaf.array;
  if (leaf.failure) throw InputError(*leaf.failure);
  const TensorView host = view_of(leaf.host);
  if (host.place != TensorView::Place::kHost || !host.type->native) throw Error("a graph reads a value that is empty");
  const auto* start = reinterpret_cast<const std::byte*>(host.address);  // NOLINT(performance-no-int-to-ptr)
  const auto bytes = static_cast<size_t>(element_count(host.shape) * host.type->bytes());
  return HostView(*host.type->native, leaf.layout->shape, {start, bytes});
}

}  // namespace

bool CompiledTrace::suits(const Trace& trace) const {
  for (size_t place = 0; place < leaders.size(); ++place) {
    if (!are_equal(trace.numbers[place], trace.numbers[leaders[place]])) return false;
  }
  return std::ranges::all_of(constants, [&](const auto& it) { return are_equal(trace.numbers[it.first], it.second); });
}

std::shared_ptr<execute::Completion> CompiledTrace::run(const Trace& trace, bool waits, bool may_donate,
                                                        Profile* profile) const {
  const std::vector<size_t> spent = may_donate ? trace.find_spent_leaves() : std::vector<size_t>();
  const std::vector<TensorInfo>& ports = model.inputs();
  std::vector<Input> inputs;
  inputs.reserve(ports.size());
  const auto add = [&](std::variant<HostView, Array> value) {
    inputs.push_back({ports.at(inputs.size()).name, std::move(value)});
  };
  const Device device = model.device();
  for (const ValuePtr& leaf : trace.leaves) add(contents_of(*leaf, device));
  for (const size_t leaf : spent) inputs[leaf].donate = true;
  std::vector<std::vector<std::byte>> packed;
  for (const std::vector<size_t>& places : vectors) {
    const DType dtype = ports.at(inputs.size()).dtype;
    const auto pack = dtype == DType::kF32 ? gather<float> : dtype == DType::kF64 ? gather<double> : gather<int64_t>;
    add(HostView(dtype, {std::ssize(places)}, packed.emplace_back(pack(trace.numbers, places))));
  }
  if (!trace.sizes.empty()) add(HostView(std::span(trace.sizes), {std::ssize(trace.sizes)}));

  // A call that has taken leaves over must deliver its results, even if it then ends in the exception of a signal.
  std::vector<Array> results;
  std::exception_ptr error;
  try {
    const WithoutGil unlocked;
    const Outputs outputs = model::start_updating(model, inputs, profile);
    if (waits && spent.empty()) outputs.begin()->value.wait();
    results.reserve(outputs.size());
    for (const Output& output : outputs) results.push_back(output.value);
    if (waits) results[0].wait();
  } catch (...) {
    error = std::current_exception();
  }
  std::shared_ptr<execute::Completion> end = results.empty() ? nullptr : execute::storage_of(results[0]).completion;
  std::vector<std::shared_ptr<Call>> done;
  done.reserve(results.size());
  for (size_t place = 0; place < results.size(); ++place) {
    trace.roots[place]->array = std::move(results[place]);
    done.push_back(std::move(trace.roots[place]->call));
  }
  if (error) std::rethrow_exception(error);
  return end;
}

}  // namespace pumice::python::lazy
