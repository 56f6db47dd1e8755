"""Tokens a second of a Llama with 4-bit weights, beside llama.cpp on a GGUF file of the same shape.

Both have random weights in blocks of 32 with f16 scales, an f16 cache and a tied embedding, and give the logits of the
last position only. Pumice runs an ONNX graph of `MatMulNBits` and `GroupQueryAttention`.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

import pumice

_BLOCK = 32
_CONTEXT = 8192
_DECODED_TOKENS = 128
_REPEATS = 5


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
    "tiny": Shape(2, 128, 256, 4, 2, 512),
    "1b": Shape(16, 2048, 8192, 32, 8, 128256),
    "8b": Shape(32, 4096, 14336, 32, 8, 128256),
}


def _random_blocks(random: np.random.Generator, outputs: int, inputs: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Codes and scales, whose signs vary so that the weights have a mean of zero."""
    blocks = (outputs, inputs // _BLOCK)
    codes = np.frombuffer(random.bytes(outputs * inputs // 2), np.uint8).reshape(*blocks, _BLOCK // 2)
    return codes, random.choice(np.array([-0.1, 0.1]) * inputs**-0.5, blocks).astype(np.float16)


class _OnnxWriter:
    def __init__(self, shape: Shape, accuracy_level: int) -> None:
        self.shape, self.accuracy_level = shape, accuracy_level
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.random = np.random.default_rng(0)

    def constant(self, value: Any) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"weight{len(self.weights)}"))
        return self.weights[-1].name

    def apply(self, operator: str, *inputs: str, results: tuple[str, ...] = (), **attributes: Any) -> str:
        """An operator of ONNX Runtime's has a dot in front."""
        outputs = results or (f"{operator.lstrip('.')}{len(self.nodes)}",)
        domain = "com.microsoft" if operator.startswith(".") else None
        self.nodes.append(helper.make_node(operator.lstrip("."), inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def project(self, x: str, outputs: int, inputs: int) -> str:
        weights = map(self.constant, _random_blocks(self.random, outputs, inputs))
        sizes = {"K": inputs, "N": outputs, "block_size": _BLOCK, "accuracy_level": self.accuracy_level}
        return self.apply(".MatMulNBits", x, *weights, results=(), **sizes)

    def normalize(self, x: str) -> str:
        return self.apply("SimplifiedLayerNormalization", x, self.constant(np.ones(self.shape.width, np.float16)))

    def layer(self, x: str, index: int, positions: list[str]) -> str:
        sizes = self.shape.projections()
        normal = self.normalize(x)
        heard = self.apply(
            ".GroupQueryAttention",
            *(self.project(normal, *sizes[f"attn_{part}"]) for part in "qkv"),
            *(f"past.{index}.key", f"past.{index}.value", *positions),
            results=(f"attention{index}", f"present.{index}.key", f"present.{index}.value"),
            num_heads=self.shape.heads,
            kv_num_heads=self.shape.key_heads,
            do_rotary=1,
        )
        x = self.apply("Add", x, self.project(heard, *sizes["attn_output"]))
        normal = self.normalize(x)
        gate = self.project(normal, *sizes["ffn_gate"])
        gated = self.apply(
            "Mul", self.apply("Mul", gate, self.apply("Sigmoid", gate)), self.project(normal, *sizes["ffn_up"])
        )
        return self.apply("Add", x, self.project(gated, *sizes["ffn_down"]))

    def write(self, path: Path) -> None:
        shape = self.shape
        total = self.apply("Cast", self.apply("Shape", "mask", start=1), to=TensorProto.INT32)
        angles = np.outer(np.arange(_CONTEXT), 5e5 ** -np.linspace(0, 1, shape.head_size // 2, endpoint=False))
        positions = [self.apply("Sub", total, self.constant(np.int32(1))), self.apply("Squeeze", total)]
        positions += [self.constant(part(angles).astype(np.float16)) for part in (np.cos, np.sin)]

        codes, scales = _random_blocks(self.random, shape.vocabulary, shape.width)
        table = self.constant(codes.reshape(shape.vocabulary, -1))
        x = self.apply(".GatherBlockQuantized", table, "tokens", self.constant(scales), block_size=_BLOCK)
        for index in range(shape.layers):
            x = self.layer(x, index, positions)
        last = self.normalize(self.apply("Gather", x, self.constant(np.int64(-1)), axis=1))
        self.apply("Identity", self.project(last, shape.vocabulary, shape.width), results=("logits",))

        def caches(kind: str) -> list[onnx.ValueInfoProto]:
            sizes = [1, shape.key_heads, kind, shape.head_size]
            names = (f"{kind}.{index}.{part}" for index in range(shape.layers) for part in ("key", "value"))
            return [helper.make_tensor_value_info(name, TensorProto.FLOAT16, sizes) for name in names]

        tokens = helper.make_tensor_value_info("tokens", TensorProto.INT64, [1, "length"])
        mask = helper.make_tensor_value_info("mask", TensorProto.INT64, [1, "total"])
        logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT16, [1, shape.vocabulary])
        graph = helper.make_graph(
            self.nodes, "llama", [tokens, mask, *caches("past")], [logits, *caches("present")], self.weights
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        onnx.save(helper.make_model(graph, opset_imports=opsets), path, save_as_external_data=True)


def write_onnx(shape: Shape, path: Path, accuracy_level: int) -> None:
    _OnnxWriter(shape, accuracy_level).write(path)


def write_gguf(shape: Shape, path: Path) -> None:
    import gguf

    random = np.random.default_rng(0)
    file = gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model("none")
    file.add_vocab_size(shape.vocabulary)
    file.add_context_length(_CONTEXT)
    file.add_block_count(shape.layers)
    file.add_embedding_length(shape.width)
    file.add_feed_forward_length(shape.hidden)
    file.add_head_count(shape.heads)
    file.add_head_count_kv(shape.key_heads)
    file.add_rope_dimension_count(shape.head_size)
    file.add_layer_norm_rms_eps(1e-5)

    def add_blocks(name: str, outputs: int, inputs: int) -> None:
        codes, scales = _random_blocks(random, outputs, inputs)
        blocks = np.concatenate([scales[..., None].view(np.uint8), codes], axis=-1)
        file.add_tensor(f"{name}.weight", blocks.reshape(outputs, -1), raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    add_blocks("token_embd", shape.vocabulary, shape.width)
    file.add_tensor("output_norm.weight", np.ones(shape.width, np.float32))
    for index in range(shape.layers):
        for name in ("attn_norm", "ffn_norm"):
            file.add_tensor(f"blk.{index}.{name}.weight", np.ones(shape.width, np.float32))
        for name, sizes in shape.projections().items():
            add_blocks(f"blk.{index}.{name}", *sizes)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def feed(length: int, total: int) -> dict[str, NDArray[np.int64]]:
    return {"tokens": np.arange(length, dtype=np.int64)[None] % 500, "mask": np.ones((1, total), np.int64)}


def load(path: Path, uri: str) -> pumice.Model:
    return pumice.load(path, uri, state={"present.*": "past.*"})


def time_pumice(model: pumice.Model, prompts: list[int]) -> dict[str, float]:
    def rate(tokens: int, work: Callable[[], object]) -> float:
        seconds = []
        for _ in range(1 + _REPEATS):
            start = time.perf_counter()
            model.reset_state()
            work()
            seconds.append(time.perf_counter() - start)
        return tokens / statistics.mean(seconds[1:])

    def step(length: int, total: int) -> None:
        if not np.isfinite(np.asarray(model.run(feed(length, total))["logits"])).all():
            raise ArithmeticError("the logits are not finite")

    def decode() -> None:
        for cached in range(_DECODED_TOKENS):
            step(1, cached + 1)

    rates = {f"prompt of {length}": rate(length, partial(step, length, length)) for length in prompts}
    return rates | {"decode": rate(_DECODED_TOKENS, decode)}


def time_llama_cpp(program: Path, path: Path, prompts: list[int], *, matrices: bool) -> dict[str, float]:
    without = {} if matrices else {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}
    command = [program, "-m", path, "-p", ",".join(map(str, prompts)), "-n", str(_DECODED_TOKENS), "-r", str(_REPEATS)]
    options = ["-fa", "1", "-ub", "2048", "-o", "json"]
    report = subprocess.run([*command, *options], env=os.environ | without, stdout=subprocess.PIPE, check=True).stdout  # type: ignore[list-item]
    return {
        f"prompt of {row['n_prompt']}" if row["n_prompt"] else "decode": row["avg_ts"] for row in json.loads(report)
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.llama", description=__doc__)
    add = parser.add_argument
    add("--device", default="vulkan://0", help="Pumice's device URI, without options (default: %(default)s)")
    add("--shape", choices=SHAPES, default="1b", help="of Llama 3.2 1B or Llama 3 8B (default: %(default)s)")
    add("--prompts", type=int, nargs="+", default=[512, 4096])
    add("--accuracy-level", type=int, default=4, help="of MatMulNBits (default: %(default)s)")
    add("--no-matrices", action="store_true", help="switch matrix hardware off, in both")
    add("--llama-bench", type=Path, metavar="PROGRAM", help="llama.cpp's, built for Vulkan")
    arguments = parser.parse_args()
    shape, uri = SHAPES[arguments.shape], arguments.device + ("?cooperative_matrix=0" if arguments.no_matrices else "")

    peer: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "llama.onnx"
        write_onnx(shape, path, arguments.accuracy_level)
        own = time_pumice(load(path, uri), arguments.prompts)
        if arguments.llama_bench:
            path = path.with_suffix(".gguf")
            write_gguf(shape, path)
            peer = time_llama_cpp(arguments.llama_bench, path, arguments.prompts, matrices=not arguments.no_matrices)
    for name, rate in own.items():
        beside = f"  llama.cpp {peer[name]:8.0f}  ratio {rate / peer[name]:.2f}" if peer else ""
        print(f"{name:16}Pumice {rate:8.0f} tokens/s{beside}")


if __name__ == "__main__":
    main()
