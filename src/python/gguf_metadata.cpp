// A GGUF file's metadata, as Python's values.
#include "python/gguf_metadata.hpp"

#include "formats/language/gguf.hpp"
#include "python/interpreter.hpp"

namespace pumice::python {
namespace {

// Bytes that are not UTF-8 become lone surrogates, from which they can be had again.
nb::object text_of(const std::string& bytes) {
  PyObject* text = PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "surrogateescape");
  if (text == nullptr) throw nb::python_error();
  return nb::steal(text);
}

nb::object object_of(const nlohmann::json& value) {
  if (value.is_string()) return text_of(value.get_ref<const std::string&>());
  if (value.is_boolean()) return nb::bool_(value.get<bool>());
  if (value.is_number_unsigned()) return nb::int_(value.get<uint64_t>());
  if (value.is_number_integer()) return nb::int_(value.get<int64_t>());
  if (value.is_number_float()) return nb::float_(value.get<double>());
  nb::list items;
  for (const nlohmann::json& item : value) items.append(object_of(item));
  return items;
}

nb::dict read_gguf_metadata(nb::handle path) {
  PyObject* converted = nullptr;
  if (PyUnicode_FSConverter(path.ptr(), static_cast<void*>(&converted)) == 0) throw nb::python_error();
  const auto encoded = nb::steal<nb::bytes>(converted);
  const std::string name(encoded.c_str(), encoded.size());
  const nlohmann::json metadata = [&] {
    const WithoutGil unlocked;
    return language::read_gguf_metadata(name);
  }();
  nb::dict result;
  for (const auto& [key, value] : metadata.items()) result[text_of(key)] = object_of(value);
  return result;
}

}  // namespace

void bind_gguf_metadata(nb::module_& module) { module.def("read_gguf_metadata", &read_gguf_metadata, nb::arg("path")); }

}  // namespace pumice::python
