// What pumice.jax needs of the library: programs that call back to Python, and the PJRT plugin.
#include "python/jax.hpp"

#include <nanobind/stl/array.h>

#include "formats/stablehlo/program.hpp"
#include "model/assembly.hpp"
#include "pjrt/plugin.hpp"
#include "python/interpreter.hpp"

namespace pumice::python {
namespace {

// The library may keep a function until after the interpreter has ended, so it is never let go of.
nb::handle kept_for_good(nb::handle function) { return function.inc_ref(); }

nb::bytes bytes_of(std::span<const std::byte> bytes) { return nb::bytes(bytes.data(), bytes.size()); }

/// `dispatch` takes the index and each operand's bytes, and gives a list of bytes.
stablehlo::CallHost calling(nb::handle dispatch) {
  return [dispatch = kept_for_good(dispatch)](int64_t index, std::span<const Literal> operands) {
    return call_python(dispatch, [&] {
      nb::list arguments;
      arguments.append(index);
      for (const Literal& operand : operands) arguments.append(bytes_of(operand.bytes()));
      return nb::tuple(arguments);
    });
  };
}

Model load_program(const nb::bytes& text, nb::handle dispatch, const Device& device, Precision precision) {
  const std::span bytes(static_cast<const std::byte*>(text.data()), text.size());
  const stablehlo::CallHost call_host = calling(dispatch);
  const WithoutGil unlocked;
  return model::assemble({{"main", stablehlo::open_program(bytes, call_host).source}}, {},
                         {.device = device, .precision = precision});
}

/// `to_text` takes bytecode, and gives a list with the text as its one item.
nb::capsule connect_plugin(nb::handle to_text, std::array<int64_t, 3> version, nb::handle dispatch) {
  const nb::handle flush = kept_for_good(nb::module_::import_("pumice._native").attr("flush_messages"));
  const pjrt::api::Table& table = pjrt::connect({
      .to_text =
          [to_text = kept_for_good(to_text)](std::span<const std::byte> bytecode) {
            return std::move(call_python(to_text, [&] { return nb::make_tuple(bytes_of(bytecode)); }).at(0));
          },
      .stablehlo_version = version,
      .call_host = calling(dispatch),
      .after_compiling = [flush] { call_python(flush, [] { return nb::tuple(); }); },
      .is_interrupted = has_signal_raised,
  });
  return {&table, "pjrt_c_api"};
}

}  // namespace

void bind_jax(nb::module_& module) {
  module.def("load_program", &load_program);
  module.def("connect_plugin", &connect_plugin);
  module.def("wait_for_events", &pjrt::wait_for_events, nb::call_guard<WithoutGil>());
}

}  // namespace pumice::python
