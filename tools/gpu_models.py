"""The models whose kernels `./dev gpus` builds: a layer or a block from each network of the benchmark suite, and more.

They are never run, so their weights mean nothing.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from ml_dtypes import bfloat16
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from bench.random_gguf import Shape, write_llama

Precision = Literal["f32", "f16", "bf16", "int8"]

_MICROSOFT_OPERATORS = ("GroupQueryAttention", "MatMulNBits")
_BLOCK = 32  # of 4-bit weights


class Net:
    """A graph under construction. A value is its name, and the last one made is the output."""

    def __init__(self, floats: DTypeLike) -> None:
        self._floats = floats
        self._graph = onnx.GraphProto(name="net")
        self._count = 0

    def _name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def input(self, *shape: int | str, dtype: DTypeLike | None = None) -> str:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self._floats))
        self._graph.input.append(helper.make_tensor_value_info(self._name(), kind, shape))
        return self._graph.input[-1].name

    def constant(self, value: Any, dtype: DTypeLike = np.int64) -> str:
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), self._name()))
        return self._graph.initializer[-1].name

    def weight(self, *shape: int, dtype: DTypeLike | None = None) -> str:
        pattern = np.random.default_rng(self._count).integers(1, 100, 1009).astype(dtype or self._floats)
        return self.constant(np.resize(pattern, shape), pattern.dtype)

    def op(self, operator: str, *inputs: str, **attributes: Any) -> str:
        domain = "com.microsoft" if operator in _MICROSOFT_OPERATORS else ""
        outputs = [self._name() for _ in range(3 if operator == "GroupQueryAttention" else 1)]
        self._graph.node.append(helper.make_node(operator, inputs, outputs, domain=domain, **attributes))
        return outputs[0]

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        return self.op("Add", self.op("MatMul", x, self.weight(inputs, outputs)), self.weight(outputs))

    def four_bit(self, x: str, inputs: int, outputs: int, accuracy_level: int) -> str:
        codes = self.weight(outputs, inputs // _BLOCK, _BLOCK // 2, dtype=np.uint8)
        format_ = {"K": inputs, "N": outputs, "bits": 4, "block_size": _BLOCK, "accuracy_level": accuracy_level}
        return self.op("MatMulNBits", x, codes, self.weight(outputs, inputs // _BLOCK), **format_)

    def convolve(
        self, x: str, inputs: int, outputs: int, window: Sequence[int], stride: int = 1, groups: int = 1
    ) -> str:
        filters = self.weight(outputs, inputs // groups, *window)
        placement = {"pads": [side // 2 for side in window] * 2, "strides": [stride] * len(window), "group": groups}
        return self.op("Relu", self.op("Conv", x, filters, self.weight(outputs), **placement))

    def serialize(self) -> bytes:
        self._graph.output.append(helper.make_empty_tensor_value_info(self._graph.node[-1].output[0]))
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        model: bytes = helper.make_model(self._graph, opset_imports=opsets, ir_version=10).SerializeToString()
        return model


def _gemm(net: Net) -> None:
    net.op("MatMul", net.input(4096, 4096), net.weight(4096, 4096))


def _integer_gemm(rows: int, inputs: int, outputs: int, dtype: DTypeLike, net: Net) -> None:
    net.op("MatMulInteger", net.input(rows, inputs, dtype=dtype), net.weight(inputs, outputs, dtype=np.int8))


def _integer_convolution(net: Net) -> None:
    image, filters = net.input(8, 128, 28, 28, dtype=np.uint8), net.weight(128, 128, 3, 3, dtype=np.int8)
    net.op("ConvInteger", image, filters, net.constant(3, np.uint8), pads=[1] * 4)


def _encoder_layer(batch: int, tokens: int, width: int, heads: int, net: Net, *, is_padded: bool = False) -> None:
    def normalize(x: str) -> str:
        return net.op("LayerNormalization", x, net.weight(width), net.weight(width))

    x = normalize(net.input(batch, tokens, width))
    operands = [net.linear(x, width, width) for _ in "qkv"]
    if is_padded:
        operands.append(net.op("Expand", net.input(batch, 1, 1, tokens), net.constant([1, 1, tokens, 1])))
    attended = net.op("Attention", *operands, q_num_heads=heads, kv_num_heads=heads)
    x = normalize(net.op("Add", x, net.linear(attended, width, width)))
    net.op("Add", x, net.linear(net.op("Gelu", net.linear(x, width, 4 * width)), 4 * width, width))


def _resnet_stem(batch: int, net: Net) -> None:
    x = net.convolve(net.input(batch, 3, 224, 224), 3, 64, (7, 7), stride=2)
    net.convolve(net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64, 64, (1, 1))


def _resnet_blocks(batch: int, net: Net) -> None:
    x, channels = net.input(batch, 64, 56, 56), 64
    for width, stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        x = net.convolve(net.convolve(x, channels, width, (1, 1)), width, width, (3, 3), stride)
        x, channels = net.convolve(x, width, 4 * width, (1, 1)), 4 * width
    net.linear(net.op("Flatten", net.op("GlobalAveragePool", x)), channels, 1000)


def _mobilenet_blocks(net: Net) -> None:
    x, channels = net.input(1, 16, 112, 112), 16
    for outputs, stride in ((24, 2), (32, 2), (64, 2), (96, 1), (160, 2)):
        width = 6 * channels
        x = net.convolve(net.convolve(x, channels, width, (1, 1)), width, width, (3, 3), stride, groups=width)
        x, channels = net.convolve(x, width, outputs, (1, 1)), outputs


def _whisper_stem(net: Net) -> None:
    net.convolve(net.convolve(net.input(1, 80, 3000), 80, 384, (3,)), 384, 384, (3,), stride=2)


def _wide_depthwise(net: Net) -> None:
    net.convolve(net.convolve(net.input(8, 96, 56, 56), 96, 96, (7, 7), groups=96), 96, 96, (1, 1))


@dataclass(frozen=True)
class _Decoder:
    width: int
    hidden: int
    heads: int
    key_heads: int

    def layer(self, batch: int, tokens: int, past: int, accuracy_level: int | None, net: Net) -> None:
        """With an accuracy level, the weights have 4 bits."""

        def project(x: str, inputs: int, outputs: int) -> str:
            if accuracy_level is None:
                return net.op("MatMul", x, net.weight(inputs, outputs))
            return net.four_bit(x, inputs, outputs, accuracy_level)

        head_size = self.width // self.heads
        x = net.input(batch, tokens, self.width)
        normal = net.op("RMSNormalization", x, net.weight(self.width))
        operands = [project(normal, self.width, n * head_size) for n in (self.heads, self.key_heads, self.key_heads)]
        operands += [net.input(batch, self.key_heads, past + tokens, head_size) for _ in "kv"]
        operands += [net.input(batch, dtype=np.int32), net.constant(past + tokens, np.int32)]
        attended = net.op("GroupQueryAttention", *operands, num_heads=self.heads, kv_num_heads=self.key_heads)
        x = net.op("Add", x, project(attended, self.width, self.width))
        normal = net.op("RMSNormalization", x, net.weight(self.width))
        gate, up = (project(normal, self.width, self.hidden) for _ in range(2))
        hidden = net.op("Mul", net.op("Mul", gate, net.op("Sigmoid", gate)), up)
        net.op("Add", x, project(hidden, self.hidden, self.width))


def _vocabulary(net: Net) -> None:
    net.op("MatMul", net.input(1, 576), net.weight(576, 49152))


def _attention(queries: int, keys: int, head_size: int, net: Net) -> None:
    operands = (net.input(1, 16, length, head_size) for length in (queries, keys, keys))
    net.op("Attention", *operands, is_causal=queries > 1)


def _softmax(rows: int, columns: int, net: Net) -> None:
    net.op("Softmax", net.input(rows, columns))


def _layer_norm(rows: int, columns: int, net: Net) -> None:
    x = net.op("Add", net.input(rows, columns), net.input(rows, columns))
    net.op("LayerNormalization", x, net.weight(columns), net.weight(columns))


def _group_norm(net: Net) -> None:
    x = net.op("GroupNormalization", net.input(2, 320, 64, 64), net.weight(320), net.weight(320), num_groups=32)
    net.op("Mul", x, net.op("Sigmoid", x))


@dataclass(frozen=True)
class Case:
    name: str
    precision: Precision
    build: Callable[[Net], None]

    @property
    def allowed_spills(self) -> int:
        return 99 if self.name.endswith("-256") else 0

    def serialize(self) -> bytes:
        net = Net({"f16": np.float16, "bf16": bfloat16}.get(self.precision, np.float32))
        self.build(net)
        return net.serialize()

    @property
    def options(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class GgufCase:
    """A layer of a Llama in one block type."""

    name: str
    precision: str  # that type
    batch: int
    length: int
    allowed_spills: int = 0

    def serialize(self) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "layer.gguf"
            write_llama(path, Shape(1, 2048, 8192, 32, 8, 256), self.precision.upper(), 4096)
            return path.read_bytes()

    @property
    def options(self) -> dict[str, Any]:
        """A model with state builds its kernels at load only for the sizes of `max_dims`."""
        return {"dims": {"batch": self.batch, "length": self.length}, "max_dims": {"past": 256}}


@dataclass(frozen=True)
class TrainingCase:
    """The gradients of causal attention with dropout. ONNX has no such operator, so this is a module."""

    name: str
    precision: Precision
    head_size: int
    allowed_spills: int = 0

    def serialize(self) -> bytes:
        from pumice import _graph, _native
        from pumice._device import open_device

        def build(builder: _graph.Builder, inputs: list[_graph.Value]) -> Sequence[_graph.Value]:
            q, k, v, gradient, result = inputs
            seeds = [builder.value(seed, _native.DType.i32) for seed in (1, 2)]
            gradients = _graph.attention_gradients((q, k, v, None, True, None, 0.1, seeds), gradient, result)
            return [it.to(dtype) for it in gradients[:3]]

        dtype = _native.DType[self.precision]
        inputs = [(name, dtype, [8, 8, 1024, self.head_size]) for name in ("q", "k", "v", "gradient", "result")]
        source = _graph.make_source(inputs, [(f"of {name}", dtype, None) for name in "qkv"], build, False, [])
        model = _native.assemble([(b"main", source, "")], [], [], open_device("cpu"), _native.Precision.model)
        return model.pickle()[0]

    @property
    def options(self) -> dict[str, Any]:
        return {}


_SMOLLM, _LLAMA = _Decoder(576, 1536, 9, 3), _Decoder(2048, 8192, 32, 8)
_HEAD_SIZES = (40, 64, 80, 128, 256)
_FLOAT_MODELS: dict[str, Callable[[Net], None]] = {
    "gemm": _gemm,
    "vit": partial(_encoder_layer, 1, 197, 768, 12),
    "bert": partial(_encoder_layer, 1, 128, 768, 12, is_padded=True),
    "bert-b32": partial(_encoder_layer, 32, 128, 768, 12, is_padded=True),
    "minilm": partial(_encoder_layer, 1, 128, 384, 12, is_padded=True),
    "whisper": partial(_encoder_layer, 1, 1500, 384, 6),
    "whisper-stem": _whisper_stem,
    "resnet50": partial(_resnet_blocks, 1),
    "resnet50-stem": partial(_resnet_stem, 1),
    "resnet50-b32": partial(_resnet_blocks, 32),
    "resnet50-b32-stem": partial(_resnet_stem, 32),
    "mobilenetv2": _mobilenet_blocks,
    "depthwise-7x7": _wide_depthwise,
    "decode": partial(_SMOLLM.layer, 1, 1, 256, None),
    "decode-4bit": partial(_SMOLLM.layer, 1, 1, 256, 0),
    "decode-vocabulary": _vocabulary,
    **{
        f"llama-{name}-level{level}": partial(_LLAMA.layer, *sizes, level)
        for name, sizes in {"decode": (1, 1, 2048), "batch": (8, 1, 256), "prompt": (1, 512, 0)}.items()
        for level in (0, 4)
    },
    **{f"attention-{size}": partial(_attention, 2048, 2048, size) for size in _HEAD_SIZES},
    **{f"attention-decode-{size}": partial(_attention, 1, 4096, size) for size in _HEAD_SIZES},
    **{f"rows-softmax-{columns}": partial(_softmax, rows, columns) for rows, columns in ((4096, 1000), (1, 49152))},
    **{f"rows-norm-{columns}": partial(_layer_norm, rows, columns) for rows, columns in ((4096, 4096), (8, 16384))},
    "rows-group-norm": _group_norm,
}
_FLOATS: tuple[Precision, ...] = ("f32", "f16")
CASES: tuple[Case | GgufCase | TrainingCase, ...] = (
    *(Case(name, precision, build) for name, build in _FLOAT_MODELS.items() for precision in _FLOATS),
    *(Case(name, "bf16", _FLOAT_MODELS[name]) for name in ("gemm", "vit", "resnet50", "attention-128", "decode")),
    *(TrainingCase(f"attention-backward-{size}", precision, size) for size in (64, 128) for precision in _FLOATS),
    Case("gemm", "int8", partial(_integer_gemm, 4096, 4096, 4096, np.int8)),
    Case("bert", "int8", partial(_integer_gemm, 128, 768, 3072, np.uint8)),
    Case("decode", "int8", partial(_integer_gemm, 1, 2048, 2048, np.uint8)),
    Case("convolution", "int8", _integer_convolution),
    *(
        GgufCase(f"gguf-{name}", block_type, *sizes)
        for name, sizes in {"decode": (1, 1), "batch": (8, 1), "prompt": (1, 512)}.items()
        for block_type in ("q4_k", "q3_k", "q5_1", "q8_0", "iq4_xs")
    ),
)
