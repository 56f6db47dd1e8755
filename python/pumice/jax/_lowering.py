"""How JAX lowers for Pumice, whether for the device or for `jit`. Importing this adds the rules of its platform."""

from __future__ import annotations

from typing import Any

from jax._src import callback, checkify, debugging
from jax._src.interpreters import mlir
from jax._src.lax import linalg

from pumice.jax import _callbacks

PLATFORM = "pumice"

# For these JAX has no rule that serves every platform, or one that is enormous. The reader knows the CPU's calls.
_AS_ON_THE_CPU = (
    *(linalg.eig_p, linalg.eigh_p, linalg.geqp3_p, linalg.hessenberg_p, linalg.lu_p, linalg.schur_p, linalg.svd_p),
    linalg.tridiagonal_p,
)
_CALLBACKS = (
    *(callback.pure_callback_p, callback.io_callback_p),
    *(debugging.debug_callback_p, debugging.debug_print_p, checkify.check_p),
)


def text_of(module: Any) -> bytes:
    """In MLIR's generic syntax, which spares the reader from knowing each dialect's own."""
    return module.operation.get_asm(binary=True, print_generic_op_form=True, assume_verified=True)


def _add_rules() -> None:
    # `register_lowering` would refuse a platform that has no device, and `jit` needs none.
    ours, cpu = mlir._platform_specific_lowerings[PLATFORM], mlir._platform_specific_lowerings["cpu"]
    for primitive in _AS_ON_THE_CPU:
        ours[primitive] = cpu[primitive]
    for primitive in _CALLBACKS:
        entry = cpu.get(primitive) or mlir._lowerings[primitive]
        ours[primitive] = mlir.LoweringRuleEntry(_callbacks.adapted(entry.rule), entry.inline)


_add_rules()
