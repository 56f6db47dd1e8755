"""Writes the StableHLO fuzzer's first inputs to a folder: each result of each JAX test case, in both syntaxes."""

import sys
from pathlib import Path

import jax

sys.path.append(str(Path(__file__).parents[1] / "python/xla"))
from jax_cases import CASES, RANDOM


def write(path, function, index, arguments):
    def one_result(*arguments):
        return jax.tree.leaves(function(*arguments))[index].real

    module = jax.jit(one_result).trace(*arguments).lower(lowering_platforms=("pumice",)).compiler_ir().operation
    for generic in (False, True):
        path.with_suffix(f".{index}.{generic:d}").write_text(module.get_asm(print_generic_op_form=generic))


for name, (function, *arguments) in {**CASES, **RANDOM}.items():
    for index in range(len(jax.tree.leaves(jax.eval_shape(function, *arguments)))):
        write(Path(sys.argv[1]) / name, function, index, arguments)
