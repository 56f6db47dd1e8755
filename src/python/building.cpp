// Running Python code that builds a graph, and how the builder's types cross into that code.
#include "python/building.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include <thread>
#include <utility>

#include "execute/cpu_evaluator.hpp"
#include "python/source_handle.hpp"

namespace pumice::python {
namespace {

/// One run of a Python function on a builder, on this thread. The GIL must be held.
class Build {
 public:
  explicit Build(Builder& builder) : builder_(builder), outer_(std::exchange(innermost, this)) {}
  ~Build() { innermost = outer_; }
  Build(const Build&) = delete;
  Build& operator=(const Build&) = delete;

  static Builder* builder_numbered(uint64_t number) {
    return innermost != nullptr && innermost->number_ == number ? &innermost->builder_ : nullptr;
  }
  static uint64_t running_number() { return innermost != nullptr ? innermost->number_ : 0; }

  // Only a Python exception can pass through Python's frames, but the library tells its own by their class and their
  // members. So we keep what the builder throws, and `call` throws it again.
  static void keep_thrown(const std::exception_ptr& thrown, void* /*payload*/) {
    if (innermost != nullptr) innermost->thrown_ = thrown;
    try {
      std::rethrow_exception(thrown);
    } catch (const NeedsSpecialization&) {
      throw UnsupportedError("the graph needs sizes or values that only a call can tell");
    } catch (const NeedsHost&) {
      throw UnsupportedError("the graph needs values that only a run can tell");
    }
  }

  static void forget_thrown() {
    if (innermost != nullptr) innermost->thrown_ = nullptr;
  }

  nb::object call(nb::handle function, const nb::tuple& arguments) const {
    PyObject* result = nullptr;
    try {
      result = PyObject_CallObject(function.ptr(), arguments.ptr());
    } catch (...) {  // only the unwinding of a daemon thread at exit, as in WithoutGil
      while (true) std::this_thread::sleep_for(std::chrono::hours(1));
    }
    if (result != nullptr) return nb::steal(result);
    nb::python_error error;
    if (thrown_ && error.matches(PyExc_Exception)) std::rethrow_exception(thrown_);
    const nb::module_ errors = nb::module_::import_("pumice._errors");
    if (error.matches(errors.attr("ModelError"))) throw ModelError(nb::str(error.value()).c_str());
    if (error.matches(errors.attr("UnsupportedError"))) throw UnsupportedError(nb::str(error.value()).c_str());
    throw std::move(error);
  }

 private:
  static inline thread_local Build* innermost = nullptr;
  static inline uint64_t started = 0;

  Builder& builder_;
  Build* outer_;
  uint64_t number_ = ++started;
  std::exception_ptr thrown_;
};

using Declaration = std::tuple<std::string, DType, std::optional<std::vector<Dimension>>>;

std::vector<TensorInfo> infos_of(const std::vector<Declaration>& declarations) {
  std::vector<TensorInfo> infos;
  infos.reserve(declarations.size());
  for (const auto& [name, dtype, shape] : declarations) infos.push_back({name, dtype, shape});
  return infos;
}

SourceHandle source_of_function(const std::vector<Declaration>& inputs, const std::vector<Declaration>& outputs,
                                nb::handle function, bool starts_exact, const std::vector<std::string>& size_inputs) {
  // The library copies and drops this without the GIL.
  const std::shared_ptr<PyObject> held(function.inc_ref().ptr(), [](PyObject* object) {
    const nb::gil_scoped_acquire locked;
    Py_DECREF(object);
  });
  const auto build_graph = [held, count = outputs.size()](Builder& builder, const std::vector<Value>& parameters) {
    // The builder may fold constants, and the call around this must not ask for the GIL then to look for signals.
    const Activity uninterrupted({}, nullptr);
    const nb::gil_scoped_acquire locked;
    std::vector<Value> results = build_with(held.get(), builder, parameters);
    if (results.size() != count) throw Error("a front end gives other outputs than it declares");
    return results;
  };
  SizePolicy policy{starts_exact, {size_inputs.begin(), size_inputs.end()}};
  return {make_source(infos_of(inputs), infos_of(outputs), build_graph, std::move(policy))};
}

void rehearse(nb::handle function) {
  const execute::CpuEvaluator evaluator;
  std::vector<Guard> guards;
  Builder builder(evaluator, guards);
  builder.allow_reading(Reading::kAll, 0);
  const Build build(builder);
  build.call(function, nb::make_tuple(nb::steal(running_builder())));
}

template <typename Handle>
const Handle* handle_in(nb::handle object) noexcept {
  return nb::isinstance<Handle>(object) && nb::inst_ready(object) ? nb::inst_ptr<Handle>(object) : nullptr;
}

template <typename Handle>
nb::handle new_object(Handle handle) noexcept {
  return nb::detail::make_caster<Handle>::from_cpp(std::move(handle), nb::rv_policy::move, nullptr);
}

}  // namespace

Builder* builder_from(nb::handle object) noexcept {
  const auto* handle = handle_in<BuilderHandle>(object);
  return handle != nullptr ? Build::builder_numbered(handle->build) : nullptr;
}

std::optional<Value> value_from(nb::handle object) noexcept {
  const auto* handle = handle_in<ValueHandle>(object);
  Builder* builder = handle != nullptr ? Build::builder_numbered(handle->build) : nullptr;
  return builder != nullptr ? std::optional(Value(*builder, handle->ref)) : std::nullopt;
}

std::optional<Size> size_from(nb::handle object) noexcept {
  if (int64_t constant = 0; PyLong_Check(object.ptr()) && nb::try_cast(object, constant)) return constant;
  const auto* symbolic = handle_in<SymbolicSize>(object);
  return symbolic != nullptr ? std::optional(symbolic->size) : std::nullopt;
}

nb::handle running_builder() noexcept { return new_object(BuilderHandle{Build::running_number()}); }

nb::handle to_python(Value value) noexcept { return new_object(ValueHandle{Build::running_number(), value.ref()}); }

nb::handle to_python(const Size& size) noexcept {
  return size.is_constant() ? PyLong_FromLongLong(size.constant()) : new_object(SymbolicSize{size});
}

std::vector<Value> build_with(nb::handle function, Builder& builder, const std::vector<Value>& parameters) {
  const Build build(builder);
  return nb::cast<std::vector<Value>>(build.call(function, nb::make_tuple(nb::steal(running_builder()), parameters)));
}

void forget_thrown() noexcept { Build::forget_thrown(); }

void bind_building(nb::module_& module) {
  nb::register_exception_translator(Build::keep_thrown);
  module.def("make_source", &source_of_function, nb::arg("inputs"), nb::arg("outputs"), nb::arg("build"),
             nb::arg("starts_exact"), nb::arg("size_inputs"));
  module.def("rehearse", &rehearse);
}

}  // namespace pumice::python
