// pumice._native: the C++ interface, one to one. Converting arguments is left to the Python package.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <functional>
#include <list>
#include <numeric>

#include "base/internals.hpp"
#include "compile/content_hash.hpp"
#include "diagnostics/dumps.hpp"
#include "hal/hal.hpp"
#include "model/assembly.hpp"
#include "model/onnx_files.hpp"
#include "model/saving.hpp"
#include "pumice/pumice.hpp"
#include "python/generation.hpp"
#include "python/gguf_metadata.hpp"
#include "python/graph.hpp"
#include "python/interpreter.hpp"
#include "python/jax.hpp"
#include "python/lazy/bindings.hpp"
#include "python/source_handle.hpp"

namespace pumice::python {
namespace {

using ReleasesGil = nb::call_guard<WithoutGil>;

/// The memory of a row-major Python object, held in place for as long as this lives.
class Buffer {
 public:
  explicit Buffer(nb::handle object, int flags = PyBUF_C_CONTIGUOUS) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) throw nb::python_error();
  }
  ~Buffer() { PyBuffer_Release(&view_); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  std::span<std::byte> bytes() const { return {static_cast<std::byte*>(view_.buf), static_cast<size_t>(view_.len)}; }
  HostView as(DType dtype) const { return {dtype, {view_.shape, view_.shape + view_.ndim}, bytes()}; }

 private:
  Py_buffer view_ = {};
};

// The package hands this memory out as writable only where nothing else refers to the array.
int expose_bytes(PyObject* self, Py_buffer* view, int flags) {
  try {
    const auto bytes = nb::inst_ptr<Array>(self)->host_view().bytes;
    return PyBuffer_FillInfo(view, self, const_cast<std::byte*>(bytes.data()), std::ssize(bytes), 0, flags);
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_BufferError, error.what());
    view->obj = nullptr;
    return -1;
  }
}

/// NumPy cannot export bf16 through DLPack, so this relabels an array of its bits.
nb::ndarray<nb::array_api> bits_as_bfloat16(nb::handle owner) {
  const Buffer buffer(owner);
  const std::vector<int64_t> sizes = buffer.as(DType::kBF16).shape;
  const std::vector<size_t> shape(sizes.begin(), sizes.end());
  const nb::dlpack::dtype dtype = {
      .code = static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), .bits = 16, .lanes = 1};
  return {buffer.bytes().data(), shape.size(), shape.data(), owner, nullptr, dtype};
}

std::string string_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

/// Reads (address, shape), of row-major memory that the caller keeps alive.
HostView view_at(const nb::tuple& place, DType dtype) {
  auto shape = nb::cast<std::vector<int64_t>>(place[1]);
  const size_t size = std::accumulate(shape.begin(), shape.end(), size_of(dtype), std::multiplies());
  return {dtype, std::move(shape), {static_cast<const std::byte*>(PyLong_AsVoidPtr(nb::object(place[0]).ptr())), size}};
}

/// Takes (address, size) for each region of memory, which the caller keeps alive.
compile::ContentHash fingerprint(const nb::list& places) {
  std::vector<std::span<const std::byte>> regions;
  for (const nb::handle place : places)
    regions.emplace_back(static_cast<const std::byte*>(PyLong_AsVoidPtr(nb::object(place[0]).ptr())),
                         nb::cast<size_t>(place[1]));
  const WithoutGil unlocked;
  return compile::hash_of_all(regions);
}

/// Reads (name, element type, Array, buffer or place), and a fourth item if the Array is donated. A buffer is borrowed
/// for as long as `buffers` lives.
Input input_of(nb::handle item, std::list<Buffer>& buffers) {
  const auto argument = nb::cast<nb::tuple>(item);
  std::string name = string_of(nb::cast<nb::bytes>(argument[0]));
  const nb::object value = argument[2];
  if (nb::isinstance<Array>(value))
    return {.name = std::move(name), .value = nb::cast<Array>(value), .donate = argument.size() > 3};
  const auto dtype = nb::cast<DType>(argument[1]);
  if (nb::isinstance<nb::tuple>(value))
    return {.name = std::move(name), .value = view_at(nb::borrow<nb::tuple>(value), dtype)};
  return {.name = std::move(name), .value = buffers.emplace_back(value).as(dtype)};
}

std::vector<Input> inputs_of(const nb::list& arguments, std::list<Buffer>& buffers) {
  std::vector<Input> inputs;
  for (const nb::handle item : arguments) inputs.push_back(input_of(item, buffers));
  return inputs;
}

/// `Start` takes a model and its inputs, and gives Outputs.
template <auto Start>
std::vector<Array> call(const Model& model, const nb::list& arguments) {
  std::list<Buffer> buffers;
  const std::vector<Input> inputs = inputs_of(arguments, buffers);
  const WithoutGil unlocked;
  std::vector<Array> results;
  for (const Output& output : std::invoke(Start, model, inputs)) results.push_back(output.value);
  return results;
}

