// pumice._lazy: what the PyTorch device does for every operator and every graph.
#include "python/lazy/bindings.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "execute/completion.hpp"
#include "python/interpreter.hpp"
#include "python/lazy/compiled_trace.hpp"
#include "python/lazy/recorder.hpp"
#include "python/lazy/views.hpp"

namespace pumice::python::lazy {
namespace {

using Integers = std::vector<int64_t>;

/// Reads (dtype, shape, strides), or None.
LayoutPtr layout_from(nb::handle tuple) {
  if (tuple.is_none()) return nullptr;
  return std::make_shared<Layout>(
      Layout{&element_type(tuple[0]), nb::cast<Integers>(tuple[1]), nb::cast<Integers>(tuple[2])});
}

LayoutPtr strided_layout_from(nb::handle tuple) {
  LayoutPtr layout = layout_from(tuple);
  if (!layout || layout->strides.size() != layout->shape.size())
    throw std::runtime_error("a tensor needs a stride for each of its sizes");
  return layout;
}

nb::object tuple_or_none(const LayoutPtr& layout) { return layout ? tuple_of(*layout) : nb::none(); }

void require_all(std::span<const ValuePtr> values) {
  if (std::ranges::count(values, nullptr) > 0) throw nb::type_error("a value is None");
}

// Python's own weak references would follow the wrapper, which may go while the value lives on.
struct WeakValue {
  std::weak_ptr<Value> value;
};

struct Completion {
  std::shared_ptr<execute::Completion> end;
};

void bind_values(nb::module_& module) {
  module.def("connect_to_pytorch", &connect_to_pytorch);
  nb::class_<WeakValue>(module, "WeakLazy").def("__call__", [](const WeakValue& self) { return self.value.lock(); });
  nb::class_<Value>(module, "Lazy")
      .def(nb::new_([](nb::handle dtype, Integers shape) {
        return std::make_shared<Value>(std::make_shared<Layout>(Layout{&element_type(dtype), std::move(shape), {}}));
      }))
      .def_prop_ro("dtype", [](const Value& self) { return self.layout->type->dtype; })
      .def_prop_ro("shape", [](const Value& self) { return tuple_of(self.layout->shape); })
      .def_prop_ro("is_waiting", [](const Value& self) { return self.call != nullptr; })
      .def_prop_rw(
          "array", [](const Value& self) { return self.array; },
          [](Value& self, Array array) { self.array = std::move(array); }, nb::rv_policy::move)
      .def_prop_rw(
          "host", [](const Value& self) { return self.host ? self.host : nb::none(); },
          [](Value& self, nb::object host) {
            if (!self.host) self.host = std::move(host);  // a graph on another thread may be reading the first
          })
      .def_rw("channels", &Value::channels)
      .def_ro("failure", &Value::failure)
      .def("fail",
           [](Value& self, std::string failure) {
             self.failure = std::move(failure);
             std::exchange(self.call, nullptr);
           })
      .def("weak", [](Value& self) { return WeakValue{self.weak_from_this()}; })
      .def("is_small_integer_work", &is_small_integer_work);
  nb::class_<Cell>(module, "Cell")
      .def_rw("nbytes", &Cell::bytes)
      .def_prop_ro("value", [](const Cell& self) { return self.value; })
      .def_prop_ro("layout", [](const Cell& self) { return tuple_or_none(self.layout); })
      .def(
          "restore",
          [](Cell& self, ValuePtr value, nb::handle layout) {
            self.layout = value ? strided_layout_from(layout) : nullptr;
            self.value.swap(value);
          },
          nb::arg("value").none(), nb::arg("layout").none())
      .def("replace",
           [](Cell& self, const ValuePtr& expected, ValuePtr value, nb::handle tuple) {
             LayoutPtr layout = strided_layout_from(tuple);
             if (self.value != expected) return;
             self.layout = std::move(layout);
             self.value.swap(value);
           })
      .def("tensor", [](Cell& self, nb::handle layout) {
        return tensor_over(self.shared_from_this(), *strided_layout_from(layout));
      });
  module.def("cell_at", [](uint64_t address) {
    Cell* cell = locate(address).cell;
    return cell != nullptr ? cell->shared_from_this() : nullptr;
  });
  module.def("cell_of", [](nb::handle tensor) { return locate(tensor, view_of(tensor)).cell->shared_from_this(); });

  nb::enum_<Signature::Kind>(module, "Kind")
      .value("other", Signature::Kind::kOther)
      .value("view", Signature::Kind::kView)
      .value("batched_matmul", Signature::Kind::kBatchedMatmul)
      .value("convolution", Signature::Kind::kConvolution);
  nb::class_<Signature>(module, "Signature")
      .def("__init__", [](Signature* self, nb::object form, Integers sizes, nb::handle layouts, Signature::Kind kind) {
        Signature made{std::move(form), std::move(sizes), {}, kind};
        for (const nb::handle item : layouts) {
          const LayoutPtr& layout = made.results.emplace_back(layout_from(item));
          if (layout && kind != Signature::Kind::kView)
            made.result_bytes += element_count(layout->shape) * layout->type->bytes();
        }
        new (self) Signature(std::move(made));
      });
}

void bind_tape(nb::module_& module) {
  nb::class_<Tape>(module, "Tape")
      .def(nb::init<>())
      .def_rw("on_full", &Tape::flush)
      .def_rw("on_piece", &Tape::end_piece)
      .def_rw("piece_calls", &Tape::piece_calls)
      .def_rw("read_slowly", &Tape::read_slowly)
      .def_rw("view_signature", &Tape::view_signature)
      .def_rw("calls", &Tape::calls)
      .def_rw("bytes", &Tape::bytes)
      .def_rw("max_calls", &Tape::max_calls)
      .def_rw("max_bytes", &Tape::max_bytes)
      .def_ro("calls_ever", &Tape::calls_ever)
      .def_rw("keeps_overwritten", &Tape::keeps_overwritten)
      .def(
          "record",
          [](Tape& self, const SignaturePtr& signature, std::vector<ValuePtr> inputs, std::vector<Number> numbers) {
            require_all(inputs);
            self.make_room();
            return self.record(signature, std::move(inputs), std::move(numbers));
          },
          nb::arg("signature"), nb::arg("inputs"), nb::arg("numbers") = std::vector<Number>())
      .def("store", [](Tape& self, Cell& cell, ValuePtr value,
                       nb::handle layout) { self.store(cell, std::move(value), strided_layout_from(layout)); })
      .def(
          "allocate",
          [](Tape& self, nb::handle layout, ValuePtr value) {
            return self.allocate(strided_layout_from(layout), std::move(value));
          },
          nb::arg("layout"), nb::arg("value").none() = nb::none())
      .def("read", &Tape::read)
      .def("try_to_replace", &Tape::try_to_replace)
      .def("waiting_values", &Tape::waiting_values)
      .def("waiting_images", &Tape::waiting_images)
      .def("overwritten",
           [](const Tape& self) {
             nb::list entries;
             for (const auto& [cell, value, layout] : std::vector(self.overwritten))
               entries.append(nb::make_tuple(cell.lock(), value, tuple_of(*layout)));
             return entries;
           })
      .def("lengths", [](const Tape& self) { return std::pair(self.waiting_count(), self.overwritten.size()); })
      .def("forget", &Tape::forget)
      .def("trace", [](const Tape& self, std::vector<ValuePtr> more) {
        std::ranges::move(self.waiting_values(), std::back_inserter(more));
        return Trace(std::move(more));
      });
}

void bind_recorder(nb::module_& module) {
  using Self = nb::pointer_and_handle<Recorder>;
  nb::class_<Recorder>(module, "Recorder")
      .def(
          "__init__",
          [](Recorder* self, Tape& tape, const nb::list& listed, nb::object get_default_dtype, bool gives_list,
             bool is_random, bool checks_indices, bool prefers_constants, bool is_anchor) {
            std::vector<Recorder::Parameter> parameters;
            for (const nb::handle it : listed) parameters.push_back({it[0], it[1], nb::cast<bool>(it[2])});
            new (self) Recorder(tape, std::move(parameters),
                                {gives_list, is_random, checks_indices, prefers_constants, is_anchor},
                                std::move(get_default_dtype));
          },
          nb::arg("tape"), nb::arg("parameters"), nb::arg("get_default_dtype"), nb::arg("gives_list"),
          nb::arg("is_random"), nb::arg("checks_indices"), nb::arg("prefers_constants"), nb::arg("is_anchor"),
          nb::keep_alive<1, 2>())
      .def("__call__",
           [](Self self, const nb::args& args, const nb::kwargs& kwargs) { return self.p->call(self.h, args, kwargs); })
      .def("record",
           [](Self self, nb::handle args, const nb::dict& kwargs) -> nb::object {
             const auto recorded = self.p->record(self.h, nb::tuple(args), kwargs);
             if (!recorded) return nb::none();
             return nb::make_tuple(nb::find(*recorded->signature).attr("layouts"), recorded->results);
           })
      .def("for_each", [](Self self, const nb::tuple& columns, bool writes, nb::handle otherwise) {
        return self.p->for_each(self.h, columns, writes, otherwise);
      });
}

void bind_views(nb::module_& module) {
  nb::class_<Viewer>(module, "Viewer")
      .def(nb::init<nb::object, nb::object, nb::object>())
      .def("as_strided", &Viewer::as_strided, nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("view", &Viewer::view);
}

// What `last_mlir` needs of a trace, which holds no value alive.
struct Summary {
  std::shared_ptr<Structure> structure;
  std::vector<LayoutPtr> leaves;
  Integers sizes;
  std::vector<Number> numbers;
};

void bind_traces(nb::module_& module) {
  nb::class_<Structure>(module, "PackedStructure")
      .def("__hash__", [](const Structure& self) { return static_cast<Py_hash_t>(self.hash); })
      .def("__eq__", &Structure::operator==, nb::is_operator())
      .def("unpack", &Structure::unpack);
  nb::class_<Summary>(module, "Summary")
      .def_ro("structure", &Summary::structure)
      .def_ro("sizes", &Summary::sizes)
      .def_ro("numbers", &Summary::numbers)
      .def("leaf_shapes", [](const Summary& self) {
        nb::list shapes;
        for (const LayoutPtr& leaf : self.leaves) shapes.append(tuple_of(leaf->shape));
        return shapes;
      });
  nb::class_<Trace>(module, "Trace")
      .def(nb::init<std::vector<ValuePtr>>())
      .def("__bool__", [](const Trace& self) { return !self.roots.empty(); })
      .def_ro("structure", &Trace::structure)
      .def_ro("roots", &Trace::roots)
      .def_ro("leaves", &Trace::leaves)
      .def("summary", [](const Trace& self) {
        Summary summary{self.structure, {}, self.sizes, self.numbers};
        for (const ValuePtr& leaf : self.leaves) summary.leaves.push_back(leaf->layout);
        return summary;
      });
  module.def("spoil", [](const std::vector<ValuePtr>& values) {
    require_all(values);
    spoil(values);
  });
  nb::class_<Completion>(module, "Completion").def("wait", [](const Completion& self) {
    const WithoutGil unlocked;
    if (self.end) self.end->wait();
  });
  nb::class_<CompiledTrace>(module, "CompiledTrace")
      .def(nb::init<Model, std::vector<size_t>, std::vector<std::pair<size_t, Number>>,
                    std::vector<std::vector<size_t>>>())
      .def("suits", &CompiledTrace::suits)
      .def("run", [](const CompiledTrace& self, const Trace& trace, bool waits,
                     bool may_donate) { return Completion{self.run(trace, waits, may_donate)}; })
      .def("profile", [](const CompiledTrace& self, const Trace& trace, bool may_donate) {
        Profile profile;
        self.run(trace, true, may_donate, &profile);
        return profile;
      });
}

}  // namespace

void bind() {
  PyObject* added = PyImport_AddModule("pumice._lazy");
  if (added == nullptr) throw nb::python_error();
  auto module = nb::borrow<nb::module_>(added);
  for (const auto bind_part : {bind_values, bind_tape, bind_recorder, bind_views, bind_traces}) bind_part(module);
}

}  // namespace pumice::python::lazy
