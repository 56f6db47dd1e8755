"""Exports language models to ONNX as the Hugging Face Hub has them, and decodes with their caches as state."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import pumice

# Each `present` output becomes the `past_key_values` input of the next call.
CACHE = {"present.*": "past_key_values.*"}


def export(network: Any, path: Path) -> None:
    """Writes a causal model from transformers with the inputs and outputs that exports on the hub have."""
    import torch
    from transformers import DynamicCache

    class WithPlainCache(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, ids: Any, mask: Any, past: list[Any]) -> tuple[Any, ...]:
            cache = DynamicCache()
            for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
                cache.update(keys, values, layer)
            logits = self.network(input_ids=ids, attention_mask=mask, past_key_values=cache).logits
            return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    ids = torch.ones(2, 3, dtype=torch.int64)
    layers = network(input_ids=ids.repeat(1, 2), use_cache=True).past_key_values.layers
    past = [tensor.detach().contiguous() for layer in layers for tensor in (layer.keys, layer.values)]
    names = [f"{layer}.{kind}" for layer in range(len(layers)) for kind in ("key", "value")]
    program = torch.onnx.export(
        WithPlainCache().eval(),
        (ids, torch.ones(2, 9, dtype=torch.int64), past),
        input_names=["input_ids", "attention_mask", *(f"past_key_values.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=({0: "batch", 1: "length"}, {0: "batch", 1: "total"}, [{0: "batch", 2: "past"}] * len(past)),
        opset_version=20,
        verbose=False,
    )
    partial = path.with_suffix(".partial")
    program.save(partial, external_data=False)
    partial.rename(path)


def exported_model(repository: str) -> Path:
    from huggingface_hub import cached_assets_path

    path = cached_assets_path("pumice", repository) / "model.onnx"
    if not path.exists():
        from transformers import AutoModelForCausalLM

        export(AutoModelForCausalLM.from_pretrained(repository, dtype="float32").eval(), path)
    return path


def greedy_tokens(model: pumice.Model, prompt: Sequence[int]) -> Iterator[int]:
    """The prompt goes in at once, and after that each call takes one token."""
    new, total = list(prompt), len(prompt)
    while True:
        logits = model(input_ids=[new], attention_mask=np.ones((1, total), np.int64))
        token = int(logits[0, -1].numpy().argmax())
        yield token
        new, total = [token], total + 1