Outputs run_to_the_end(const Model& model, const std::vector<Input>& inputs) { return model.run(inputs); }

/// Waits, and gives `make_array(shape, dtypes[number], result)` by name. Python would add a fifth to a short call.
nb::dict run(const Model& model, const nb::list& arguments, const nb::tuple& names, nb::handle make_array,
             nb::handle dtypes) {
  nb::dict arrays;
  for (size_t place = 0; Array& result : call<run_to_the_end>(model, arguments)) {
    const nb::object shape = nb::cast(result.shape());
    const nb::object dtype = dtypes[nb::int_(static_cast<int>(result.dtype()))];
    arrays[names[place++]] = make_array(shape, dtype, nb::cast(std::move(result)));
  }
  return arrays;
}

Profile profile(const Model& model, const nb::list& arguments, int runs) {
  std::list<Buffer> buffers;
  const std::vector<Input> inputs = inputs_of(arguments, buffers);
  const WithoutGil unlocked;
  return model.profile(inputs, runs);
}

using Dims = std::map<std::string, int64_t>;

Model load_model(nb::handle source, bool is_path, const std::optional<Device>& device, Precision precision,
                 const Dims& dims, const Dims& max_dims, const std::optional<std::vector<nb::bytes>>& outputs,
                 const nb::dict& state, int candidates, const std::optional<nb::bytes>& function,
                 const nb::list& weights, Quantization quantize) {
  LoadOptions options = {.device = device, .precision = precision, .dims = dims, .max_dims = max_dims};
  options.quantize = quantize;
  if (outputs) std::ranges::transform(*outputs, std::back_inserter(options.outputs.emplace()), string_of);
  for (const auto [output, input] : state)
    options.state[string_of(nb::cast<nb::bytes>(output))] = string_of(nb::cast<nb::bytes>(input));
  if (candidates > 0) options.tune = {.candidates = candidates, .progress = WithoutGil::log_progress};
  if (function) options.function = string_of(*function);
  std::list<Buffer> buffers;
  options.weights = inputs_of(weights, buffers);
  const Buffer buffer(source);
  const std::span<const std::byte> bytes = buffer.bytes();
  const WithoutGil unlocked;
  if (is_path) return load(std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size()), options);
  return load(bytes, options);
}

/// Takes (name, Source, nesting) for each function.
Model assemble(const nb::list& functions, const nb::list& variables, const nb::list& weights,
               const std::optional<Device>& device, Precision precision) {
  std::vector<Bundle::Function> parts;
  for (const nb::handle part : functions)
    parts.push_back({string_of(nb::cast<nb::bytes>(part[0])), nb::cast<SourceHandle&>(part[1]).source,
                     nb::cast<std::string>(part[2])});
  std::list<Buffer> buffers;
  const std::vector<Input> initial = inputs_of(variables, buffers);
  const LoadOptions options = {.device = device, .precision = precision, .weights = inputs_of(weights, buffers)};
  const WithoutGil unlocked;
  return model::assemble(std::move(parts), initial, options);
}

/// The module, and the options that it leaves open.
nb::tuple pickle(const Model& model) {
  const model::Pickle pickled = [&] {
    const WithoutGil unlocked;
    return model::pickle(model);
  }();
  const nb::bytes module(nullptr, pickled.size);
  pickled.copy_to(static_cast<std::byte*>(const_cast<void*>(module.data())));
  return nb::make_tuple(module, pickled.precision, pickled.max_dims);
}

nb::dict dict_of(const DeviceInfo& info) {
  nb::dict result;
  result["device_id"] = info.device_id;
  result["name"] = readable(info.name);
  result["uri"] = info.uri;
  result["type"] = info.type;
  result["vendor"] = readable(info.vendor);
  result["memory_bytes"] = info.memory_bytes;
  result["uuid"] = info.uuid;
  return result;
}

nb::dict dict_of(const MemoryStats& stats) {
  nb::dict result;
  result["live_buffers"] = stats.live_buffers;
  result["live_bytes"] = stats.live_bytes;
  result["peak_bytes"] = stats.peak_bytes;
  result["reserved_bytes"] = stats.reserved_bytes;
  result["budget_bytes"] = stats.budget_bytes;
  return result;
}

nb::dict dict_of(const ModelStats& stats) {
  nb::list fallbacks;
  for (const std::string& node : stats.cpu_fallbacks) fallbacks.append(readable(node));
  nb::dict result;
  result["dispatches"] = stats.dispatches;
  result["barriers"] = stats.barriers;
  result["kernels_compiled"] = stats.kernels_compiled;
  result["recordings"] = stats.recordings;
  result["specializations"] = stats.specializations;
  result["weight_bytes"] = stats.weight_bytes;
  result["arena_bytes"] = stats.arena_bytes;
  result["cpu_fallbacks"] = fallbacks;
  return result;
}

