// Running Python code that builds a graph, and how the builder's types cross into that code.
//
// A Value points to its builder, but Python may keep one for longer than that lives, as a traceback does. So Python
// holds only the number of the build, and an object of any other than the running build is refused with a TypeError.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "graph/builder.hpp"
#include "python/interpreter.hpp"

namespace pumice::python {

struct BuilderHandle {
  uint64_t build = 0;
};

struct ValueHandle {
  uint64_t build = 0;
  Ref ref;
};

/// A size that is not constant. A constant one is a Python int.
struct SymbolicSize {
  Size size;
};

// These give nothing for an object of another type or another build.
Builder* builder_from(nb::handle object) noexcept;
std::optional<Value> value_from(nb::handle object) noexcept;
std::optional<Size> size_from(nb::handle object) noexcept;

// These give new references.
nb::handle running_builder() noexcept;
nb::handle to_python(Value value) noexcept;
nb::handle to_python(const Size& size) noexcept;

/// Calls `function(builder, parameters)`, which gives a sequence of values. The GIL must be held.
std::vector<Value> build_with(nb::handle function, Builder& builder, const std::vector<Value>& parameters);
/// For Python code that has recovered from an exception of the builder, which must then not be thrown again.
void forget_thrown() noexcept;

/// Adds `make_source` and `rehearse`.
void bind_building(nb::module_& module);

/// Converts a `T` by value, with `kFromPython` and `to_python`.
template <typename T, std::optional<T> (*kFromPython)(nb::handle) noexcept>
struct CopyingCaster {
  template <typename>
  using Cast = T;
  template <typename>
  static constexpr bool can_cast() {
    return true;
  }

  bool from_python(nb::handle object, uint8_t /*flags*/, nb::detail::cleanup_list* /*cleanup*/) noexcept {
    return (loaded = kFromPython(object)).has_value();
  }
  static nb::handle from_cpp(const T& value, nb::rv_policy /*policy*/, nb::detail::cleanup_list* /*cleanup*/) noexcept {
    return to_python(value);
  }
  explicit operator T() { return *loaded; }  // NOLINT(bugprone-unchecked-optional-access): from_python has set it

  std::optional<T> loaded;
};

}  // namespace pumice::python

// NOLINTBEGIN(readability-identifier-naming): nanobind asks for these names
namespace nanobind::detail {

template <>
struct type_caster<pumice::Value> : pumice::python::CopyingCaster<pumice::Value, pumice::python::value_from> {
  static constexpr auto Name = const_name("Value");
};

template <>
struct type_caster<pumice::Size> : pumice::python::CopyingCaster<pumice::Size, pumice::python::size_from> {
  static constexpr auto Name = const_name("int | Symbolic");
};

template <>
struct type_caster<pumice::Builder> {
  static constexpr auto Name = const_name("Builder");
  template <typename>
  using Cast = pumice::Builder&;

  bool from_python(handle object, uint8_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    return (builder = pumice::python::builder_from(object)) != nullptr;
  }
  explicit operator pumice::Builder&() const { return *builder; }

  pumice::Builder* builder = nullptr;
};

}  // namespace nanobind::detail
// NOLINTEND(readability-identifier-naming)
