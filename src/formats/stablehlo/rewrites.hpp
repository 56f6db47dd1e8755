// Changes to a module as it was read, which spare the lowering of each operator from knowing about them.
#pragma once

#include "formats/stablehlo/syntax.hpp"

namespace pumice::stablehlo {

/// JAX's custom call to a Python function, which `ModuleDef::call_host` finds by its index.
inline constexpr std::string_view kCallback = "@xla_ffi_python_cpu_callback";
/// The same, for one that is given each device's own part of an array.
inline constexpr std::string_view kPartitionedCallback = "@xla_ffi_partitioned_python_cpu_callback";

/// Makes side effects into data flow, which is all that a graph knows. Each callback that has them, and each function
/// and operation that holds one, takes a bool as its last operand and gives one as its last result. It is always true.
void thread_effects(ModuleDef& module);

/// No primitive computes on the small element types. So this converts the operands of an operation that does to an
/// ordinary type, and its results back.
void widen_small_types(FunctionDef& function);

/// Bytecode cannot hold CHLO, so JAX sends such an operator as a composite. This puts the operator itself back.
void restore_chlo(FunctionDef& function);

inline ValueNumber add_value(FunctionDef& function, Type type) {
  function.types.push_back(std::move(type));
  return static_cast<ValueNumber>(function.types.size() - 1);
}

}  // namespace pumice::stablehlo
