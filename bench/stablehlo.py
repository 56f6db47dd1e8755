"""Times models that come through StableHLO: Keras ResNet-50 beside the suite's ONNX one, and a JAX transformer.

Only `--lower` needs TensorFlow. It writes the Keras model as text with its weights as arguments, which is small enough
to take to a machine that has none.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pumice
from bench import exports, suite

_TOLERANCE = suite.TOLERANCES["f16"]
_ROLES = "// weights: "
_RESNET = next(case for case in suite.CASES if case.name == "resnet50")


def lower_resnet(path: Path) -> None:
    import keras
    import tensorflow as tf

    keras.config.set_dtype_policy("float16")
    network = keras.applications.ResNet50(weights=None, classifier_activation=None)
    function = tf.function(lambda pixels: network(pixels, training=False), jit_compile=True, autograph=False)
    pixels = tf.TensorSpec([1, 224, 224, 3], tf.float16)
    text = function.experimental_get_compiler_ir(pixels)(stage="stablehlo")
    roles = {id(weight.value.handle): weight.name for weight in network.weights}
    captured = function.get_concrete_function(pixels).captured_inputs
    path.write_text(f"{_ROLES}{json.dumps([roles[id(handle)] for handle in captured])}\n{text}")


def _milliseconds(run: Callable[[], object], runs: int) -> float:
    warm = time.perf_counter() + 0.2
    while time.perf_counter() < warm:
        run()
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def _report(name: str, run: Callable[[Any], Any], inputs: list[Any], reference: Any, runs: int) -> float:
    """The time, or NaN if the first input's output is not the reference, or the second's is."""
    errors = [np.linalg.norm(np.asarray(run(x), np.float64) - reference) / np.linalg.norm(reference) for x in inputs]
    is_right = errors[0] < _TOLERANCE < errors[1]
    milliseconds = _milliseconds(lambda: run(inputs[0]), runs)
    print(
        f"{name:58}{milliseconds:9.3f} ms   error {errors[0]:.1e}, other input {errors[1]:.1e}",
        "" if is_right else "WRONG",
        flush=True,
    )
    return milliseconds if is_right else float("nan")


def _only_output(model: pumice.Model, *rest: Any) -> Callable[[Any], NDArray[Any]]:
    return lambda x: next(iter(model.run(x, *rest).values()))


def time_resnet(path: Path, device: pumice.Device, runs: int) -> list[float]:
    roles = json.loads(path.read_text().partition("\n")[0].removeprefix(_ROLES))
    unbound = pumice.load(path, device)
    random = np.random.default_rng(0)
    weights = {}
    for role, info in zip(roles, unbound.inputs[1:], strict=True):
        noise = random.standard_normal([int(size or 0) for size in info.shape or ()], np.float32)
        scale = (noise.size / noise.shape[-1]) ** -0.5 if role == "kernel" else 0.1
        weights[info.name] = (noise * scale + (role in ("gamma", "moving_variance"))).astype(info.dtype)
    images = [_RESNET.inputs("f16", seed)["pixels"] for seed in (0, 1)]
    channels_last = [np.ascontiguousarray(image.transpose(0, 2, 3, 1)) for image in images]
    reference = _only_output(pumice.load(path, "cpu", precision="f32", weights=weights))(channels_last[0]).astype(float)

    bound = pumice.load(path, device, weights=weights)
    on_device = [pumice.asarray(weight, device) for weight in weights.values()]
    times = [
        _report("Keras ResNet-50, weights fixed at load", _only_output(bound), channels_last, reference, runs),
        _report(
            "Keras ResNet-50, weights passed in each call",
            _only_output(unbound, *on_device),
            channels_last,
            reference,
            runs,
        ),
    ]
    exports.drop_stale()
    if not exports.model_path(_RESNET, "f16").exists():
        exports.write_model(_RESNET, "f16")
    if not exports.reference_path(_RESNET).exists():
        exports.write_reference(_RESNET)
    onnx = pumice.load(exports.model_path(_RESNET, "f16"), device)
    times.append(_report("ONNX ResNet-50", _only_output(onnx), images, np.load(exports.reference_path(_RESNET)), runs))
    dispatches = ", ".join(str(model.stats()["dispatches"]) for model in (bound, unbound, onnx))
    print(f"Keras / ONNX: {times[0] / times[2]:.2f} fixed, {times[1] / times[2]:.2f} passed; dispatches: {dispatches}")
    return times


def time_transformer(device: pumice.Device, layers: int, runs: int) -> list[float]:
    """Of BERT-base's width, on 128 tokens, in f16."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax
    import jax.numpy as jnp

    from pumice.jax import jit

    def normalized(x: Any) -> Any:
        return jax.nn.standardize(x.astype(jnp.float32), algorithm="stable").astype(x.dtype)

    def transformer(parameters: Any, x: Any) -> Any:
        for layer in parameters:
            q, k, v = jnp.split((normalized(x) @ layer["qkv"]).reshape(1, -1, 36, 64), 3, axis=2)
            weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8)
            x += jnp.einsum("bhqk,bkhd->bqhd", weights, v).reshape(x.shape) @ layer["out"]
            x += jax.nn.gelu(normalized(x) @ layer["up"]) @ layer["down"]
        return normalized(x)[:, 0]

    random = np.random.default_rng(0)
    shapes = {"qkv": (768, 2304), "out": (768, 768), "up": (768, 3072), "down": (3072, 768)}
    parameters = [
        {
            name: jnp.asarray(random.standard_normal(shape, np.float32) / shape[0] ** 0.5, jnp.float16)
            for name, shape in shapes.items()
        }
        for _ in range(layers)
    ]
    inputs = list(random.standard_normal((2, 1, 128, 768)).astype(np.float16))
    with jax.default_matmul_precision("highest"):
        reference = np.asarray(
            transformer(*jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), (parameters, inputs[0])))
        )
    theirs, ours = jax.jit(transformer), jit(transformer, device)
    engines = {
        f"jax.jit on {jax.default_backend()}": lambda x: np.asarray(theirs(parameters, x)),
        "pumice.jax.jit, weights passed": lambda x: ours(parameters, x).numpy(),
    }
    closed = jit(lambda x: transformer(parameters, x), device)
    engines["pumice.jax.jit, weights closed over"] = lambda x: closed(x).numpy()
    return [_report(f"JAX transformer, {name}", run, inputs, reference, runs) for name, run in engines.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--lower", type=Path, metavar="FILE", help="write Keras ResNet-50 to this file, and time nothing"
    )
    parser.add_argument("--resnet", type=Path, metavar="FILE", help="time the model that --lower wrote")
    parser.add_argument("--layers", type=int, default=12, help="of the transformer; 0 leaves it out (12)")
    parser.add_argument("--device", metavar="URI")
    parser.add_argument("--runs", type=int, default=200)
    options = parser.parse_args()
    if options.lower:
        lower_resnet(options.lower)
        return
    device = pumice.get_device(options.device) if options.device else pumice.get_first_device()
    times = time_resnet(options.resnet, device, options.runs) if options.resnet else []
    times += time_transformer(device, options.layers, options.runs) if options.layers else []
    sys.exit(1 if np.isnan(times).any() else 0)


if __name__ == "__main__":
    main()
