"""The suite's networks in PyTorch, with seeded random weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bench.decoding import Decoder
from bench.suite import GEMM_CHAINS, GEMM_SIZE, LLAMA_VOCABULARY, Precision

_FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}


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
    """Whisper's encoder. The default sizes are Whisper-tiny's."""

    def __init__(self, **sizes: int) -> None:
        from transformers import WhisperConfig
        from transformers.models.whisper.modeling_whisper import WhisperEncoder

        super().__init__()
        self.encoder = WhisperEncoder(WhisperConfig(**sizes))

    def forward(self, features: Tensor) -> Tensor:
        return self.encoder(features).last_hidden_state


class LlamaLayers(nn.Module):
    """Two layers of Llama 3 8B. The result is small, so that copying it to the host takes no time."""

    def __init__(self) -> None:
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
        self.model = LlamaModel(LlamaConfig(num_hidden_layers=2, vocab_size=LLAMA_VOCABULARY, use_cache=False, **sizes))

    def forward(self, input_ids: Tensor) -> Tensor:
        return self.model(input_ids=input_ids).last_hidden_state.mean(1)


class Denoiser(nn.Module):
    """The U-Net of Stable Diffusion 1.5."""

    def __init__(self) -> None:
        from diffusers import UNet2DConditionModel

        super().__init__()
        self.unet = UNet2DConditionModel(sample_size=64, cross_attention_dim=768)

    def forward(self, latents: Tensor, steps: Tensor, text: Tensor) -> Tensor:
        return self.unet(latents, steps, text, return_dict=False)[0]


def _image_decoder() -> nn.Module:
    """The decoder of Stable Diffusion 1.5's autoencoder."""
    from diffusers.models.autoencoders.vae import Decoder as ImageDecoder

    blocks = {"up_block_types": ("UpDecoderBlock2D",) * 4, "block_out_channels": (128, 256, 512, 512)}
    return nn.Sequential(nn.Conv2d(4, 4, 1), ImageDecoder(in_channels=4, layers_per_block=2, **blocks))


class StyleTransfer(nn.Module):
    """A small image-to-image network, whose time goes as much to its norms, padding and resizing as to its GEMMs."""

    def __init__(self) -> None:
        super().__init__()

        def layer(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
            return nn.Sequential(
                nn.ReflectionPad2d(size // 2),
                nn.Conv2d(inputs, outputs, size, stride),
                nn.InstanceNorm2d(outputs, affine=True),
                nn.ReLU(),
            )

        self.down = nn.Sequential(layer(3, 16, 9), layer(16, 32, 3, 2), layer(32, 64, 3, 2))
        self.blocks = nn.ModuleList(nn.Sequential(layer(64, 64, 3), layer(64, 64, 3)) for _ in range(3))
        self.up = nn.Sequential(
            nn.ConvTranspose2d(64, 32, 4, 2, 1),
            nn.GroupNorm(8, 32),
            nn.SiLU(),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            layer(32, 16, 3),
            nn.ReflectionPad2d(4),
            nn.Conv2d(16, 3, 9),
        )

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.down(pixels)
        for block in self.blocks:
            features = features + block(features)
        return self.up(features)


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
    "whisper-large": partial(
        SpeechEncoder,
        num_mel_bins=128,
        d_model=1280,
        encoder_layers=6,
        encoder_attention_heads=20,
        encoder_ffn_dim=5120,
    ),
    "style": StyleTransfer,
    "llama": LlamaLayers,
    "unet": Denoiser,
    "vae": _image_decoder,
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


def build_in(name: str, precision: Precision) -> nn.Module:
    network = build(name)
    if not isinstance(network, LlamaLayers):
        return network.to(_FLOATS[precision])
    for parameter in network.parameters():  # the rotation's frequencies stay in f32, as when transformers loads a model
        parameter.data = parameter.data.to(_FLOATS[precision])
    return network


def to_tensor(array: NDArray[Any]) -> Tensor:
    """With no copy. PyTorch does not know NumPy's extension for bf16."""
    is_bf16 = array.dtype == ml_dtypes.bfloat16
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bf16 else torch.from_numpy(array)


def to_array(tensor: Tensor) -> NDArray[Any]:
    is_bf16 = tensor.dtype == torch.bfloat16
    return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bf16 else tensor.numpy()
