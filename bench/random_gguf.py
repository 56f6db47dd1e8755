"""GGUF files of Llamas with random weights, in the block types that `llama-quantize` would give each tensor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

# Where each type has its f16 scales.
_SCALES = {
    **dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}
BLOCK_TYPES = (*_SCALES, "MXFP4")
MIXES = (*BLOCK_TYPES, "Q4_K_M")


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    key_heads: int
    vocabulary: int

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    def projections(self) -> dict[str, tuple[int, int]]:
        """Each layer's weights under GGUF's names, as (outputs, inputs)."""
        keys = self.key_heads * self.head_size
        square, narrow, wide = (self.width, self.width), (keys, self.width), (self.hidden, self.width)
        attention = {"attn_q": square, "attn_k": narrow, "attn_v": narrow, "attn_output": square}
        return attention | {"ffn_gate": wide, "ffn_up": wide, "ffn_down": wide[::-1]}


SHAPES = {
    "tiny": Shape(2, 256, 512, 4, 2, 512),
    "1b": Shape(16, 2048, 8192, 32, 8, 128256),
    "8b": Shape(32, 4096, 14336, 32, 8, 128256),
}


def random_blocks(random: np.random.Generator, block_type: str, outputs: int, inputs: int) -> NDArray[np.uint8]:
    """The bytes of each row of a matrix whose elements have a mean of 0, and whose products keep a vector's length."""
    kind = gguf.GGMLQuantizationType[block_type]
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    count = outputs * inputs // elements
    blocks = random.bit_generator.random_raw(-(-count * size // 8)).view(np.uint8)[: count * size].reshape(count, size)
    if block_type == "MXFP4":
        blocks[:, 0] = blocks[:, 0] % 3 + round(125 - np.log2(inputs) / 2)
        return blocks.reshape(outputs, -1)

    def set_scales(part: NDArray[np.uint8], scale: float) -> None:
        for offset in _SCALES[block_type]:
            values = (random.random(len(part), np.float32) - 0.5) * scale
            part[:, offset : offset + 2] = values.astype(np.float16)[:, None].view(np.uint8)

    sample = blocks[:64].copy()
    set_scales(sample, 1)
    set_scales(blocks, inputs**-0.5 / gguf.quants.dequantize(sample, kind).std())
    return blocks.reshape(outputs, -1)


def _matrices(shape: Shape, mix: str) -> Iterator[tuple[str, str, int, int]]:
    usual = mix.removesuffix("_M")
    yield "token_embd", usual, shape.vocabulary, shape.width
    yield "output", "Q8_0" if mix == "Q8_0" else "Q6_K", shape.vocabulary, shape.width
    eighth = shape.layers // 8
    for layer in range(shape.layers):
        is_finer = mix == "Q4_K_M" and (not eighth <= layer < 7 * shape.layers // 8 or (layer - eighth) % 3 == 2)
        for name, sizes in shape.projections().items():
            yield f"blk.{layer}.{name}", "Q6_K" if is_finer and name in ("attn_v", "ffn_down") else usual, *sizes


def write_llama(path: Path, shape: Shape, mix: str, context: int) -> None:
    file = gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model("none")
    file.add_vocab_size(shape.vocabulary)
    file.add_context_length(context)
    file.add_block_count(shape.layers)
    file.add_embedding_length(shape.width)
    file.add_feed_forward_length(shape.hidden)
    file.add_head_count(shape.heads)
    file.add_head_count_kv(shape.key_heads)
    file.add_rope_dimension_count(shape.head_size)
    file.add_rope_freq_base(500_000)
    file.add_layer_norm_rms_eps(1e-5)
    norms = [f"blk.{layer}.{name}" for layer in range(shape.layers) for name in ("attn_norm", "ffn_norm")]
    for name in ["output_norm", *norms]:
        file.add_tensor(f"{name}.weight", np.ones(shape.width, np.float32))
    for seed, (name, block_type, outputs, inputs) in enumerate(_matrices(shape, mix)):
        blocks = random_blocks(np.random.default_rng(seed), block_type, outputs, inputs)
        file.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[block_type])
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
