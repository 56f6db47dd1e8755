"""torch.distributed with the device's tensors. All traffic stays on loopback."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import loopback_torchrun
import pytest
import torch
import torch.distributed as dist

from pumice.torch._device import choice

pytestmark = pytest.mark.devices("cpu")

SCENARIOS = Path(__file__).with_name("distributed_scenarios.py")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@pytest.mark.parametrize("backend", ["gloo", None])
def test_a_group_of_one(backend, lazy, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group(backend, init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        for device in (lazy, "cpu"):
            gathered = torch.zeros(3, device=device)
            dist.all_gather_into_tensor(gathered, torch.arange(3.0, device=device), async_op=True).wait()
            assert gathered.tolist() == [0, 1, 2]
        network = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(lazy), find_unused_parameters=True)
        network(torch.ones(3, 2, device=lazy)).sum().backward()
        assert network.module.weight.grad.tolist() == [[3, 3]]
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(("rank", "uri"), [(0, "vulkan://1"), (1, "vulkan://2"), (2, "vulkan://1")])
def test_local_ranks_take_the_best_gpus_in_turn(rank, uri, monkeypatch):
    class Listed:
        def __init__(self, uri, kind="discrete"):
            self.info = {"uri": uri, "type": kind}

        def query_available_devices(self):
            return [Listed("vulkan://0", "integrated").info, Listed("vulkan://1").info, Listed("vulkan://2").info]

    monkeypatch.setenv("LOCAL_RANK", str(rank))
    monkeypatch.delenv("PUMICE_DEFAULT_DEVICE", raising=False)
    monkeypatch.setattr(choice, "get_first_device", lambda: Listed("vulkan://1"))
    monkeypatch.setattr(choice, "get_device", Listed)
    monkeypatch.setattr(choice, "get_driver", Listed)
    assert choice._device_for_rank().info["uri"] == uri


def start(arguments, **variables):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"} | variables
    return subprocess.Popen([sys.executable, *arguments], env=environment, stderr=subprocess.PIPE, text=True)


def finish(process):
    try:
        errors = process.communicate(timeout=500)[1]
    finally:
        process.terminate()
    return process.returncode, errors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "device"),
    [
        *((name, "cpu") for name in ("collectives", "collectives_with_no_backend_named", "options_of_data_parallel")),
        *((name, "cpu") for name in ("bert", "trainer", "lightning")),
        *((name, "vulkan") for name in ("collectives", "bert")),
    ],
    indirect=["device"],
)
def test_two_processes_under_torchrun(scenario, device, tmp_path):
    torchrun = [loopback_torchrun.__file__, "--nproc-per-node=2"]
    status, errors = finish(start([*torchrun, SCENARIOS, scenario, device, tmp_path]))
    assert status == 0, errors
    assert len([*tmp_path.glob("done *")]) == 2


@pytest.mark.slow
def test_when_one_process_is_killed_the_other_raises_and_exits(device, tmp_path):
    """They are started by hand, since torchrun would itself stop the second."""
    store = loopback_torchrun.open_store()
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    arguments = [SCENARIOS, "killed", device, tmp_path]
    processes = [start(arguments, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", **shared) for rank in "01"]
    (status, errors), (other_status, _) = map(finish, processes)
    assert (status, other_status) == (1, -signal.SIGKILL), errors
    assert "RuntimeError" in errors
    assert "backward" in errors
