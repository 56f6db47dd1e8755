"""The cases of the suite and their inputs. Nothing here needs PyTorch, so that Pumice is timed without it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Precision = Literal["f16", "f32"]
Inputs = dict[str, NDArray[Any]]

# Bounds on the relative L2 error against PyTorch in f32.
TOLERANCES: dict[Precision, float] = {"f16": 1e-2, "f32": 1e-4}
GEMM_SIZE = 4096
GEMM_CHAINS = (2, 18)

DECODER = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
}
# The cache grows for this many steps, and is then set back.
CACHED_TOKENS, DECODED_TOKENS = 256, 32


@dataclass(frozen=True)
class Case:
    name: str
    network: str  # a key of networks.BUILDERS
    draw: Callable[[np.random.Generator], Inputs]
    needs_gpu: bool = False  # too long for a CPU, unless it is asked for by name

    @property
    def is_gemm(self) -> bool:
        return self.network.startswith("gemm")

    @property
    def is_decode(self) -> bool:
        return self.network == "decode"

    def inputs(self, precision: Precision, seed: int = 0) -> Inputs:
        """Ordinary arrays, with the same values in either precision."""
        floats = np.float16 if precision == "f16" else np.float32
        drawn = self.draw(np.random.default_rng(seed))
        return {name: x.astype(np.float16).astype(floats) if x.dtype.kind == "f" else x for name, x in drawn.items()}


def _patches(random: np.random.Generator, shape: tuple[int, ...], patch: tuple[int, ...]) -> NDArray[Any]:
    """Noise over patches of random brightness. After pooling, any two draws of plain noise would look alike."""
    coarse = random.standard_normal([size // side for size, side in zip(shape, patch, strict=True)])
    return np.kron(coarse, np.ones(patch)) + 0.5 * random.standard_normal(shape)


def _images(batch: int, random: np.random.Generator) -> Inputs:
    return {"pixels": _patches(random, (batch, 3, 224, 224), (1, 1, 112, 112))}


def _spectrogram(random: np.random.Generator) -> Inputs:
    return {"features": _patches(random, (1, 80, 3000), (1, 8, 100))}


def _tokens(batch: int, random: np.random.Generator) -> Inputs:
    lengths = random.integers(96, 128, (batch, 1))
    return {
        "input_ids": random.integers(1, 30522, (batch, 128)),
        "attention_mask": (np.arange(128) < lengths).astype(np.int64),
    }


def _token(random: np.random.Generator) -> Inputs:
    """The second that is drawn. After the first, the two best tokens are closer than f16 can tell apart."""
    return {"input_ids": random.integers(1, DECODER["vocab_size"], (1, 2))[:, 1:].copy()}


def initial_cache(precision: Precision) -> Inputs:
    shape = (1, DECODER["num_key_value_heads"], CACHED_TOKENS, DECODER["hidden_size"] // DECODER["num_attention_heads"])
    layers = range(DECODER["num_hidden_layers"])
    names = [f"past_key_values.{layer}.{kind}" for layer in layers for kind in ("key", "value")]
    return Case("cache", "", lambda random: {name: random.standard_normal(shape) for name in names}).inputs(precision)


def _scales(random: np.random.Generator) -> Inputs:
    return {"scales": random.standard_normal((1, GEMM_SIZE))}


CASES = (
    Case("resnet50", "resnet50", partial(_images, 1)),
    Case("mobilenetv2", "mobilenetv2", partial(_images, 1)),
    Case("vit", "vit", partial(_images, 1)),
    Case("bert", "bert", partial(_tokens, 1)),
    Case("minilm", "minilm", partial(_tokens, 1)),
    Case("whisper", "whisper", _spectrogram),
    Case("resnet50-b32", "resnet50", partial(_images, 32), needs_gpu=True),
    Case("bert-b32", "bert", partial(_tokens, 32), needs_gpu=True),
    Case("decode", "decode", _token),
    Case("decode-4bit", "decode", _token),
    *(Case(f"gemm-x{length}", f"gemm-x{length}", _scales, needs_gpu=True) for length in GEMM_CHAINS),
)


def filter_name(case: Case) -> str:
    """The name that --models takes. The two chains of products only make sense together."""
    return "gemm" if case.is_gemm else case.name
