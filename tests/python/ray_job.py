"""What test_ray.py runs where Ray is installed: jobs on a local cluster, in one of which a worker is killed."""

import os
import pickle
import signal
import sys
from pathlib import Path
from unittest import mock

import embed_with_ray
import numpy as np
import pytest
import ray

import pumice
import pumice.ray
from pumice.ray import Predictor
from small_models import ARITHMETIC, A, B

FOLDER = Path.cwd()


class Mortal(Predictor):
    """The first worker to get to its second batch is killed with that in hand."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.batches = 0
        with (FOLDER / "loads").open("a") as loads:
            print(os.getpid(), file=loads)

    def __call__(self, batch):
        self.batches += 1
        if self.batches == 2:
            try:
                (FOLDER / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
            except FileExistsError:
                pass
        return {**super().__call__(batch), "worker": np.full(len(batch["text"]), os.getpid())}


def check_one_process():
    predictor = Predictor(ARITHMETIC, "cpu", keep_columns="id", outputs=["difference"])
    rows = np.empty(2, object)
    rows[:] = [*A]
    columns = predictor({"a": rows, "b": B, "id": [5, 6], "unused": [0, 0]})
    assert {name: np.asarray(column).tolist() for name, column in columns.items()} == {
        "id": [5, 6],
        "difference": (A - B).tolist(),
    }
    with pytest.raises(pumice.InputError, match='no column "b"; it has a'):
        predictor({"a": A})
    rows[1] = A[1, :2]
    with pytest.raises(pumice.InputError, match="differ in shape"):
        predictor({"a": rows, "b": B})
    with pytest.raises(pumice.UnsupportedError, match="state"):
        Predictor(ARITHMETIC, "cpu", state={"quotient": "a"})


def check_the_choice_among_gpus():
    kinds = [("integrated", "Intel", "aa"), ("discrete", "AMD", "b-b"), ("discrete", "AMD", "c-c")]
    infos = [{"uri": f"vulkan://{i}", "type": t, "vendor": v, "uuid": u} for i, (t, v, u) in enumerate(kinds)]
    machine = {
        "get_first_device": lambda: mock.Mock(uri="vulkan://1", info=infos[1]),
        "get_driver": lambda name: mock.Mock(query_available_devices=lambda: infos),
        "get_device": lambda uri: mock.Mock(uri=uri),
    }
    for assigned, index in [([], 1), ([0], 1), (["1"], 2), (["GPU-CC"], 2)]:
        with (
            mock.patch.multiple(pumice.ray, **machine),
            mock.patch.object(ray, "get_gpu_ids", return_value=assigned),
            mock.patch.dict(os.environ, PUMICE_DEFAULT_DEVICE=""),
        ):
            assert pumice.ray.worker_device().uri == f"vulkan://{index}"


def check_a_pickled_model():
    rows = [{"a": a.tolist(), "b": b} for a, b in zip(A, B, strict=True)]
    results = ray.data.from_items(rows, override_num_blocks=1).map_batches(
        Predictor, fn_constructor_args=[pumice.load(ARITHMETIC, "cpu")], compute=ray.data.ActorPoolStrategy(size=1)
    )
    np.testing.assert_array_equal([row["quotient"] for row in results.take_all()], A / B)


if __name__ == "__main__":
    check_one_process()
    context = ray.init(address="local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=400 << 20)
    try:
        assert context.address_info["node_ip_address"] == "127.0.0.1"
        check_the_choice_among_gpus()
        Path("rows").write_bytes(pickle.dumps(embed_with_ray.embed(sys.argv[1:], 2, Mortal)))
        check_a_pickled_model()
    finally:
        ray.shutdown()
