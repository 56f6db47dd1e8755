"""Libraries that are written for ONNX Runtime run unchanged where it is not installed, and give its answers.

They have a package set of their own, and each use in `ort_users.py` runs as a process of that set's Python.
"""

import functools
import importlib.metadata
import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import pumice
from tools.workspace import need

pytestmark = pytest.mark.slow

CPU, GPU, CUDA = "CPUExecutionProvider", "PumiceExecutionProvider", "CUDAExecutionProvider"
# Each use, the provider that it chooses where there is a GPU, and the bound on the relative L2 error of its arrays.
USES = {
    "rapidocr": (CPU, 1e-4),
    "rapidocr_with_its_gpu_switch": (CUDA, 1e-4),
    "older_rapidocr_with_its_gpu_switch": (CUDA, 1e-4),
    "magika": (CPU, 1e-4),
    "nudenet": (GPU, 1e-4),
    "fastembed": (CUDA, 1e-4),
    "rembg": (CUDA, 1e-3),  # the mask is rounded to bytes
    "faster_whisper": (CPU, 1e-4),
    "piper": (CUDA, 1e-3),
    "kokoro": (GPU, 1e-2),  # it takes sines of thousands of radians
    "quantized_kokoro": (GPU, 1e-1),
    "optimum_encoder": (GPU, 1e-4),
    "optimum_language_models": (GPU, 1e-4),
    "optimum_whisper": (GPU, 1e-4),
}
# A software GPU would spend many minutes on each of these. `--device` runs them on a real one.
LARGE = ("kokoro", "quantized_kokoro", "optimum_whisper")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its `peer` folder puts ONNX Runtime in reach, and nothing else of this set's."""
    folder = tmp_path_factory.mktemp("ort_users")
    (folder / "peer").mkdir()
    package = Path(onnxruntime.__file__).parent
    for path in (package, package.with_name(f"onnxruntime-{importlib.metadata.version('onnxruntime')}.dist-info")):
        (folder / "peer" / path.name).symlink_to(path)
    return folder


def python(*arguments, **variables):
    return subprocess.run([need("ort-users") / "bin/python", *arguments], env=os.environ | variables, timeout=1800)


def run(use, folder, *launcher, **variables):
    result = folder / "result.pickle"
    python(*launcher, Path(__file__).with_name("ort_users.py"), use, folder, result, **variables).check_returncode()
    return pickle.loads(result.read_bytes())


@functools.cache
def reference(use, folder):
    module, _, answers = run(use, folder, PYTHONPATH=str(folder / "peer"))
    assert module.startswith("onnxruntime")
    return answers


def test_onnx_runtime_is_not_installed():
    assert (
        python("-c", "import importlib.util as u; exit(7 if u.find_spec('onnxruntime') is None else 0)").returncode == 7
    )


@pytest.mark.parametrize("use", USES)
@pytest.mark.devices("cpu", "vulkan")
def test_a_library_gives_the_same_answers(use, device, folder):
    if use in LARGE and pumice.get_device(device).info["type"] == "software":
        pytest.skip("the model is too large for a software GPU")
    expected = reference(use, folder)
    module, provider, actual = run(use, folder, "-m", "pumice.ort", PUMICE_DEFAULT_DEVICE=device)
    provider_with_gpu, bound = USES[use]
    assert module.startswith("pumice") and provider == (CPU if device == "cpu" else provider_with_gpu)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        if isinstance(value, np.ndarray):
            assert (actual[name].shape, actual[name].dtype) == (value.shape, value.dtype), name
            assert np.linalg.norm(actual[name] - value) <= bound * np.linalg.norm(value), name
        else:
            assert actual[name] == value, name
