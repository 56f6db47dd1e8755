"""What each process of test_torch_distributed.py runs: `distributed_scenarios.py SCENARIO DEVICE FOLDER`."""

import copy
import os
import signal
import sys
from pathlib import Path

import networks
import torch
import torch.distributed as dist
from networks import assert_matches, moved
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pumice.torch

RANK = int(os.environ.get("RANK", "0"))
OTHER = 1 - RANK


def run_collectives(device, is_async):
    """What each collective leaves in its tensors."""
    results = {}

    def own(*shape, dtype=torch.float32):
        return (torch.arange(torch.Size(shape).numel(), device=device).reshape(shape) + 100 * RANK).to(dtype)

    def blank(*shape):
        return torch.zeros(shape, device=device)

    def run(collective, written, *args, **kwargs):
        if work := collective(written, *args, async_op=is_async, **kwargs):
            work.wait()
            assert device == "cpu" or not isinstance(work, dist.Work) or work.is_completed()
        results[collective.__name__, len(results)] = moved(written, "cpu")

    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        run(dist.all_reduce, own(3, 100, dtype=dtype))
    run(dist.all_reduce, own(4), dist.ReduceOp.MAX)
    run(dist.all_reduce, own(2, 3).T)
    run(dist.all_reduce, own(1).sum())
    run(dist.all_reduce, own(0))
    run(dist.all_reduce, torch.view_as_complex(own(3, 2)))
    run(dist.all_reduce_coalesced, [own(2), own(3)])
    run(dist.broadcast, nn.Parameter(own(5)), 1)
    run(dist.all_gather, [blank(3), blank(3)], own(3))
    run(dist.all_gather, list(blank(2, 3).unbind()), own(3))
    run(dist.all_gather_into_tensor, blank(6), own(3))
    run(dist.reduce_scatter_tensor, blank(3), own(6))
    run(dist.reduce_scatter, blank(3), [own(3), own(3) * 2])
    run(dist.scatter, blank(3), [own(3), own(3) * 2] if RANK == 0 else None, 0)
    run(dist.all_to_all_single, blank(2 + 2 * RANK), own(3), [1 + RANK] * 2, [1, 2])

    total, parts, whole = own(3), [blank(3), blank(3)] if RANK == 1 else None, own(2, 4)
    works = [dist.reduce(total, 1, async_op=True), dist.gather(own(3), parts, 1, async_op=True)]
    works += [dist.all_reduce(row, async_op=True) for row in whole]
    for work in works:
        work.wait()
    results["rooted"] = (total, parts) if RANK == 1 else None
    results["rows"] = whole
    results["future"] = dist.all_reduce(own(3), async_op=True).get_future().then(lambda it: it.value()[0] / 2).wait()
    assert results["future"].device.type == device
    return results


