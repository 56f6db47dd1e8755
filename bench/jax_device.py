"""Times unchanged JAX programs on each platform, in a process of its own, and gives the first's time over the others'.

python -m bench.jax_device                  # pumice beside cuda:highest, which multiplies in f32, and cuda, in TF32
python -m bench.jax_device pumice cpu --mlp 64 128
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

# Runs once, without waiting, and gives an array that depends on all its work.
Run = Callable[[], Any]

ROUNDS = 7
# CUDA rounds the operands of f32 matmuls to 10 bits by default.
TOLERANCE = 2e-2


def _random(seed: int, *shape: int, scale: float = 1.0) -> Any:
    import jax.numpy as jnp

    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale))


def training_step(batch: int, width: int) -> Run:
    """Gradient descent on 24 dense layers, whose parameters are donated."""
    import jax

    def loss(layers: Any, x: Any, target: Any) -> Any:
        for weights, bias in layers:
            x = jax.nn.tanh(x @ weights + bias)
        return ((x - target) ** 2).mean()

    def step(layers: Any, x: Any, target: Any) -> Any:
        value, gradients = jax.value_and_grad(loss)(layers, x, target)
        return jax.tree.map(lambda parameter, gradient: parameter - 0.1 * gradient, layers, gradients), value

    compiled = jax.jit(step, donate_argnums=0)
    layers = [(_random(i, width, width, scale=width**-0.5), _random(i, width, scale=0.01)) for i in range(24)]
    x, target = _random(100, batch, width), _random(101, batch, width, scale=0.1)

    def run() -> Any:
        nonlocal layers
        layers, value = compiled(layers, x, target)
        return value

    return run


def scan(batch: int, width: int) -> Run:
    """1,000 steps of a recurrent cell, with the output of each."""
    import jax

    def sequence(weights: Any, state: Any, inputs: Any) -> Any:
        def cell(state: Any, x: Any) -> Any:
            state = jax.nn.tanh(state @ weights + x)
            return state, state

        return jax.lax.scan(cell, state, inputs)[1][-1]

    compiled = jax.jit(sequence)
    weights = _random(0, width, width, scale=0.9 * width**-0.5)
    state, inputs = _random(1, batch, width), _random(2, 1000, batch, width)
    return lambda: compiled(weights, state, inputs)


def lstm(steps: int, batch: int, width: int, *, is_trained: bool = False) -> Run:
    """A scan of an LSTM's cell, as JAX's libraries write it. It gives the last output, or a weight's gradient."""
    import jax

    def outputs(weights: Any, inputs: Any) -> Any:
        def cell(state: Any, x: Any) -> Any:
            gates = x @ weights[0] + state[0] @ weights[1] + weights[2]
            take, keep, candidate, give = jax.numpy.split(gates, 4, -1)
            memory = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(take) * jax.nn.tanh(candidate)
            output = jax.nn.sigmoid(give) * jax.nn.tanh(memory)
            return (output, memory), output

        return jax.lax.scan(cell, (jax.numpy.zeros((batch, width)),) * 2, inputs)[1]

    gradients = jax.jit(jax.grad(lambda weights, inputs: (outputs(weights, inputs) ** 2).mean()))
    last_output = jax.jit(lambda weights, inputs: outputs(weights, inputs)[-1])
    weights = [_random(i, width, 4 * width, scale=width**-0.5) for i in range(2)] + [_random(2, 4 * width, scale=0.1)]
    inputs = _random(3, steps, batch, width)
    return lambda: gradients(weights, inputs)[2] if is_trained else last_output(weights, inputs)


def eager_addition() -> Run:
    """What a call costs the host."""
    x = _random(0, 8)
    return lambda: x + x


def _programs(options: argparse.Namespace) -> dict[str, tuple[Callable[[], Run], int]]:
    """Each with the number of calls in a round."""
    return {
        "training step of a 24-layer MLP": (lambda: training_step(*options.mlp), 20),
        "scan of 1,000 steps": (lambda: scan(*options.cell), 5),
        "LSTM of 1,000 steps": (lambda: lstm(1000, *options.cell), 5),
        "gradients of an LSTM of 200 steps": (lambda: lstm(200, *options.cell, is_trained=True), 5),
        "eager addition": (eager_addition, 1000),
    }


def _measure(run: Run, calls: int) -> dict[str, Any]:
    """The third result, and the median over rounds of the time for each call. A round waits only at its end."""
    result = [np.asarray(run()) for _ in range(3)][-1]
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(calls):
            last = run()
        last.block_until_ready()
        times.append((time.perf_counter() - start) / calls)
    return {"ms": 1000 * statistics.median(times), "result": result.ravel().tolist()}


def _measure_on(platform: str) -> dict[str, Any]:
    command = [sys.executable, __file__, *sys.argv[1:], "--here"]
    name, _, precision = platform.partition(":")
    environment = {**os.environ, "JAX_PLATFORMS": name, "JAX_DEFAULT_MATMUL_PRECISION": precision or "default"}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("platforms", nargs="*", default=["pumice", "cuda:highest", "cuda"], metavar="NAME[:PRECISION]")
    parser.add_argument("--mlp", nargs=2, type=int, default=[1024, 1024], metavar=("BATCH", "WIDTH"))
    parser.add_argument("--cell", nargs=2, type=int, default=[32, 256], metavar=("BATCH", "WIDTH"))
    parser.add_argument("--here", action="store_true", help="measure on this process's platform, and print JSON")
    options = parser.parse_args()
    if options.here:
        print(json.dumps({name: _measure(make(), calls) for name, (make, calls) in _programs(options).items()}))
        return 0

    own, *peers = [_measure_on(platform) for platform in options.platforms]
    columns = "".join(f"{platform:>14}{'ratio':>7}{'error':>9}" for platform in options.platforms[1:])
    print(f"{'ms':34}{options.platforms[0]:>10}{columns}")
    errors = []
    for name, ours in own.items():
        line = f"{name:34}{ours['ms']:10.3f}"
        for theirs in (peer[name] for peer in peers):
            difference = np.subtract(ours["result"], theirs["result"])
            errors.append(np.linalg.norm(difference) / np.linalg.norm(theirs["result"]))
            line += f"{theirs['ms']:14.3f}{ours['ms'] / theirs['ms']:7.2f}{errors[-1]:9.1e}"
        print(line)
    return int(not all(error < TOLERANCE for error in errors))


if __name__ == "__main__":
    sys.exit(main())
