// The kernel that PyTorch calls for an operator: it finds the call's signature, and records the call.
#include "python/lazy/recorder.hpp"

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace pumice::python::lazy {
namespace {

constexpr size_t kMaxSignatures = 1 << 12;
// Larger numbers are masks, which the attention pass wants to see.
constexpr double kMaxPassedNumber = 1e18;

// The first word of each argument's part of a key.
enum Tag : uint8_t { kNone, kFalse, kTrue, kInteger, kFloat, kPassedInteger, kPassedFloat, kList, kTensor, kObject };

std::optional<int64_t> integer_in(nb::handle object) {
  if (!PyLong_CheckExact(object.ptr())) return std::nullopt;
  int overflow = 0;
  const int64_t integer = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  return overflow == 0 ? std::optional(integer) : std::nullopt;
}

// Whether it is a batched matmul, or a view of one.
bool holds_scores(nb::handle tensor) {
  const TensorView view = view_of(tensor);
  const Value* value = view.place == TensorView::Place::kDevice ? locate(tensor, view).cell->value.get() : nullptr;
  if (value == nullptr) return false;
  while (value->call && value->call->signature->kind == Signature::Kind::kView) value = value->call->inputs[0].get();
  return value->call && value->call->signature->kind == Signature::Kind::kBatchedMatmul;
}

nb::list list_of(std::span<const nb::handle> objects) {
  nb::list list;
  for (const nb::handle object : objects) list.append(object);
  return list;
}

}  // namespace

struct Recorder::Description {
  struct Operand {
    nb::object tensor;
    bool is_on_host = false;
  };

  Key key;
  std::vector<Operand> operands;
  bool has_stranger = false;  // a tensor that is neither on the device nor may be uploaded
};

Recorder::Recorder(Tape& tape, std::vector<Parameter> parameters, Traits traits, nb::object get_default_dtype)
    : tape_(tape),
      parameters_(std::move(parameters)),
      traits_(traits),
      get_default_dtype_(std::move(get_default_dtype)) {}

bool Recorder::passes(size_t place, nb::handle argument, std::vector<Number>& numbers) const {
  if (!parameters_[place].takes_number) return false;
  if (PyFloat_CheckExact(argument.ptr())) {
    const double number = PyFloat_AsDouble(argument.ptr());
    if (!(std::abs(number) < kMaxPassedNumber) || (number == 0 && std::signbit(number))) return false;
    numbers.emplace_back(number);
    return true;
  }
  const std::optional<int64_t> integer = integer_in(argument);
  if (!integer || std::abs(static_cast<double>(*integer)) >= kMaxPassedNumber) return false;
  const nb::handle usual = parameters_[place].default_value;
  if (!usual.is_none() && argument.equal(usual)) return false;
  numbers.emplace_back(*integer);
  return true;
}

void Recorder::describe(nb::handle argument, bool is_in_list, Description& description) {
  Key& key = description.key;
  PyObject* object = argument.ptr();
  if (object == Py_None || object == Py_False || object == Py_True) {
    key.push_back(object == Py_None ? kNone : object == Py_False ? kFalse : kTrue);
  } else if (const std::optional<int64_t> integer = integer_in(argument)) {
    key.insert(key.end(), {kInteger, *integer});
  } else if (PyFloat_CheckExact(object)) {
    key.insert(key.end(), {kFloat, std::bit_cast<int64_t>(PyFloat_AsDouble(object))});
  } else if (is_tensor(argument)) {
    const TensorView view = view_of(argument);
    const bool is_on_host = view.place == TensorView::Place::kHost;
    const bool may_be_uploaded = view.shape.empty() || (is_in_list && traits_.checks_indices);
    description.has_stranger |= view.place != TensorView::Place::kDevice && !(is_on_host && may_be_uploaded);
    description.operands.push_back({nb::borrow(argument), is_on_host});
    key.push_back(kTensor);
    append_layout(key, view.type, view.shape, view.strides);
  } else if (PyList_Check(object) || PyTuple_Check(object)) {
    const Py_ssize_t count = PySequence_Size(object);
    key.insert(key.end(), {kList, count});
    for (Py_ssize_t place = 0; place < count; ++place)
      describe(nb::steal(PySequence_GetItem(object, place)), true, description);
  } else {
    // Complex numbers that are equal may differ in the sign of a zero, which their text shows.
    const nb::object identity = PyComplex_Check(object) ? nb::make_tuple(nb::repr(argument)) : nb::borrow(argument);
    PyObject* known = PyDict_GetItemWithError(objects_.ptr(), identity.ptr());
    if (known == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
    key.insert(key.end(), {kObject, known != nullptr ? PyLong_AsLongLong(known) : ++objects_seen_});
    if (known == nullptr) objects_[identity] = key.back();
  }
}

SignaturePtr Recorder::infer(nb::handle self, std::span<const nb::handle> arguments, bool prefers_constants) const {
  nb::list are_passed;
  std::vector<Number> numbers;
  for (size_t place = 0; place < arguments.size(); ++place) are_passed.append(passes(place, arguments[place], numbers));
  const nb::object signature = self.attr("infer")(list_of(arguments), are_passed, prefers_constants);
  return signature.is_none() ? nullptr : nb::cast<SignaturePtr>(signature);
}

std::optional<Recorder::Recorded> Recorder::record_bound(nb::handle self, std::span<const nb::handle> arguments) {
  Description description;
  Key& key = description.key;
  key.reserve(64);
  description.operands.reserve(4);
  std::vector<Number> numbers;
  for (size_t place = 0; place < arguments.size(); ++place) {
    if (passes(place, arguments[place], numbers)) {
      key.push_back(std::holds_alternative<double>(numbers.back()) ? kPassedFloat : kPassedInteger);
    } else {
      describe(arguments[place], false, description);
    }
  }
  if (description.has_stranger) return std::nullopt;
  const bool prefers_constants = !numbers.empty() && !description.operands.empty() &&
                                 (traits_.prefers_constants || holds_scores(description.operands[0].tensor));
  key.insert(key.end(), {prefers_constants ? kTrue : kFalse, reinterpret_cast<intptr_t>(get_default_dtype_().ptr())});

  Recorded recorded;
  if (const auto known = signatures_.find(key); known != signatures_.end()) {
    recorded.signature = known->second;
  } else {
    recorded.signature = infer(self, arguments, prefers_constants);
    if (signatures_.size() >= kMaxSignatures) {
      std::exchange(signatures_, {});
      objects_.clear();
    }
    signatures_.emplace(std::move(key), recorded.signature);
  }
  if (!recorded.signature) return std::nullopt;

  std::vector<ValuePtr> inputs;
  inputs.reserve(description.operands.size() + 1);
  for (const auto& [tensor, is_on_host] : description.operands)
    inputs.push_back(is_on_host ? nb::cast<ValuePtr>(self.attr("upload")(tensor)) : tape_.read(tensor));
  if (traits_.is_random) inputs.push_back(nb::cast<ValuePtr>(self.attr("draw_key")()));
  recorded.results = tape_.record(recorded.signature, std::move(inputs), std::move(numbers));
  if (traits_.checks_indices && recorded.results[0]) self.attr("note_indices")(list_of(arguments), recorded.results[0]);
  return recorded;
}

std::optional<Recorder::Recorded> Recorder::record(nb::handle self, nb::handle args, nb::handle kwargs) {
  const auto given = static_cast<size_t>(PyTuple_Size(args.ptr()));
  if (given > parameters_.size()) throw nb::type_error("the operator takes fewer arguments");
  std::vector<nb::handle> arguments(parameters_.size());
  for (size_t place = 0; place < arguments.size(); ++place) {
    const Parameter& parameter = parameters_[place];
    PyObject* argument = place < given ? PyTuple_GetItem(args.ptr(), static_cast<Py_ssize_t>(place))
                         : kwargs      ? PyDict_GetItem(kwargs.ptr(), parameter.name.ptr())
                                       : nullptr;
    arguments[place] = argument != nullptr ? argument : parameter.default_value.ptr();
  }
  tape_.make_room(traits_.is_anchor);
  return record_bound(self, arguments);
}

nb::object Recorder::call(nb::handle self, nb::handle args, nb::handle kwargs) {
  std::optional<Recorded> recorded = record(self, args, kwargs);
  if (!recorded) return self.attr("fall_back")(args, kwargs ? nb::borrow(kwargs) : nb::dict());
  const auto tensor_at = [&](size_t place) {
    const LayoutPtr& layout = recorded->signature->results[place];
    return layout ? tape_.allocate(layout, std::move(recorded->results[place])) : nb::none();
  };
  if (!traits_.gives_list) return tensor_at(0);
  nb::list tensors;
  for (size_t place = 0; place < recorded->results.size(); ++place) tensors.append(tensor_at(place));
  return nb::tuple(tensors);
}

nb::list Recorder::for_each(nb::handle self, const nb::tuple& columns, bool writes, nb::handle otherwise) {
  if (columns.size() > parameters_.size()) throw nb::type_error("the operator takes fewer arguments");
  std::vector<nb::handle> arguments;
  for (const Parameter& parameter : parameters_) arguments.push_back(parameter.default_value);
  std::vector<std::pair<size_t, nb::tuple>> lists;
  for (size_t place = 0; place < columns.size(); ++place) {
    arguments[place] = columns[place];
    if (PyList_Check(arguments[place].ptr())) lists.emplace_back(place, nb::tuple(arguments[place]));
  }
  tape_.make_room();
  nb::list results;
  for (size_t row = 0; row < nb::len(nb::handle(columns[0])); ++row) {
    for (const auto& [place, list] : lists) arguments[place] = list[row];
    const bool is_on_device = view_of(arguments[0]).place == TensorView::Place::kDevice;
    std::optional<Recorded> recorded = is_on_device ? record_bound(self, arguments) : std::nullopt;
    if (recorded && !writes) {
      results.append(tape_.allocate(recorded->signature->results[0], std::move(recorded->results[0])));
    } else if (!recorded || !tape_.try_to_replace(arguments[0], recorded->results[0])) {
      results.append(otherwise(list_of(arguments)));
    }
  }
  return results;
}

}  // namespace pumice::python::lazy