template <typename Object, typename Result>
Result unlocked(const Object& object, Result (Object::*method)() const) {
  const WithoutGil guard;
  return (object.*method)();
}

void bind_devices(nb::module_& module) {
  nb::class_<Device>(module, "Device")
      .def_prop_ro("address", [](const Device& self) { return reinterpret_cast<uintptr_t>(Internals::of(self).get()); })
      .def("info", [](const Device& self) { return dict_of(self.info()); })
      .def("memory_stats", [](const Device& self) { return dict_of(unlocked(self, &Device::memory_stats)); })
      .def(
          "reset_peak", [](const Device& self) { Internals::of(self)->reset_peak(); }, ReleasesGil())
      .def("trim", &Device::trim, ReleasesGil());
  nb::class_<Driver>(module, "Driver")
      .def("name", &Driver::name)
      .def("query_available_devices",
           [](const Driver& self) {
             nb::list devices;
             for (const auto& info : unlocked(self, &Driver::query_available_devices)) devices.append(dict_of(info));
             return devices;
           })
      .def("create_device", &Driver::create_device, ReleasesGil())
      .def(
          "create_device_by_uri",
          [](const Driver& self, const std::string& uri) { return self.create_device_by_uri(uri); }, ReleasesGil());
  module.def("query_available_drivers", &query_available_drivers, ReleasesGil());
  module.def("get_driver", [](const std::string& name) { return get_driver(name); }, ReleasesGil());
  module.def("get_device", [](const std::string& uri, bool cache) { return get_device(uri, cache); }, ReleasesGil());
  module.def("get_first_device", &get_first_device, ReleasesGil());
}

