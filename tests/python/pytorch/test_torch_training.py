"""Training on the device follows training on the CPU."""

import contextlib
import copy
import functools
import random
import re
import subprocess
import sys

import networks
import numpy as np
import pytest
import torch
from networks import assert_matches, moved
from torch import nn
from torch.utils.checkpoint import checkpoint

import pumice
from small_models import ROOT

pytestmark = pytest.mark.devices("cpu")

OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=1e-3),
    "adamw": functools.partial(torch.optim.AdamW, lr=3e-3),
    "fused": functools.partial(torch.optim.AdamW, lr=3e-3, fused=True),
}


def images():
    def draw():
        labels = torch.randint(5, (8,))
        return torch.randn(8, 3, 12, 12) + labels[:, None, None, None], labels

    return networks.small_cnn(), draw, lambda network, batch: nn.functional.cross_entropy(network(batch[0]), batch[1])


def text():
    from transformers import BertForSequenceClassification

    def draw(length=12):
        batch = networks.sentences(length)
        return batch | {"labels": batch["input_ids"][:, 0] % 2}

    return BertForSequenceClassification(networks.bert_config()), draw, lambda network, batch: network(**batch).loss


def steps(network, batches, loss_of, optimizer, device):
    network = copy.deepcopy(network).to(device)
    optimizer = OPTIMIZERS[optimizer](network.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 4, 1, 10 / (step + 1)))
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(network, moved(batch, device))
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        yield loss.item()


@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
@pytest.mark.parametrize(
    ("task", "optimizer"),
    [
        (images, "sgd"),
        (text, "adamw"),
        *(pytest.param(*it, marks=pytest.mark.slow) for it in [(images, "adamw"), (text, "sgd"), (images, "fused")]),
    ],
)
def test_the_loss_follows_the_cpu_with_no_new_compilation_or_memory(task, optimizer, lazy, grown):
    network, draw, loss_of = task()
    batches = [draw() for _ in range(20)]
    expected = list(steps(network, batches, loss_of, optimizer, "cpu"))
    history = [
        (loss, grown["compilations"], torch.pumice.memory_allocated())
        for loss in steps(network, batches, loss_of, optimizer, lazy)
    ]
    losses, compilations, memory = zip(*history, strict=True)
    assert losses == pytest.approx(expected, abs=1e-3)
    assert max(expected) - min(expected) > 0.05
    assert compilations[2] == compilations[-1]
    assert max(memory[10:]) <= max(memory[:10])
    assert grown["fallbacks"] == {}


@pytest.mark.slow
@pytest.mark.devices("cpu", "vulkan")
def test_batches_of_any_length_stop_compiling(lazy, grown):
    network, draw, loss_of = text()
    batches = [draw(length) for length in random.Random(0).sample(range(8, 129), 40)]
    history = [(loss, grown["compilations"]) for loss in steps(network, batches, loss_of, "adamw", lazy)]
    losses, compilations = zip(*history, strict=True)
    assert losses == pytest.approx(list(steps(network, batches, loss_of, "adamw", "cpu")), abs=1e-3)
    assert compilations[8] == compilations[-1] <= 10


@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
def test_autocast_with_loss_scaling(lazy, grown):
    network, draw, loss_of = images()
    network, batch = network.to(lazy), moved(draw(), lazy)
    optimizer, scaler = (
        OPTIMIZERS["sgd"](network.parameters()),
        torch.amp.GradScaler("pumice", 2.0**22, backoff_factor=1 / 16),
    )
    losses = []
    for _ in range(12):
        optimizer.zero_grad()
        with torch.autocast("pumice"):
            loss = loss_of(network, batch)
            assert (network[0](batch[0]).dtype, loss.dtype) == (torch.float16, torch.float32)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert scaler.get_scale() < 2**22
    assert losses[1] == pytest.approx(losses[0])  # the first gradients overflowed
    assert losses[-1] < 0.8 * losses[0]
    assert grown["fallbacks"] == {}


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_replays_dropout(is_reentrant, lazy):
    def gradient_and_next_draw(wrap):
        torch.manual_seed(1)
        x = torch.ones(64, device=lazy, requires_grad=True)
        wrap(lambda x: nn.functional.dropout(x, 0.5) * x, x).sum().backward()
        return x.grad, torch.rand(4, device=lazy)

    plain = gradient_and_next_draw(lambda block, x: block(x))
    assert 0 < plain[0].count_nonzero() < 64
    assert_matches(gradient_and_next_draw(functools.partial(checkpoint, use_reentrant=is_reentrant)), plain)


