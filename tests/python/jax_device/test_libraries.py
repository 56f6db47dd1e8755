"""Unchanged programs in JAX's libraries give the CPU's results with only the platform set."""

import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

PROGRAMS = Path(__file__).with_name("library_programs.py")


@functools.cache
def results_of(name, platform, uri=""):
    with tempfile.TemporaryDirectory() as folder:
        variables = {"JAX_PLATFORMS": platform, "PUMICE_DEFAULT_DEVICE": uri, "KERAS_HOME": folder}
        command = [sys.executable, PROGRAMS, name, f"{folder}/results.npz"]
        run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
        assert (run.returncode, run.stdout) == (0, f"{platform}\n"), run.stderr
        assert "Vulkan validation" not in run.stderr
        with np.load(command[-1]) as results:
            return dict(results)


@pytest.mark.slow
@pytest.mark.devices("cpu", "vulkan")
@pytest.mark.parametrize("name", ["flax", "equinox", "numpyro", "diffrax", "keras"])
def test_a_program_matches_the_cpu(name, device):
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is missing")
    ours, theirs = results_of(name, "pumice", device), results_of(name, "cpu")
    assert list(ours) == list(theirs) != []
    for key, expected in theirs.items():
        assert np.isfinite(expected).all(), key
        np.testing.assert_allclose(ours[key], expected, 1e-3, 1e-4, err_msg=key, strict=True)
