"""Large elementwise and row kernels, beside a plain copy.

Each kernel runs in a loop over tensors that never leave the device, and is timed by the device's clock.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx.parser
from numpy.typing import NDArray

import pumice
from bench.suite import TOLERANCES, Precision

_TRIPS = 20
Floats = NDArray[np.float64]


def _softmax(x: Floats) -> Floats:
    exponentials: Floats = np.exp(x - x.max())
    return exponentials / float(exponentials.sum())


def _layer_norm(x: Floats) -> Floats:
    return (x - float(x.mean())) / float(np.sqrt(x.var() + 1e-5))


# The text that makes `y` from `x` and perhaps a second large tensor, `other`; the row length; the same in NumPy.
_KERNELS: dict[str, tuple[str, int, Callable[[Floats], Floats]]] = {
    "add": ("y = Add(x, other)", 1024, lambda x: x + x),
    "silu": ("gate = Sigmoid(x) y = Mul(x, gate)", 1024, lambda x: x / (1 + np.exp(-x))),
    "softmax 1024": ("y = Softmax(x)", 1024, _softmax),
    "softmax 8192": ("y = Softmax(x)", 8192, _softmax),
    "layer norm 768": ("y = LayerNormalization(x, ones)", 768, _layer_norm),
    "add, layer norm 4096": ("z = Add(x, other) y = LayerNormalization(z, ones)", 4096, lambda x: _layer_norm(x + x)),
}


def _looped(text: str, rows: int, columns: int, precision: Precision) -> bytes:
    kind = "float16" if precision == "f16" else "float"
    large = f"{kind}[{rows},{columns}]"
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 20]>
        g (int64 trips, {kind}[{columns}] row, {kind}[{columns}] ones) => ({kind}[{columns}] output) {{
          shape = Constant<value = int64[2] {{{rows}, {columns}}}>()
          start = Expand(row, shape)
          [loop] end, unused = Loop(trips, , start, start) <body = b (int64 i, bool go, {large} x, {large} other)
              => (bool more, {large} y, {large} kept) {{
            more = Identity(go)
            kept = Identity(other)
            {text}
          }}>
          axes = Constant<value = int64[1] {{0}}>()
          output = ReduceMax<keepdims = 0>(end, axes)
        }}"""
    )
    source: bytes = model.SerializeToString()
    return source


def _cuda_copy_rate(size: int) -> float | None:
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    source, destination = (torch.ones(size, dtype=torch.uint8, device="cuda") for _ in range(2))
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for mark in marks:  # the first round warms up
        for _ in range(10 * _TRIPS):
            destination.copy_(source)
        mark.record()
    torch.cuda.synchronize()
    return float(2 * size * 10 * _TRIPS / marks[0].elapsed_time(marks[1]) / 1e6)


def measure(device: str, precision: Precision, size: int) -> dict[str, dict[str, Any]]:
    """By kernel: GB/s over tensors of about `size` bytes, and that as a share of the fastest copy."""
    dtype = np.dtype(np.float16 if precision == "f16" else np.float32)
    rates = {}
    copy_rates = [0.0]
    for name, (text, columns, expected) in _KERNELS.items():
        rows = size // dtype.itemsize // columns
        model = pumice.load(_looped(text, rows, columns, precision), device)
        row, ones = np.random.default_rng(0).standard_normal(columns).astype(dtype), np.ones(columns, dtype)
        wanted = expected(row.astype(np.float64))
        if not np.linalg.norm(model.run(1, row, ones)["output"] - wanted) < TOLERANCES[precision] * np.linalg.norm(
            wanted
        ):
            raise ArithmeticError(f"{name} is wrong")
        tensor = rows * columns * dtype.itemsize
        nodes = model.profile([_TRIPS, row, ones], runs=3).nodes
        looping = [node for node in nodes if node["times_called"] == _TRIPS and node["bytes_moved"] >= _TRIPS * tensor]
        # The loop's own steps copy its results into place.
        copy_rates += [node["gbps"] for node in looping if node["name"] == "loop"]
        milliseconds = sum(node["average_ms"] for node in looping if node["name"] != "loop") / _TRIPS
        rates[name] = (3 if "other" in text else 2) * tensor / milliseconds / 1e6
    copies = {"copy, Pumice": max(copy_rates), "copy, CUDA": _cuda_copy_rate(size)}
    rates |= {name: rate for name, rate in copies.items() if rate}
    fastest = max(rate for rate in copies.values() if rate)
    return {name: {"GB/s": rate, "% of copy": 100 * rate / fastest} for name, rate in rates.items()}
