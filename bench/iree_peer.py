"""IREE on Vulkan as a peer. `python -m bench.iree_peer TARGET` compiles its modules, on any machine.

A module holds no weights. It takes those of the export on the machine that runs it, if they have the same shapes in the
same order, and else weights that are all alike, whose output cannot be checked.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import exports
from bench.jobs import VULKAN_PEER_CASES, Job, Prepared, Unavailable
from bench.suite import CASES, Case, Inputs, Precision

_FOLDER = Path(__file__).parent / "iree-modules"
_LEAST_ELEMENTS = 64  # of a weight that stays outside the module


def _module_path(case: Case, precision: Precision) -> Path:
    return _FOLDER / f"{case.name}.{precision}.vmfb"


def _weights(path: Path) -> dict[str, NDArray[Any]]:
    """In the order of their first use."""
    import onnx

    graph = onnx.load(path).graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    used = (name for node in graph.node for name in node.input if name in arrays)
    return {name: arrays[name] for name in used if arrays[name].size >= _LEAST_ELEMENTS}


def compile_module(case: Case, precision: Precision, target: str) -> None:
    from iree.compiler import CompilerToolError, compile_file  # type: ignore[import-not-found]

    source, module = exports.model_path(case, precision), _module_path(case, precision)
    if not source.exists():
        exports.write_model(case, precision)
    with tempfile.TemporaryDirectory() as folder:
        text = f"{folder}/model.mlir"
        importer = [sys.executable, "-m", "iree.compiler.tools.import_onnx", str(source), "-o", text]
        options = ["--externalize-params", "--no-save-params", f"--num-elements-threshold={_LEAST_ELEMENTS}"]
        subprocess.run([*importer, *options], check=True)
        flags = ["--iree-hal-target-device=vulkan", f"--iree-vulkan-target={target}", "--iree-opt-level=O3"]
        fault = ""
        try:
            compile_file(text, output_file=str(module), extra_args=[*flags, "--mlir-print-op-on-diagnostic=false"])
        except CompilerToolError as error:
            fault = str(error).partition(" error: ")[2].partition("\n")[0] or str(error)
    print(f"{case.name}: {fault or 'compiled'}")
    weights = {name: [x.shape, x.dtype.name] for name, x in _weights(source).items()}
    module.with_suffix(".json").write_text(json.dumps({"target": target, "fault": fault, "weights": weights}))


def prepare(job: Job) -> Prepared:
    from iree import runtime  # type: ignore[import-not-found]

    module = _module_path(job.case, job.setting.precision)
    if not module.with_suffix(".json").exists():
        raise Unavailable(f"there is no {module.name}; python -m bench.iree_peer compiles it")
    notes = json.loads(module.with_suffix(".json").read_text())
    if notes["fault"]:
        raise RuntimeError(f"IREE cannot compile it for {notes['target']}: {notes['fault']}")
    alike = [np.full(shape, 0.01, dtype) for shape, dtype in notes["weights"].values()]
    exported = list(_weights(exports.model_path(job.case, job.setting.precision)).values())
    fits = [(x.shape, x.dtype) for x in exported] == [(x.shape, x.dtype) for x in alike]
    config, index = runtime.Config("vulkan"), runtime.ParameterIndex()
    with tempfile.TemporaryDirectory() as folder:
        archive = f"{folder}/weights.irpa"
        runtime.save_archive_file(
            dict(zip(notes["weights"], map(np.copy, exported if fits else alike), strict=True)), archive
        )
        index.load(archive, mode="file_async")
        parameters = runtime.create_io_parameters_module(config.vm_instance, index.create_provider(scope="model"))
        code = runtime.VmModule.mmap(config.vm_instance, str(module))
        function = runtime.load_vm_modules(parameters, code, config=config)[-1].main_graph

    # Not to_host(), which hands Vulkan memory that is not aligned as it asks, and fails.
    def run(inputs: Inputs) -> NDArray[Any]:
        result = function(*inputs.values())
        source = result._buffer_view.get_buffer()
        host = config.device.allocator.allocate_buffer(
            memory_type=int(runtime.MemoryType.HOST_LOCAL | runtime.MemoryType.DEVICE_VISIBLE),
            allowed_usage=int(runtime.BufferUsage.TRANSFER_TARGET | runtime.BufferUsage.MAPPING_SCOPED),
            allocation_size=source.byte_length(),
        )
        semaphore = config.device.create_semaphore(0)
        start, end = (runtime.HalFence.create_at(semaphore, value) for value in (0, 1))
        config.device.queue_copy(source, host, wait_semaphores=start, signal_semaphores=end)
        end.wait()
        return np.array(host.map().asarray(result.shape, result.dtype))

    version = f"{importlib.metadata.version('iree-base-runtime')} for {notes['target']}"
    return Prepared({"run": run}, version, can_be_checked=fits)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.iree_peer", description=__doc__)
    parser.add_argument("target", help="as --iree-vulkan-target takes it: ampere, pascal, rdna3, valhall4, ...")
    parser.add_argument("--precision", choices=("f16", "f32"), default="f16")
    arguments = parser.parse_args()
    exports.drop_stale()
    _FOLDER.mkdir(exist_ok=True)
    for case in CASES:
        if case.name in VULKAN_PEER_CASES:
            compile_module(case, arguments.precision, arguments.target)


if __name__ == "__main__":
    main()
