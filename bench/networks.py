"""The suite's networks in PyTorch, with seeded random weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from bench.decoding import Decoder
from bench.suite import GEMM_CHAINS, GEMM_SIZE


class PooledText(nn.Module):
    """A BERT encoder that returns its pooled output."""

    def __init__(self, **sizes: int) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        self.bert = BertModel(BertConfig(**sizes))
        self.is_exported = False

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        # An export keeps transformers' own mask code, as users' exports do. PyTorch itself is faster with a mask
        # that is made additive once, not in every layer.
        if not self.is_exported:
            dtype = self.bert.pooler.dense.weight.dtype
            attention_mask = (1 - attention_mask[:, None, None, :]).to(dtype) * torch.finfo(dtype).min
        return self.bert(input_ids=input_ids, attention_mask=attention_mask).pooler_output


class SpeechEncoder(nn.Module):
    """The encoder of Whisper-tiny, whose sizes are WhisperConfig's defaults."""

    def __init__(self) -> None:
        from transformers import WhisperConfig
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        super().__init__()
        self.encoder = WhisperEncoder(WhisperConfig())

    def forward(self, features: Tensor) -> Tensor:
        return self.encoder(features).last_hidden_state


class ProductChain(nn.Module):
    """Dependent square products between a small input and a small output. Two lengths differ by products alone."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.start = nn.Parameter(torch.randn(GEMM_SIZE, GEMM_SIZE) * GEMM_SIZE**-0.5)
        self.factor = nn.Parameter(torch.randn(GEMM_SIZE, GEMM_SIZE) * GEMM_SIZE**-0.5)

    def forward(self, scales: Tensor) -> Tensor:
        return self._multiply(self.start * scales).sum(0)

    def reference(self, scales: Tensor) -> Tensor:
        """The same value with the sum taken first, at a 4096th of the cost."""
        return self._multiply((self.start * scales).sum(0))

    def _multiply(self, product: Tensor) -> Tensor:
        for _ in range(self.length):
            product = product @ self.factor
        return product


def _vision(name: str) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name)


BUILDERS: dict[str, Callable[[], nn.Module]] = {
    "resnet50": partial(_vision, "resnet50"),
    "mobilenetv2": partial(_vision, "mobilenet_v2"),
    "vit": partial(_vision, "vit_b_16"),
    "bert": PooledText,
    "minilm": partial(PooledText, hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
    "whisper": SpeechEncoder,
    "decode": Decoder,
    **{f"gemm-x{length}": partial(ProductChain, length) for length in GEMM_CHAINS},
}


def _randomise(network: nn.Module) -> None:
    """Makes every weight count. With their own initial weights, MobileNetV2 gives about 1e-9 and ViT exactly 0."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_in")
        elif isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight, mode="fan_in", nonlinearity="linear")
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            if tensor.min() == tensor.max():
                tensor += 0.05 * torch.randn_like(tensor)
            tensor.copy_(tensor.half())  # so that one reference serves both precisions


def build(name: str) -> nn.Module:
    """The network in f32, the same in every process."""
    torch.manual_seed(0)
    network = BUILDERS[name]().eval().requires_grad_(False)
    _randomise(network)
    if isinstance(network, Decoder):
        network.round_weights()
    return network
