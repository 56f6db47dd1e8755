"""Runs the C program that tests the C interface."""

import re
import subprocess

import pytest

import pumice
from checkpoints import write_fixed_logits
from small_models import ARITHMETIC, ROOT, model_bytes

MODELS = {
    "arithmetic": ARITHMETIC,
    "unsupported": model_bytes("g (float[3] x) => (float[3] y) { y = com.example.Unheard(x) }"),
    "sum": model_bytes("""
        g (float[1, 3] x, float[1, 3] old_sum) => (float[1, 3] y, float[1, 3] new_sum) {
            new_sum = Add(old_sum, x)
            y = Neg(new_sum)
        }"""),
    "endless": model_bytes("""
        g (float[1, 3] x) => (float[1, 3] y) <bool yes = {1}> {
            y = Loop("", yes, x) <body = step (int64 i, bool on, float[1, 3] v) => (bool again, float[1, 3] w) {
                again = Identity(on)
                w = Sin(v)
            }>
        }"""),
}


def write_models(folder):
    for name, model in MODELS.items():
        (folder / f"{name}.onnx").write_bytes(model)
    write_fixed_logits(folder / "language", range(6))


@pytest.mark.devices("cpu", "vulkan", "opencl")
def test_the_c_program_passes(device, tmp_path):
    write_models(tmp_path)
    program = ROOT / "build/tests/c_api_test"
    result = subprocess.run([program, device], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", f"{pumice.__version__}\n")


def test_the_library_exports_what_the_header_declares_and_only_its_own_symbols():
    header = (ROOT / "include/pumice/pumice.h").read_text()
    library = ROOT / "build/python/pumice/libpumice.so"
    exported = subprocess.check_output(["nm", "-DC", "--defined-only", "--format=just-symbols", library], text=True)
    plain = {name for name in exported.splitlines() if not re.match(r"((typeinfo|vtable).* for )?pumice::", name)}
    assert plain == set(re.findall(r"^PUMICE_C_API .*?(pumice_\w+)\(", header, re.MULTILINE))
