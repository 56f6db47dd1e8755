"""Operators whose work depends on their data, long loops and 4-bit matmuls, beside ONNX Runtime on one CPU thread."""

from __future__ import annotations

import argparse
import importlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pumice

_TURNS = 7
_SECONDS_PER_TURN = 0.01
_STEPS = 10_000

Feed = Mapping[str, NDArray[Any]]
Cases = Iterator[tuple[str, bytes, Feed]]


def _processor_seconds(call: Callable[[], Any], count: int) -> float:
    start = time.process_time()
    for _ in range(count):
        call()
    return (time.process_time() - start) / count


def compare_times(name: str, model: bytes, feed: Feed) -> str:
    """A line of the report. It has processor time, and the engines take turns, so a busy machine disturbs it little."""
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    calls = [partial(pumice.load(model, "cpu://?threads=1").run, feed), partial(session.run, None, feed)]
    for call in calls:
        call()
    counts = [1 + int(_SECONDS_PER_TURN / max(_processor_seconds(call, 1), 1e-6)) for call in calls]
    turns = [list(map(_processor_seconds, calls, counts)) for _ in range(_TURNS)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    return f"{name:44} {ours * 1e3:9.3f} ms, ONNX Runtime {theirs * 1e3:9.3f}: {ours / theirs:.2f} times"


def _model(graph: str, **constants: Any) -> bytes:
    from onnx import numpy_helper, parser

    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    return bytes(model.SerializeToString())


def _normal(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _suppression() -> Cases:
    """YOLOv8 and YOLOv5 at 640 x 640. A few dozen boxes with high scores crowd around each object."""
    graph = """g (float[1,n,4] boxes, float[1,80,n] scores) => (int64[k,3] y)
        { y = NonMaxSuppression(boxes, scores, most, overlap, least) }"""
    random = np.random.default_rng(0)
    for boxes, objects, most in ((8400, 4, 100), (25_200, 4, 100), (8400, 100, 300), (25_200, 100, 2**62)):
        corners = random.random((boxes, 2), np.float32) * 600
        scores = random.random((1, 80, boxes), np.float32) * 0.2
        for members in random.permutation(boxes)[: 25 * objects].reshape(objects, -1):
            corners[members] = corners[members[0]] + random.normal(0, 6, (len(members), 2))
            scores[0, random.integers(10), members] += 0.5
        model = _model(graph, most=[most], overlap=np.float32(0.5), least=np.float32(0.25))
        feed = {"boxes": np.concatenate([corners, corners + 40], axis=1)[None], "scores": scores}
        yield f"NMS of {boxes} boxes, {25 * objects} of them likely", model, feed


def _top() -> Cases:
    for rows, columns, count in ((1, 150_000, 50), (100, 50_000, 5), (1, 10_000_000, 10), (64, 1000, 5)):
        model = _model("g (float[m,n] x) => (float[m,k] y, int64[m,k] i) { y, i = TopK(x, count) }", count=[count])
        yield f"top {count} of {rows} x {columns}", model, {"x": _normal(rows, columns)}


def _loops() -> Cases:
    for operator, gates, attributes in (("LSTM", 4, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset = 1")):
        for hidden, batch in ((16, 1), (64, 1), (128, 1), (256, 1), (32, 8)):
            graph = f"""g (float[t,n,{hidden}] x) => (float[t,1,n,{hidden}] y)
                {{ y = {operator} <hidden_size = {hidden}{attributes}> (x, w, r, b) }}"""
            weights = _normal(2, gates * hidden, hidden) / hidden
            model = _model(graph, w=weights[:1], r=weights[1:], b=_normal(1, 2 * gates * hidden))
            name = f"{operator} of {hidden}{' as in PyTorch' if attributes else ''}, batch {batch}"
            yield name, model, {"x": _normal(_STEPS, batch, hidden)}
    scan = """g (float[t,16] x) => (float[t,16] y) { last, y = Scan <num_scan_inputs = 1,
        body = b (float[16] s, float[16] e) => (float[16] n, float[16] o) { n = Add(s, e) o = Identity(n) }> (z, x) }"""
    yield "Scan of a sum", _model(scan, z=_normal(16)), {"x": _normal(_STEPS, 16)}
    loop = """g (float[16] x) => (float[16] y) { y = Loop <body = b (int64 i, bool c, float[16] s)
        => (bool d, float[16] n) { d = Identity(c) n = Add(s, x) }> (steps, go, x) }"""
    yield "Loop of a sum", _model(loop, steps=_STEPS, go=True), {"x": _normal(16)}


def _four_bits() -> Cases:
    """With `accuracy_level=4`, in the shapes of SmolLM2-135M's and Llama 3 8B's feed-forward layers."""
    random = np.random.default_rng(0)
    for k, outputs, block, has_zeros in ((576, 1536, 32, False), (4096, 14336, 32, False), (14336, 4096, 128, True)):
        graph = f"""g (float[m,{k}] x) => (float[m,{outputs}] y) {{ y = com.microsoft.MatMulNBits
            <K = {k}, N = {outputs}, bits = 4, block_size = {block}, accuracy_level = 4>
            (x, w, s{", z" * has_zeros}) }}"""
        blocks = outputs * k // block
        zeros = {"z": random.integers(0, 256, blocks // 2, np.uint8)} if has_zeros else {}
        codes = random.integers(0, 256, (outputs, k // block, block // 2), np.uint8)
        model = _model(graph, w=codes, s=_normal(blocks), **zeros)
        for rows in (1, 2, 4, 8, 256):
            yield f"4-bit {rows} x {k} x {outputs}, blocks of {block}", model, {"x": _normal(rows, k)}


def main() -> None:
    parts = {"suppression": _suppression, "top": _top, "loops": _loops, "4-bit": _four_bits}
    parser = argparse.ArgumentParser(prog="./dev exec python -m bench.operators", description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    for part in parser.parse_args().only:
        for case in parts[part]():
            print(compare_times(*case), flush=True)


if __name__ == "__main__":
    main()