@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
@pytest.mark.parametrize("mistake", ["label", "token"])
@pytest.mark.parametrize("made", ["on the host", "on the device"])
def test_training_goes_on_after_a_bad_batch_as_if_it_had_been_skipped(made, mistake, lazy):
    start = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3))
    good = torch.tensor([0, 4] * 20), torch.tensor([-100, 2] * 20)
    bad = (good[0], good[1] + 1) if mistake == "label" else (good[0] + 1, good[1])

    def train(device, batches):
        network = copy.deepcopy(start).to(device)
        optimizer = torch.optim.Adam(network.parameters(), 0.1)
        for batch in batches:
            tokens, labels = (x.to(device) if made == "on the host" else x.to(device) * 1 for x in batch)
            raising = pytest.raises(pumice.InputError, match="^cross_entropy" if mistake == "label" else "^embedding")
            with raising if batch is bad else contextlib.nullcontext():
                nn.functional.cross_entropy(network(tokens), labels).backward()
                optimizer.step()
                optimizer.zero_grad()
        return network.state_dict(), optimizer.state_dict()["state"]

    assert_matches(train(lazy, [bad, good, bad, good]), train("cpu", [good, good]))


def test_a_step_with_labels_from_the_host_is_one_graph(lazy, grown):
    network = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3)).to(lazy)
    optimizer, labels = torch.optim.SGD(network.parameters(), 0.1), torch.tensor([[-100, 2] * 40]).to(lazy)
    pumice.torch.mark_step()
    grown.reset()
    nn.functional.cross_entropy(network(torch.ones(80, dtype=torch.int64).to(lazy)), labels.view(-1)).backward()
    optimizer.step()
    assert grown["compilations"] + grown["cache_hits"] == 1


def test_indices_that_follow_from_the_hosts_are_checked_with_no_graph_of_the_model(lazy):
    network = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3)).to(lazy)
    labels = torch.tensor([2, -100, 2, 0, 1, 2]).to(lazy)
    with pumice.torch.profile() as profiles:
        nn.functional.cross_entropy(network(torch.arange(5, device=lazy) + 4), labels[1:] * 1).backward()
        assert profiles == []
    (profile,) = profiles
    assert any("mm" in node["name"] for node in profile.nodes)


@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
def test_a_step_in_pieces_follows_the_cpu_and_is_cut_in_the_same_places(lazy, grown, monkeypatch):
    from pumice.torch._device import session

    monkeypatch.setattr(session, "_FIRST_PIECE_CALLS", 3)
    monkeypatch.setattr(session.session, "min_piece_bytes", 1)
    pumice.torch.mark_step()
    network, draw, loss_of = images()
    batches = [draw() for _ in range(5)]
    history = [
        (loss, grown["compilations"], grown["cache_hits"]) for loss in steps(network, batches, loss_of, "sgd", lazy)
    ]
    losses, compilations, hits = zip(*history, strict=True)
    assert losses == pytest.approx(list(steps(network, batches, loss_of, "sgd", "cpu")), abs=1e-4)
    assert compilations[2] == compilations[4]
    assert hits[4] - hits[3] >= 4


