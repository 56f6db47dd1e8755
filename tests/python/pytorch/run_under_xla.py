"""Verifies StableHLO text with jaxlib and runs it: `run_under_xla.py TEXT INPUTS.npz RESULTS.npz`."""

import sys
from pathlib import Path

import jax
import numpy as np
from jax.extend import backend
from jax.extend.mlir import ir
from jax.interpreters import mlir

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    text, cpu = Path(sys.argv[1]).read_text(), backend.get_backend("cpu")
    with mlir.make_ir_context():
        assert ir.Module.parse(text).operation.verify()
    executable = cpu.compile_and_load(text, cpu.devices()[:1])
    np.savez(sys.argv[3], *executable.execute([jax.numpy.asarray(x) for x in np.load(sys.argv[2]).values()]))