void bind_arrays(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  for (int code = 0; code <= static_cast<int>(DType::kF8E8M0); ++code) {
    dtypes.value(std::string(name_of(static_cast<DType>(code))).c_str(), static_cast<DType>(code));
  }
  std::array<PyType_Slot, 2> slots = {{{.slot = Py_bf_getbuffer, .pfunc = reinterpret_cast<void*>(expose_bytes)}, {}}};
  nb::class_<Array>(module, "Array", nb::type_slots(slots.data()))
      .def_prop_ro("dtype", &Array::dtype)
      .def_prop_ro("shape", &Array::shape)
      .def("device", &Array::device)
      .def("is_donated", &Array::is_donated)
      .def("view", [](const Array& self) { return self.reshape(self.shape()); })
      .def("wait", &Array::wait, ReleasesGil())
      .def(
          "part",
          [](const Array& self, const std::vector<std::vector<int64_t>>& triples, std::vector<int64_t> shape) {
            std::vector<Range> ranges;
            for (const auto& triple : triples) ranges.push_back({triple.at(0), triple.at(1), triple.at(2)});
            return self.slice(ranges).reshape(std::move(shape));
          },
          ReleasesGil())
      .def("copy_to", [](const Array& self, nb::handle destination) {
        const Buffer buffer(destination, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
        const WithoutGil unlocked;
        self.copy_to(self.dtype(), buffer.bytes());
      });
  module.def("upload", [](nb::handle source, DType dtype, const Device& device) {
    const Buffer buffer(source);
    const WithoutGil unlocked;
    return asarray(buffer.as(dtype), device);
  });
  module.def(
      "transfer", [](const Array& array, const Device& device) { return asarray(array, device); }, ReleasesGil());
  module.def("fingerprint", &fingerprint);
  module.def("bits_as_bfloat16", &bits_as_bfloat16);
}

void bind_sources(nb::module_& module) {
  const nb::class_<SourceHandle> source(module, "Source");
  module.def("assemble", &assemble, nb::arg("functions"), nb::arg("variables"), nb::arg("weights"),
             nb::arg("device").none(), nb::arg("precision"));
}

void bind_models(nb::module_& module) {
  nb::enum_<Precision>(module, "Precision")
      .value("model", Precision::kModel)
      .value("f16", Precision::kF16)
      .value("f32", Precision::kF32)
      .value("bf16", Precision::kBF16);
  nb::enum_<Quantization>(module, "Quantization")
      .value("none", Quantization::kNone)
      .value("q4", Quantization::kQ4)
      .value("q8", Quantization::kQ8);
  nb::class_<TensorInfo>(module, "TensorInfo")
      .def_prop_ro("name", [](const TensorInfo& self) { return nb::bytes(self.name.data(), self.name.size()); })
      .def_ro("dtype", &TensorInfo::dtype)
      .def_prop_ro(
          "labels",
          [](const TensorInfo& self) -> nb::object {
            if (!self.labels) return nb::none();
            nb::list values;
            for (const auto& label : self.labels->values) {
              const auto* text = std::get_if<std::string>(&label);
              values.append(text != nullptr ? nb::object(readable(*text)) : nb::cast(std::get<int64_t>(label)));
            }
            return nb::make_tuple(self.labels->of == Labels::Of::kColumns ? "columns" : "elements", nb::tuple(values));
          })
      .def_prop_ro("shape", [](const TensorInfo& self) -> nb::object {
        if (!self.shape) return nb::none();
        nb::list shape;
        for (const Dimension& dimension : *self.shape) {
          const auto* name = std::get_if<std::string>(&dimension);
          shape.append(name != nullptr ? nb::object(readable(*name)) : nb::cast(dimension));
        }
        return nb::tuple(shape);
      });
  nb::class_<Profile>(module, "Profile")
      .def("to_text", [](const Profile& self, size_t top) { return readable(self.to_text(top)); })
      .def("to_csv", [](const Profile& self) { return readable(self.to_csv()); })
      .def("to_json", &Profile::to_json)
      .def("to_trace", &Profile::to_trace);
  nb::class_<Model>(module, "Model")
      .def("device", &Model::device)
      .def("inputs", &Model::inputs)
      .def("outputs", &Model::outputs)
      .def("start", &call<&Model::operator()>)
      .def("start_mapped", &call<model::start_mapped>)
      .def("run", &run)
      .def("functions",
           [](const Model& self) {
             nb::list names;
             for (const std::string& name : self.functions()) names.append(nb::bytes(name.data(), name.size()));
             return names;
           })
      .def("function", [](const Model& self, const nb::bytes& name) { return self.function(string_of(name)); })
      .def("nesting",
           [](const Model& self) { return nb::bytes(model::nesting_of(self).data(), model::nesting_of(self).size()); })
      .def("onnx_description", &model::onnx_description_of)
      .def("with_initializers_as_inputs",
           [](const Model& self, const std::vector<nb::bytes>& encoded) {
             std::set<std::string> names;
             for (const nb::bytes& name : encoded) names.insert(string_of(name));
             const WithoutGil unlocked;
             return model::with_initializers_as_inputs(self, names);
           })
      .def("mlir", &diagnostics::stablehlo_of, ReleasesGil())
      .def("states", &Model::states)
      .def("state",
           [](const Model& self, const nb::bytes& encoded) {
             const std::string name = string_of(encoded);
             const WithoutGil unlocked;
             return self.state(name);
           })
      .def("set_state",
           [](const Model& self, nb::handle argument) {
             std::list<Buffer> buffers;
             const Input input = input_of(argument, buffers);
             const WithoutGil unlocked;
             self.set_state(input.name, input.value);
           })
      .def(
          "reset_state",
          [](const Model& self, const std::optional<nb::bytes>& encoded) {
            const auto name = encoded ? std::optional(string_of(*encoded)) : std::nullopt;
            const WithoutGil unlocked;
            self.reset_state(name);
          },
          nb::arg("name").none())
      .def("profile", &profile)
      .def("tuning", [](const Model& self) { return to_json(unlocked(self, &Model::tuning)); })
      .def("clone", &Model::clone, ReleasesGil())
      .def("save",
           [](const Model& self, const nb::bytes& encoded, bool current_state) {
             const std::string path = string_of(encoded);
             const WithoutGil unlocked;
             self.save(path, {.current_state = current_state});
           })
      .def("pickle", &pickle)
      .def("stats", [](const Model& self) { return dict_of(unlocked(self, &Model::stats)); })
      .def("dump", [](const Model& self) { return readable(unlocked(self, &Model::dump)); });
  module.def("load", &load_model, nb::arg("source"), nb::arg("is_path"), nb::arg("device").none(), nb::arg("precision"),
             nb::arg("dims"), nb::arg("max_dims"), nb::arg("outputs").none(), nb::arg("state"), nb::arg("candidates"),
             nb::arg("function").none(), nb::arg("weights"), nb::arg("quantize") = Quantization::kNone);
}

}  // namespace
}  // namespace pumice::python

// NOLINTNEXTLINE(performance-unnecessary-value-param)
NB_MODULE(_native, module) {
  using namespace pumice::python;
  nb::set_leak_warnings(false);  // a daemon thread may rightly hold objects at exit
  translate_errors(nb::module_::import_("pumice._errors"));
  module.attr("VERSION") = PUMICE_VERSION;
  module.def("forward_messages", &forward_messages);
  module.def("note_main_thread", &note_main_thread);
  module.def("spare_unwound_threads", &spare_unwound_threads);
  module.def("flush_messages", [] {}, ReleasesGil());
  bind_devices(module);
  bind_arrays(module);
  bind_models(module);
  bind_sources(module);
  bind_gguf_metadata(module);
  bind_generation(module);
  bind_jax(module);
  bind_graph();
  lazy::bind();
}
