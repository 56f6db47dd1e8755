// The builder, for the front ends that are written in Python.
#include "python/recipe.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cxxabi.h>

#include <thread>

#include "base/visit.hpp"
#include "formats/recipe/recipe.hpp"
#include "python/interpreter.hpp"
#include "python/source_handle.hpp"

namespace pumice::python {
namespace {

using recipe::Draft;
using recipe::SizeId;
using recipe::Term;
using recipe::ValueId;

/// Anything but a plain value or a sequence stands for what its attribute `id` holds.
Term to_term(nb::handle object) {
  if (object.is_none()) return {};
  if (PyBool_Check(object.ptr())) return {nb::cast<bool>(object)};
  if (PyLong_Check(object.ptr())) return {nb::cast<int64_t>(object)};
  if (PyFloat_Check(object.ptr())) return {nb::cast<double>(object)};
  if (PyUnicode_Check(object.ptr())) return {nb::cast<std::string>(object)};
  if (nb::isinstance<ValueId>(object)) return {nb::cast<ValueId>(object)};
  if (nb::isinstance<SizeId>(object)) return {nb::cast<SizeId>(object)};
  if (!PyList_Check(object.ptr()) && !PyTuple_Check(object.ptr())) {
    return nb::hasattr(object, "id") ? to_term(object.attr("id")) : Term{nb::cast<DType>(object)};
  }
  std::vector<Term> items;
  for (const nb::handle item : object) items.push_back(to_term(item));
  return {std::move(items)};
}

nb::object to_object(const Term& term) {
  return match(
      term.content, [](const auto& plain) { return nb::cast(plain, nb::rv_policy::copy); },
      [](const HostView&) { return nb::none(); },
      [](const std::vector<Term>& items) {
        nb::list list;
        for (const Term& item : items) list.append(to_object(item));
        return nb::object(list);
      });
}

using Declaration = std::tuple<std::string, DType, std::optional<std::vector<Dimension>>>;

std::vector<TensorInfo> infos_of(const std::vector<Declaration>& declarations) {
  std::vector<TensorInfo> infos;
  infos.reserve(declarations.size());
  for (const auto& [name, dtype, shape] : declarations) infos.push_back({name, dtype, shape});
  return infos;
}

std::vector<ValueId> call_with_gil(nb::handle build, Draft& draft, const std::vector<ValueId>& parameters) {
  // The builder may fold constants, and the call around this must not ask for the GIL then to look for signals.
  const Activity uninterrupted({}, nullptr);
  const nb::gil_scoped_acquire locked;
  const nb::tuple arguments =
      nb::make_tuple<nb::rv_policy::reference>(&draft, nb::cast(parameters, nb::rv_policy::copy));
  PyObject* results = nullptr;
  try {
    results = PyObject_CallObject(build.ptr(), arguments.ptr());
  } catch (const abi::__forced_unwind&) {  // a daemon thread at exit, as in WithoutGil
    while (true) std::this_thread::sleep_for(std::chrono::hours(1));
  }
  if (results == nullptr) throw nb::python_error();
  return nb::cast<std::vector<ValueId>>(nb::steal(results));
}

SourceHandle open_recipe(const std::vector<Declaration>& inputs, const std::vector<Declaration>& outputs,
                         nb::handle build) {
  // The library copies and calls this without the GIL.
  const std::shared_ptr<PyObject> held(build.inc_ref().ptr(), [](PyObject* object) {
    const nb::gil_scoped_acquire locked;
    Py_DECREF(object);
  });
  const auto call = [held](Draft& draft, const std::vector<ValueId>& parameters) {
    return call_with_gil(held.get(), draft, parameters);
  };
  return {recipe::open({infos_of(inputs), infos_of(outputs), call})};
}

}  // namespace

void bind_recipes(nb::module_& module) {
  nb::class_<ValueId>(module, "ValueId").def_ro("index", &ValueId::index);
  nb::class_<SizeId>(module, "SizeId").def_ro("index", &SizeId::index);
  nb::class_<Draft>(module, "Draft")
      .def("call",
           [](Draft& self, std::string_view name, const nb::tuple& arguments) {
             return to_object(self.call(name, std::get<std::vector<Term>>(to_term(arguments).content)));
           })
      .def("constant", [](Draft& self, const nb::ndarray<nb::ro, nb::c_contig>& elements, DType dtype) {
        const HostView view(dtype, {elements.shape_ptr(), elements.shape_ptr() + elements.ndim()},
                            {static_cast<const std::byte*>(elements.data()), elements.nbytes()});
        return to_object(self.call("constant", {Term{view}}));
      });
  module.def("open_recipe", &open_recipe);
  module.def("rehearse", [](nb::handle build) {
    recipe::rehearse([&](Draft& draft) { build(nb::cast(draft, nb::rv_policy::reference)); });
  });
}

}  // namespace pumice::python
