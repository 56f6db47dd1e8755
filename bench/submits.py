"""The longest submit of two kernels that could outlast a GPU's watchdog: `python -m bench.submits --device URI`."""

from __future__ import annotations

import argparse
import logging
import re
import sys
from collections.abc import Callable

import numpy as np
import onnx
import onnx.parser
from numpy.typing import NDArray

import pumice

Feed = dict[str, NDArray[np.float32]]

_TOLERANCE = 1e-4


def _model(text: str, weights: Feed) -> bytes:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    source: bytes = model.SerializeToString()
    return source


def _random(*shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _convolution(divisor: int) -> tuple[bytes, Feed]:
    side = 512 // divisor
    image = f"float[1,256,{side},{side}]"
    text = f"g ({image} x) => ({image} y) {{ y = Conv<pads=[1,1,1,1]>(x, w) }}"
    return _model(text, {"w": _random(256, 256, 3, 3)}), {"x": _random(1, 256, side, side)}


def _attention(divisor: int) -> tuple[bytes, Feed]:
    tokens = 16384 // divisor
    heads = f"float[1,1,{tokens},64]"
    text = f"g ({heads} q, {heads} k, {heads} v) => ({heads} y) {{ y = Attention(q, k, v) }}"
    return _model(text, {}), dict(zip("qkv", _random(3, 1, 1, tokens, 64), strict=True))


_CASES: dict[str, Callable[[int], tuple[bytes, Feed]]] = {"convolution": _convolution, "attention": _attention}


class _Submits(logging.Handler):
    """Gathers the seconds, by the device's clock, that the library logs for each submit of a first or second run."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def emit(self, record: logging.LogRecord) -> None:
        if found := re.fullmatch(r"a submit of \S+ operations took (\S+) s", record.getMessage()):
            self.seconds.append(float(found[1]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="by default the best")
    parser.add_argument("--cases", default=",".join(_CASES))
    parser.add_argument("--divide", type=int, default=1, help="shortens the image's sides and the sequence")
    options = parser.parse_args()
    logger = logging.getLogger("pumice")
    logger.setLevel(logging.DEBUG)
    is_right = True
    for name in options.cases.split(","):
        source, feed = _CASES[name](options.divide)
        expected = pumice.load(source, "cpu").run(feed)["y"]
        submits = _Submits()
        logger.addHandler(submits)
        result = pumice.load(source, options.device).run(feed)["y"]
        logger.removeHandler(submits)
        error = float(np.linalg.norm(result - expected) / np.linalg.norm(expected))
        is_right &= error < _TOLERANCE
        seconds = submits.seconds or [0.0]
        longest = ", ".join(f"{seconds[index]:.3f} s (number {index + 1})" for index in np.argsort(seconds)[:-5:-1])
        print(f"{name}: {len(submits.seconds)} submits in {sum(seconds):.3g} s, median {np.median(seconds):.3f} s")
        print(f"  the longest: {longest}; error against the CPU: {error:.1e}")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
