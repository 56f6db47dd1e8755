"""The cases of the suite and their inputs. Nothing here needs PyTorch, so that Pumice is timed without it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Precision = Literal["f16", "bf16", "f32"]
Inputs = dict[str, NDArray[Any]]

# Bounds on the relative L2 error against PyTorch in f32.
TOLERANCES: dict[Precision, float] = {"f16": 1e-2, "bf16": 5e-2, "f32": 1e-4}
_FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}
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
LLAMA_VOCABULARY = 32000
# The cache grows for this many steps, and is then set back.
CACHED_TOKENS, DECODED_TOKENS = 256, 32


@dataclass(frozen=True)
class Case:
    name: str
    network: str  # a key of networks.BUILDERS
    draw: Callable[[np.random.Generator], Inputs]
    needs_gpu: bool = False  # too long for a CPU, unless it is asked for by name
    # Run only when it is named. It reaches Pumice through pumice.torch.export, and so has no peers that read ONNX.
    is_heavy: bool = False
    precision: Precision | None = None  # in place of the run's

    @property
    def is_gemm(self) -> bool:
        return self.network.startswith("gemm")

    @property
    def is_decode(self) -> bool:
        return self.network == "decode"

    def inputs(self, precision: Precision, seed: int = 0) -> Inputs:
        """Ordinary arrays, with the same values in f16 and f32."""
        floats = _FLOATS[precision]
        drawn = self.draw(np.random.default_rng(seed))
        return {name: x.astype(np.float16).astype(floats) if x.dtype.kind == "f" else x for name, x in drawn.items()}


def _patches(random: np.random.Generator, shape: tuple[int, ...], patch: tuple[int, ...]) -> NDArray[Any]:
    """Noise over patches of random brightness. After pooling, any two draws of plain noise would look alike."""
    coarse = random.standard_normal([size // side for size, side in zip(shape, patch, strict=True)])
    return np.kron(coarse, np.ones(patch)) + 0.5 * random.standard_normal(shape)


def _images(batch: int, random: np.random.Generator) -> Inputs:
    return {"pixels": _patches(random, (batch, 3, 224, 224), (1, 1, 112, 112))}


def _spectrogram(bands: int, random: np.random.Generator) -> Inputs:
    return {"features": _patches(random, (1, bands, 3000), (1, 8, 100))}


def _latents(batch: int, random: np.random.Generator) -> Inputs:
    return {"latents": _patches(random, (batch, 4, 64, 64), (1, 1, 16, 16))}


def _denoising(random: np.random.Generator) -> Inputs:
    """A batch of two, as guidance needs: with the prompt and without."""
    return {**_latents(2, random), "steps": random.integers(1000, size=2), "text": random.standard_normal((2, 77, 768))}


def _prompt(length: int, random: np.random.Generator) -> Inputs:
    return {"input_ids": random.integers(LLAMA_VOCABULARY, size=(1, length))}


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
    Case("whisper", "whisper", partial(_spectrogram, 80)),
    Case("style", "style", partial(_images, 1)),
    Case("resnet50-b32", "resnet50", partial(_images, 32), needs_gpu=True),
    Case("bert-b32", "bert", partial(_tokens, 32), needs_gpu=True),
    Case("decode", "decode", _token),
    Case("decode-4bit", "decode", _token),
    *(Case(f"gemm-x{length}", f"gemm-x{length}", _scales, needs_gpu=True) for length in GEMM_CHAINS),
    Case("unet", "unet", _denoising, is_heavy=True),
    Case("vae", "vae", partial(_latents, 1), is_heavy=True),
    Case("llama-4k", "llama", partial(_prompt, 4096), is_heavy=True),
    Case("whisper-large", "whisper-large", partial(_spectrogram, 128), is_heavy=True),
    Case("llama-1k", "llama", partial(_prompt, 1024), is_heavy=True),
    Case("llama-1k-bf16", "llama", partial(_prompt, 1024), is_heavy=True, precision="bf16"),
    Case("vit-b16", "vit", partial(_images, 16), is_heavy=True),
    Case("vit-b16-bf16", "vit", partial(_images, 16), is_heavy=True, precision="bf16"),
)


def filter_name(case: Case) -> str:
    """The name that --models takes. The two chains of products only make sense together."""
    return "gemm" if case.is_gemm else case.name
