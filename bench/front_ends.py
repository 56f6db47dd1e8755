"""PyTorch through Pumice: torch.compile beside the same model from ONNX.

    python -m bench.front_ends [--device URI] [--models resnet50,bert]

Each measurement has a process of its own. They compile side by side, and take turns to be timed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, Literal, get_args

import numpy as np

import pumice
from bench import exports
from bench.suite import CASES, TOLERANCES, Case, Precision

Step = Callable[[], Any]
# A step to time, and what to compare with its peer's.
Prepared = tuple[Step, Any]
Role = Literal["own", "peer", "floor"]


def _least_backend(work: Step, module: Any, examples: list[Any], options: object) -> Callable[..., Any]:
    """It ignores its arguments and does `work`. No back end could add less to that than torch.compile itself does."""
    import torch

    results = [node.meta["example_value"] for node in module.graph.output_node().args[0]]
    blanks = [torch.zeros(result.shape, dtype=result.dtype) for result in results]

    def run(*_: Any) -> list[Any]:
        work()
        return blanks

    return run


def _from_onnx(options: argparse.Namespace, case: Case, precision: Precision) -> Prepared:
    path, inputs = exports.model_path(case, precision), case.inputs(precision)
    if not path.exists():
        exports.write_model(case, precision)
    model = pumice.load(path, options.device)
    return lambda: model.run(inputs), model.run(inputs)["output"]


def _inference(options: argparse.Namespace, name: str, precision: Precision, role: Role) -> Prepared:
    case = next(case for case in CASES if case.name == name)
    if role == "peer":
        return _from_onnx(options, case, precision)

    import torch

    from bench import networks
    from pumice.torch._compile import backend

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # idle threads spin
    network = networks.build(case.network).to(torch.float16 if precision == "f16" else torch.float32)
    network.is_exported = True
    chosen = backend if role == "own" else partial(_least_backend, _from_onnx(options, case, precision)[0])
    compiled = torch.compile(network, backend=chosen, options={"device": options.device})
    tensors = [*map(torch.from_numpy, case.inputs(precision).values())]
    return lambda: compiled(*tensors), compiled(*tensors).numpy()


def _measure(
    options: argparse.Namespace, name: str, precision: Precision, role: Role, ready: Any, turn: Any
) -> tuple[float, Any]:
    """The median in milliseconds, and the result to compare."""
    warnings.simplefilter("ignore")
    try:
        step, result = _inference(options, name, precision, role)
    finally:
        ready.wait()
    with turn:
        times: list[float] = []
        while len(times) < 6 or sum(times) < 0.6:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 3 :]) * 1e3, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default=None, help="a URI; by default the best GPU, or else the CPU")
    parser.add_argument("--models", default="resnet50,vit,bert,bert-b32", help="cases of the suite")
    options = parser.parse_args()
    precision: Precision = "f32" if options.device == "cpu" else "f16"
    names, roles = options.models.split(","), get_args(Role)

    context, has_failed = multiprocessing.get_context("spawn"), False
    count = len(names) * len(roles)
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        shared: dict[str, Any] = {"ready": manager.Barrier(count), "turn": manager.Lock()}
        groups = [[pool.submit(_measure, options, name, precision, role, **shared) for role in roles] for name in names]
        for name, group in zip(names, groups, strict=True):
            if errors := [error for future in group if (error := future.exception())]:
                traceback.print_exception(errors[0])
                has_failed = True
                continue
            (own, result), (peer, expected), (floor, _) = (future.result() for future in group)
            error = np.linalg.norm(result.astype(float) - expected) / np.linalg.norm(expected.astype(float))
            is_right = error < TOLERANCES[precision]
            has_failed |= not is_right
            print(
                f"{name} {precision}: {own:.3f} ms, ONNX {peer:.3f} ms, ratio {own / peer:.2f}, difference {error:.1e}"
                f"{'' if is_right else ' WRONG'}, the ONNX model behind torch.compile {floor:.3f} ms"
            )
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