def test_a_bad_index_in_a_gradient_hook_stops_the_step(lazy):
    weight = torch.ones(3, device=lazy, requires_grad=True)
    weight.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor([3]).to(lazy), 0))
    optimizer = torch.optim.Adam([weight])
    weight.sum().backward()
    with pytest.raises(pumice.InputError, match="index_fill"):
        optimizer.step()
    assert weight.tolist() == [1, 1, 1]
    assert not optimizer.state


@pytest.mark.slow
def test_a_resumed_trainer_ends_where_one_that_ran_through_does(lazy, tmp_path):
    from trainer_arguments import OnPumice
    from transformers import BertForSequenceClassification, Trainer

    config, draw = networks.bert_config(), text()[1]
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.2
    network = BertForSequenceClassification(config)
    rows = [{name: column[0] for name, column in draw().items()} for _ in range(32)]
    options = {"max_steps": 6, "save_steps": 3, "learning_rate": 3e-3, "gradient_checkpointing": True, "report_to": []}
    weights = []
    for start in (None, str(tmp_path / "checkpoint-3")):
        trainer = Trainer(copy.deepcopy(network), OnPumice(tmp_path, **options), train_dataset=rows)
        trainer.train(resume_from_checkpoint=start)
        weights.append(trainer.model.state_dict())
    assert_matches(*weights)


@pytest.mark.slow
def test_the_trainer_of_transformers(lazy, tmp_path):
    from trainer_arguments import OnPumice
    from transformers import Trainer, TrainingArguments

    network, draw, _ = text()
    rows = [{name: column[0] for name, column in draw().items()} for _ in range(32)]
    losses = []
    for arguments in (TrainingArguments, OnPumice):
        options = arguments(
            tmp_path, num_train_epochs=3, learning_rate=3e-3, report_to=[], use_cpu=arguments is not OnPumice
        )
        trainer = Trainer(copy.deepcopy(network), options, train_dataset=rows)
        losses.append(trainer.train().training_loss)
    assert trainer.model.device == lazy
    assert losses[1] == pytest.approx(losses[0], abs=1e-3)
    assert_matches(type(network).from_pretrained(tmp_path / "checkpoint-12").state_dict(), trainer.model.state_dict())


@pytest.mark.slow
def test_the_example_learns(device):
    command = [sys.executable, ROOT / "examples/train_on_device.py", "--device", device, "--epochs", "3"]
    assert float(re.findall(r"accuracy ([\d.]+)%", subprocess.check_output(command, text=True))[-1]) > 90


@pytest.mark.slow
@pytest.mark.parametrize("task", [images, text])
def test_a_training_step_as_stablehlo_gives_the_same_results_under_xla(task, lazy, tmp_path, monkeypatch):
    from pumice.torch._device import session as module
    from tools.workspace import need

    session, traces, trace = module.session, [], module.session.trace
    monkeypatch.setattr(module, "_CALLS_WORTH_STARTING", 1 << 20)
    # The leaves are held, so that none is donated.
    monkeypatch.setattr(session, "trace", lambda more: traces.append((it := trace(more), it.leaves)) or it)
    network, draw, loss_of = task()
    list(steps(network, [draw(), draw()], loss_of, "sgd", lazy))
    last = next(it for it, _ in reversed(traces) if it)
    inputs, expected = ([session.download(x).numpy() for x in it] for it in (last.leaves, last.roots))
    files = [tmp_path / name for name in ("step.mlir", "inputs.npz", "results.npz")]
    files[0].write_text(pumice.torch.last_mlir())
    np.savez(files[1], *inputs)
    subprocess.run([need("xla") / "bin/python", ROOT / "tests/python/pytorch/run_under_xla.py", *files], check=True)
    assert len(expected) >= 3 * len(list(network.parameters()))  # each with its gradient and momentum
    for result, wanted in zip(np.load(files[2]).values(), expected, strict=True):
        np.testing.assert_allclose(result, wanted, 1e-4, 1e-5, strict=True)
