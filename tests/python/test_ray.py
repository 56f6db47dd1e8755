"""`pumice.ray` on a local cluster."""

import os
import pickle
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from small_models import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def python_with_ray():
    folder = ROOT / ".dev" / f"ray-for-{Path(sys.prefix).name}"
    if not (folder / ".installed").exists():
        subprocess.run([sys.executable, "-m", "venv", "--system-site-packages", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", "--no-compile", "ray[data]==2.60.*"], check=True)
        (folder / ".installed").touch()
    return folder / "bin/python"


def test_a_job_matches_one_process_and_survives_the_loss_of_a_worker(python_with_ray, tmp_path):
    example = runpy.run_path(ROOT / "examples/semantic_search.py")
    texts = [f"{first} {second}" for first in example["SAMPLE_LINES"] for second in ["", *example["SAMPLE_LINES"]]]
    expected = example["Embedder"]("cpu").embed(texts)

    # Without this file, Ray asks the clouds' metadata services where it runs, even with usage reporting off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    with tempfile.TemporaryDirectory() as short_folder:  # the paths of Ray's sockets must be short
        environment = {
            **os.environ,
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short_folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps it to the loopback address
            # A busy machine is slow to start the cluster.
            "RAY_raylet_start_wait_time_s": "600",
            "RAY_agent_register_timeout_ms": "600000",
            "RAY_worker_register_timeout_seconds": "600",
            "HF_HUB_OFFLINE": "1",
            "PUMICE_DEFAULT_DEVICE": "cpu://?threads=1",
            "PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "examples")]),
        }
        job = [python_with_ray, ROOT / "tests/python/ray_job.py", *texts]
        subprocess.run(job, cwd=tmp_path, env=environment, check=True, timeout=900)

    rows = pickle.loads((tmp_path / "rows").read_bytes())
    assert [row["line"] for row in rows] == list(range(len(texts)))
    np.testing.assert_allclose([row["embedding"] for row in rows], expected, atol=1e-5)
    loads = (tmp_path / "loads").read_text().split()
    assert (tmp_path / "killed").exists()
    assert len(loads) == len(set(loads)) <= 3  # once in each worker, and perhaps in the one that took a place
    assert len({row["worker"] for row in rows}) >= 2
