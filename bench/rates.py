"""The rates of attention and of large GEMMs by the device's clock: `python -m bench.rates --device URI`.

With `--long`, it runs causal attention over 131,072 tokens instead, and reports its working memory.
"""

from __future__ import annotations

import argparse
import sys
import time
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import pumice

_TOKENS, _HEADS, _SIDE = 4096, 32, 4096
_LONG = (32768, 131072)
_CHECKED_ROWS = 8
_WARM_UP_SECONDS = 1


def _model(node: onnx.NodeProto, inputs: dict[str, NDArray[Any]], weights: dict[str, NDArray[Any]]) -> bytes:
    """Only a few rows of the node's result `whole` are fetched. An input names them, so all must be computed."""
    helper = onnx.helper
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    nodes = [node, helper.make_node("Gather", ["whole", "rows"], ["y"], axis=-2)]
    ports.append(helper.make_tensor_value_info("rows", onnx.TensorProto.INT64, [_CHECKED_ROWS]))
    stored = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "rate", ports, [helper.make_empty_tensor_value_info("y")], stored)
    source: bytes = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)]).SerializeToString()
    return source


def _normal(seed: int, *shape: int) -> NDArray[np.float16]:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(np.float16)


def _rows(count: int) -> NDArray[np.int64]:
    return np.linspace(0, count - 1, _CHECKED_ROWS).astype(np.int64)


def _require_close(name: str, result: NDArray[Any], expected: NDArray[Any], tolerance: float) -> None:
    error = np.linalg.norm(result - expected) / np.linalg.norm(expected)
    if not error <= tolerance:
        sys.exit(f"{name} is wrong: the relative error is {error:.1e}")


def _seconds(model: pumice.Model, feed: dict[str, NDArray[Any]], work: str) -> float:
    """An idle GPU lowers its clock, so the inputs stay on the device and it is kept busy first."""
    arrays = {name: pumice.asarray(array, model.device) for name, array in feed.items()}
    end = time.perf_counter() + _WARM_UP_SECONDS
    while time.perf_counter() < end:
        model.run(arrays)
    nodes = model.profile(arrays, runs=20).nodes
    return float(sum(node["average_ms"] for node in nodes if node["work"].startswith(work))) / 1e3


def _attention(
    device: str | None, heads: int, tokens: int, head_size: int, is_causal: bool
) -> tuple[pumice.Model, dict[str, NDArray[Any]]]:
    """The model, once it has given a right result, and its inputs."""
    inputs = {name: _normal(seed, 1, heads, tokens, head_size) for seed, name in enumerate("qkv")}
    node = onnx.helper.make_node("Attention", list(inputs), ["whole"], is_causal=is_causal)
    model, rows = pumice.load(_model(node, inputs, {}), device), _rows(tokens)
    q, k, v = (array.astype(np.float32) for array in inputs.values())
    is_seen = (np.arange(tokens) <= rows[:, None]) | (not is_causal)
    weights = np.exp(q[:, :, rows] @ k.mT / head_size**0.5) * is_seen
    feed: dict[str, NDArray[Any]] = {**inputs, "rows": rows}
    _require_close("attention", model.run(feed)["y"], weights / weights.sum(-1, keepdims=True) @ v, 2e-3)
    return model, feed


def _gemm_rate(device: str | None, operator: str, x: NDArray[Any], w: NDArray[Any], tolerance: float) -> float:
    model = pumice.load(_model(onnx.helper.make_node(operator, ["x", "w"], ["whole"]), {"x": x}, {"w": w}), device)
    feed = {"x": x, "rows": _rows(_SIDE)}
    _require_close(operator, model.run(feed)["y"], x[feed["rows"]].astype(np.float64) @ w.astype(np.float64), tolerance)
    return 2 * _SIDE**3 / _seconds(model, feed, "matmul") / 1e12


def _report_rates(device: str | None) -> None:
    for head_size in (40, 64, 80, 96, 128, 160):
        whole, causal = (
            _seconds(*_attention(device, _HEADS, _TOKENS, head_size, is_causal), "attention")
            for is_causal in (False, True)
        )
        rate = 4 * _HEADS * _TOKENS**2 * head_size / whole / 1e12
        print(f"attention, head size {head_size:3}: {rate:4.0f} TFLOP/s, causal in {causal / whole:.2f} of the time")
    halves = _gemm_rate(device, "MatMul", _normal(0, _SIDE, _SIDE), _normal(1, _SIDE, _SIDE), 1e-3)
    codes = np.random.default_rng(0).integers(256, size=(2, _SIDE, _SIDE), dtype=np.uint8)
    integers = _gemm_rate(device, "MatMulInteger", codes[0], codes[1].view(np.int8), 0)
    print(f"GEMM: {halves:.0f} TFLOP/s in f16, {integers:.0f} TOP/s in int8, {integers / halves:.2f} times as many")


def _report_long_attention(device: str | None) -> None:
    for tokens in _LONG:
        model, feed = _attention(device, 1, tokens, 64, is_causal=True)
        start = time.perf_counter()
        model.run(feed)
        seconds, mebibytes = time.perf_counter() - start, model.stats()["arena_bytes"] / 2**20
        print(f"causal attention over {tokens} tokens: {seconds:.3f} s, {mebibytes:.0f} MiB of working memory")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.rates", description=__doc__)
    parser.add_argument("--device", help="by default the best")
    parser.add_argument("--long", action="store_true")
    arguments = parser.parse_args()
    (_report_long_attention if arguments.long else _report_rates)(arguments.device)


if __name__ == "__main__":
    main()