def run_point_to_point(device):
    sent, arrived = torch.full([100], RANK + 1.0, device=device), [torch.zeros(100, device=device) for _ in range(3)]
    receiving = dist.irecv(arrived[0], OTHER)  # both ask first, which would hang if it waited
    sending = dist.isend(sent, OTHER)
    assert sending.wait()
    assert receiving.wait()
    operations = [dist.P2POp(dist.irecv, arrived[1], OTHER), dist.P2POp(dist.isend, sent * 2, OTHER)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return arrived, dist.recv(arrived[2]) if RANK == 0 else dist.send(sent * 3, 0)


def collectives(folder, backend="gloo"):
    dist.init_process_group(backend)
    for is_async in (False, True):
        assert_matches(run_collectives("pumice", is_async), run_collectives("cpu", is_async), 0)
    assert_matches(run_point_to_point("pumice"), run_point_to_point("cpu"), 0)

    gathered, announced = [None, None], [f"from {RANK}"]
    dist.all_gather_object(gathered, {"rank": torch.tensor(RANK, device="pumice")})
    dist.broadcast_object_list(announced, 1, device=torch.device("pumice"))
    assert ([it["rank"].item() for it in gathered], announced) == ([0, 1], ["from 1"])

    alone, x = dist.new_subgroups(1)[0], torch.ones(2, device=f"pumice:{RANK}")
    dist.all_reduce(x, group=alone)
    dist.all_reduce(x, group=dist.new_group([0, 1]))
    assert x.tolist() == [2, 2]
    dist.barrier()
    dist.barrier(device_ids=[RANK])
    if backend:  # PyTorch asks for the name
        dist.monitored_barrier()


def collectives_with_no_backend_named(folder):
    collectives(folder, None)


def train(network, batches, loss_of):
    optimizer, losses = torch.optim.AdamW(network.parameters(), 3e-3), []
    for batch in batches:
        optimizer.zero_grad()
        losses.append(loss_of(network, batch))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def bert(folder):
    """Each process takes half of every batch."""
    from transformers import BertForSequenceClassification

    dist.init_process_group("gloo")
    config = networks.bert_config()
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0
    torch.manual_seed(0)
    network, batches = (
        BertForSequenceClassification(config),
        torch.randint(config.vocab_size, (4, 8, 12)).repeat(5, 1, 1),
    )

    compilations = []

    def loss_of(network, ids):
        compilations.append(pumice.torch.metrics()["compilations"])
        return network(ids, labels=ids[:, 0] % 2).loss

    expected = train(copy.deepcopy(network), batches, loss_of)
    if RANK == 1:  # it must start from the first one's weights
        network = BertForSequenceClassification(config)
    parallel = DistributedDataParallel(network.to("pumice"), device_ids=[RANK], bucket_cap_mb=0.02)
    losses = train(parallel, batches.chunk(2, 1)[RANK].to("pumice"), loss_of)
    dist.all_reduce(losses)
    assert_matches(losses / 2, expected, 1e-3)
    assert expected[-1] < 0.8 * expected[0]

    assert compilations[-1] == compilations[-10], compilations
    assert pumice.torch.metrics()["fallbacks"] == {}


class Branching(nn.Module):
    """The first process uses one branch, the second another, and neither the third."""

    def __init__(self):
        super().__init__()
        self.shared = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.branches = nn.ModuleList(nn.Linear(4, 1) for _ in range(3))

    def forward(self, x):
        return self.branches[RANK](self.shared(x)).tanh().square().mean()


def options_of_data_parallel(folder):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    def run(device, hook=None, **options):
        torch.manual_seed(RANK)
        network = DistributedDataParallel(Branching().to(device), **options)
        if hook:
            network.register_comm_hook(None, hook)
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        for x in torch.randn(3, 8, 4).to(device):
            optimizer.zero_grad()
            if "static_graph" not in options:
                with network.no_sync():
                    network(x * 2).backward()
            network(x).backward()
            optimizer.step()
        return network.state_dict()

    dist.init_process_group("gloo")
    unused = {"find_unused_parameters": True}
    for options in (
        unused,
        unused | {"gradient_as_bucket_view": True},
        unused | {"hook": allreduce_hook},
        {"static_graph": True},
    ):
        assert_matches(run("pumice", **options), run("cpu", **options))


def killed(folder):
    dist.init_process_group("gloo")
    network = DistributedDataParallel(nn.Linear(4, 1).to("pumice"))

    def loss_of(network, step):
        loss = network(torch.ones(2, 4, device="pumice")).sum()
        if RANK == 1 and step == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return loss

    train(network, range(10), loss_of)


def trainer(folder):
    """transformers' Trainer, with nothing in the script but `enable_device`."""
    from transformers import BertForSequenceClassification, Trainer, TrainingArguments

    torch.manual_seed(RANK)
    config = networks.bert_config()
    rows = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.arange(32 * 6).reshape(32, 6) % 37]
    options = TrainingArguments(folder, max_steps=4, bf16=True, report_to=[], per_device_train_batch_size=4)
    it = Trainer(BertForSequenceClassification(config), options, train_dataset=rows)
    assert it.train().metrics["epoch"] == 1
    assert it.predict(rows).predictions.shape == (32, 2)
    assert_same_everywhere(it.model)


def lightning(folder):
    import lightning
    from lightning_modules import Regressor, batches

    torch.manual_seed(RANK)
    module = Regressor()
    options = {"max_epochs": 2, "logger": False, "default_root_dir": folder, "enable_progress_bar": False}
    it = lightning.Trainer(accelerator="pumice", devices=2, precision="bf16-mixed", **options)
    it.fit(module, batches())
    assert (it.global_step, module.seen) == (4, {("pumice", torch.bfloat16)})
    assert_same_everywhere(module.to("pumice"))


def assert_same_everywhere(network):
    weights = nn.utils.parameters_to_vector(network.parameters()).detach()
    both = weights.new_empty(2, len(weights))
    dist.all_gather_into_tensor(both.flatten(), weights)
    assert weights.device.type == "pumice"
    assert torch.equal(*both)


if __name__ == "__main__":
    _, scenario, uri, folder = sys.argv
    pumice.torch.enable_device(uri)
    globals()[scenario](folder)
    dist.destroy_process_group()
    Path(folder, f"done {RANK}").touch()
