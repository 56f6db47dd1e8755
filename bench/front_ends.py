"""PyTorch through Pumice: torch.compile beside the same model from ONNX, and training beside PyTorch's eager mode.

    python -m bench.front_ends [--device URI] [--models resnet50,bert] [--batch 32] [--side 224]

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
from typing import Any, Literal

import numpy as np

import pumice
from bench import exports
from bench.suite import CASES, TOLERANCES, Case, Precision

Step = Callable[[], Any]
# A step to time, and what to compare with its peer's.
Prepared = tuple[Step, Any]
Role = Literal["own", "peer", "floor"]

_TRAINING_TOLERANCE = 2e-2  # on the losses of the first steps, which f16 and ReLU's kinks move apart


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


def _training(options: argparse.Namespace, name: str, precision: Precision, role: Role) -> Prepared:
    import torch
    import torchvision

    if role == "peer":
        device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False  # f32 means f32 for both
    else:
        device = "pumice"
        pumice.torch.enable_device(options.device)
    torch.manual_seed(0)
    network = torchvision.models.get_model(name).to(device)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9)
    images = torch.randn(options.batch, 3, options.side, options.side).to(device)
    labels = torch.randint(1000, (options.batch,)).to(device)

    def step() -> Any:
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16, enabled=precision == "f16"):
            loss = torch.nn.functional.cross_entropy(network(images), labels)
        loss.backward()
        optimizer.step()
        return loss

    losses = np.array([step().item() for _ in range(3)])
    if options.dump and role == "own":
        from pumice.torch._device.session import session

        print(session.dump(), flush=True)
    return lambda: [step() for _ in range(5)][-1].item(), losses


_TASKS = {"inference": (_inference, 1), "training": (_training, 5)}
_ROLES: dict[str, list[Role]] = {"inference": ["own", "peer", "floor"], "training": ["own", "peer"]}


def _measure(
    options: argparse.Namespace, task: str, name: str, precision: Precision, role: Role, ready: Any, turn: Any
) -> tuple[float, Any]:
    """The median in milliseconds, and the result to compare."""
    warnings.simplefilter("ignore")
    prepare, steps_in_one = _TASKS[task]
    needs_quiet = (task, role) == ("training", "peer")  # cuDNN chooses its algorithms by timing them
    try:
        prepared = None if needs_quiet else prepare(options, name, precision, role)
    finally:
        ready.wait()
    with turn:
        step, result = prepared or prepare(options, name, precision, role)
        times: list[float] = []
        while len(times) < 6 or sum(times) < 0.6:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 3 :]) * 1e3 / steps_in_one, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default=None, help="a URI; by default the best GPU, or else the CPU")
    parser.add_argument("--models", default="resnet50,vit,bert,bert-b32", help="cases of the suite, for inference")
    parser.add_argument("--train", default="resnet18", help="models of torchvision, for training")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--side", type=int, default=224, help="of the images in training")
    parser.add_argument("--dump", action="store_true", help="print the training step's plan and its kernels")
    options = parser.parse_args()
    precisions: list[Precision] = ["f32"] if options.device == "cpu" else ["f32", "f16"]
    rows = [("inference", name, precisions[-1]) for name in options.models.split(",") if name]
    rows += [("training", name, precision) for name in options.train.split(",") if name for precision in precisions]

    context, has_failed = multiprocessing.get_context("spawn"), False
    count = sum(len(_ROLES[task]) for task, _, _ in rows)
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        shared: dict[str, Any] = {"ready": manager.Barrier(count), "turn": manager.Lock()}
        groups = [[pool.submit(_measure, options, *row, role, **shared) for role in _ROLES[row[0]]] for row in rows]
        for (task, name, precision), group in zip(rows, groups, strict=True):
            if errors := [error for future in group if (error := future.exception())]:
                traceback.print_exception(errors[0])
                has_failed = True
                continue
            (own, result), (peer, expected), *floor = (future.result() for future in group)
            error = np.linalg.norm(result.astype(float) - expected) / np.linalg.norm(expected.astype(float))
            is_right = error < (TOLERANCES[precision] if task == "inference" else _TRAINING_TOLERANCE)
            has_failed |= not is_right
            print(
                f"{task} {name} {precision}: {own:.3f} ms, {'ONNX' if task == 'inference' else 'eager'} {peer:.3f} ms, "
                f"ratio {own / peer:.2f}, difference {error:.1e}{'' if is_right else ' WRONG'}"
                + "".join(f", the ONNX model behind torch.compile {milliseconds:.3f} ms" for milliseconds, _ in floor)
            )
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
