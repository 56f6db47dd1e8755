"""How the time to a first result grows with the number of a graph's nodes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

import pumice
from bench.workers import Worker

_WIDTH = 16
_LENGTHS = (10_000, 100_000)
_TIMEOUT_SECONDS = 600
# What each graph repeats: an operator, and the shape of its weight if it has one.
_PATTERNS: dict[str, list[tuple[str, tuple[int, ...] | None]]] = {
    "elementwise": [("Add", (_WIDTH,)), ("Tanh", None)],
    "layers": [("MatMul", (_WIDTH, _WIDTH)), ("Add", (_WIDTH,)), ("Relu", None), ("Softmax", None)],
    "views": [("Transpose", None), ("Neg", None)],
}


def _chain(pattern: str, length: int) -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    random, nodes, weights = np.random.default_rng(0), [], []
    for index in range(length):
        operator, shape = _PATTERNS[pattern][index % len(_PATTERNS[pattern])]
        inputs = [f"v{index}"]
        if shape:
            inputs.append(f"w{index}")
            weights.append(numpy_helper.from_array(random.standard_normal(shape, np.float32), inputs[1]))
        nodes.append(helper.make_node(operator, inputs, [f"v{index + 1}"]))
    x, y = (helper.make_tensor_value_info(f"v{end}", TensorProto.FLOAT, (_WIDTH, _WIDTH)) for end in (0, length))
    graph = helper.make_graph(nodes, pattern, [x], [y], weights)
    model: bytes = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10
    ).SerializeToString()
    return model


def _first_result(model: bytes, uri: str) -> float:
    device = pumice.get_device(uri)
    start = time.perf_counter()
    pumice.load(model, device).run(np.ones((_WIDTH, _WIDTH), np.float32))
    return time.perf_counter() - start


def measure(uri: str, repeats: int) -> Iterator[tuple[str, dict[str, float]]]:
    for pattern in _PATTERNS:
        works = [partial(_first_result, _chain(pattern, length), uri) for length in _LENGTHS]
        times = [statistics.median(Worker(work, _TIMEOUT_SECONDS).result() for _ in range(repeats)) for work in works]
        row = {f"{length} nodes s": seconds for length, seconds in zip(_LENGTHS, times, strict=True)}
        yield pattern, {**row, "ratio": times[1] / times[0]}
