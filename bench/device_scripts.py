"""Unchanged PyTorch scripts on the device "pumice", beside the same on another device in eager mode.

    python -m bench.device_scripts [--device URI] [--peer cuda] [--scripts gpt2,lstm]

Each has a process of its own and an empty disk cache, and has the machine to itself from its first step on. The weights
are random, since time does not depend on them.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch

# It waits for the device, and gives a number to compare with the peer's.
Step = Callable[[], float]

_FIRST_STEPS = 3


def _training(network: torch.nn.Module, loss_of: Callable[[], torch.Tensor], device: str) -> Step:
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler(device, init_scale=1024)

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = loss_of()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return step


def gpt2(device: str) -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    network = GPT2LMHeadModel(GPT2Config()).to(device).train()
    tokens = torch.randint(50257, (8, 512)).to(device)
    return _training(network, lambda: network(tokens, labels=tokens).loss, device)


def resnet50(device: str) -> Step:
    import torchvision

    network = torchvision.models.resnet50().to(device)
    images, labels = torch.randn(64, 3, 224, 224).to(device), torch.randint(1000, (64,)).to(device)
    return _training(network, lambda: torch.nn.functional.cross_entropy(network(images), labels), device)


def generate(device: str, is_compiled: bool = False) -> Step:
    """In the shape of SmolLM2-360M. Only Pumice compiles, so that its peer is eager mode either way."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "num_key_value_heads": 5}
    config = LlamaConfig(vocab_size=49152, num_hidden_layers=32, tie_word_embeddings=True, **sizes)
    network = LlamaForCausalLM(config).half().to(device).eval()
    options: dict[str, Any] = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    if is_compiled and device == "pumice":
        network.forward = torch.compile(network.forward)
        options["cache_implementation"] = "static"
    prompt = torch.randint(3, 49152, (1, 32)).to(device)
    mask = torch.ones_like(prompt)
    return lambda: float(network.generate(prompt, attention_mask=mask, **options).tolist()[0][32])


def lstm(device: str) -> Step:
    network = torch.nn.LSTM(512, 512, num_layers=2).to(device)
    sequence = torch.randn(200, 8, 512).to(device)
    return torch.no_grad()(lambda: network(sequence)[0].abs().sum().item())


SCRIPTS: dict[str, Callable[[str], Step]] = {
    "gpt2": gpt2,
    "resnet50": resnet50,
    "generate": generate,
    "generate-compiled": partial(generate, is_compiled=True),
    "lstm": lstm,
}


class Timing(NamedTuple):
    first_steps: float
    step: float
    results: list[float]


def _timed(step: Step) -> tuple[float, float]:
    start = time.perf_counter()
    result = step()
    return time.perf_counter() - start, result


def _prepare(name: str, device: str, uri: str | None) -> Step:
    if device == "pumice":
        import pumice.torch

        pumice.torch.enable_device(uri)
    torch.manual_seed(0)
    return SCRIPTS[name](device)


def _measure(name: str, device: str, options: argparse.Namespace, ready: Any, turn: Any) -> Timing:
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(PUMICE_CACHE_DIR=cache, __GL_SHADER_DISK_CACHE_PATH=cache, MESA_SHADER_CACHE_DIR=cache)
        try:
            step = _prepare(name, device, options.device)
        finally:
            ready.wait()  # a step's time is mostly the host's, so no other script may still be loading
        with turn:
            times, results = zip(*[_timed(step) for _ in range(_FIRST_STEPS + options.runs)], strict=True)
    return Timing(sum(times[:_FIRST_STEPS]), statistics.median(times[_FIRST_STEPS:]), list(results[:_FIRST_STEPS]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="Pumice's device URI")
    parser.add_argument("--peer", default="cuda", help="PyTorch's own device (default: %(default)s)")
    parser.add_argument("--scripts", type=lambda text: text.split(","), default=list(SCRIPTS))
    parser.add_argument("--runs", type=int, default=21)
    options = parser.parse_args()
    context, devices = multiprocessing.get_context("spawn"), ("pumice", options.peer)
    count = len(devices) * len(options.scripts)
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as processes:
        ready, turn = manager.Barrier(count), manager.Lock()
        pending = {
            name: [processes.submit(_measure, name, device, options, ready, turn) for device in devices]
            for name in options.scripts
        }
        print(f"| Script | Pumice, ms | {options.peer}, ms | Ratio | First three steps, s | Their results |")
        print("|---|---|---|---|---|---|")
        for name, pair in pending.items():
            ours, theirs = (it.result() for it in pair)
            results = "; ".join(" ".join(f"{number:.5g}" for number in it.results) for it in (ours, theirs))
            times = f"{1e3 * ours.step:.1f} | {1e3 * theirs.step:.1f} | {ours.step / theirs.step:.2f}"
            print(f"| {name} | {times} | {ours.first_steps:.1f}; {theirs.first_steps:.1f} | {results} |", flush=True)


if __name__ == "__main__":
    main()
