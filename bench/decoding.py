"""The decode step: a language model of SmolLM2-135M's shape takes one token and picks the next."""

from __future__ import annotations

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from bench.suite import CACHED_TOKENS, DECODED_TOKENS, DECODER, initial_cache

_BLOCK = 32  # of 4-bit weights that share a scale


class Decoder(nn.Module):
    """Returns the last hidden state, which can be checked, and after it the chosen token, scaled to a like size."""

    def __init__(self) -> None:
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        self.model = LlamaModel(LlamaConfig(**DECODER))

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        """The rotation's frequencies stay in f32, as they do when transformers loads a 16-bit model."""
        frequencies = self.model.rotary_emb.inv_freq
        super().to(*arguments, **keywords)
        self.model.rotary_emb.inv_freq = frequencies.to(self.model.embed_tokens.weight.device)
        return self

    def forward(self, **arguments: Any) -> Any:
        result = self.model(**arguments)
        return SimpleNamespace(logits=self.choose(result.last_hidden_state), past_key_values=result.past_key_values)

    def choose(self, hidden: Tensor) -> Tensor:
        last = hidden[:, -1]
        token = nn.functional.linear(last, self.model.embed_tokens.weight).argmax(-1, keepdim=True)
        return torch.cat([last.float(), token.float() * (8 / DECODER["vocab_size"])], -1)

    def reference(self, token: Tensor) -> Tensor:
        from transformers import DynamicCache

        cache, tensors = DynamicCache(), [torch.from_numpy(x) for x in initial_cache("f32").values()]
        for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            cache.update(keys, values, layer)
        return self(input_ids=token, past_key_values=cache).logits

    def round_weights(self) -> None:
        """Puts the layers' weights where 4 bits and a scale hold them exactly, so that one reference serves both."""
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                blocks = layer.weight.view(-1, _BLOCK)
                largest = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
                scales = -largest.sign() * torch.exp2((largest.abs() / 8).log2().floor())
                blocks.copy_((blocks / scales).round().clamp(-8, 7) * scales)


class StaticStep(nn.Module):
    """The same step over a cache of fixed size, which is what a CUDA graph needs."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__()
        self.decoder = decoder
        weight = decoder.model.embed_tokens.weight
        room = (0, 0, 0, DECODED_TOKENS)
        self.cache = [nn.functional.pad(torch.from_numpy(x), room).to(weight) for x in initial_cache("f32").values()]
        self.places = torch.arange(CACHED_TOKENS + DECODED_TOKENS, device=weight.device)
        self.position = torch.tensor([CACHED_TOKENS], device=weight.device)
        self.angles = torch.cat(decoder.model.rotary_emb(weight, self.places[None]))

    def rewind(self) -> None:
        self.position.fill_(CACHED_TOKENS)

    def forward(self, token: Tensor) -> Tensor:
        model, depth, heads = self.decoder.model, self.angles.shape[-1], DECODER["num_key_value_heads"]
        cosines, sines = self.angles[:, self.position]
        hidden, is_seen = model.embed_tokens(token), (self.places <= self.position)[None]

        def rotated(x: Tensor) -> Tensor:
            x = x.view(1, heads, -1, depth)
            return x * cosines + torch.cat([-x[..., depth // 2 :], x[..., : depth // 2]], -1) * sines

        for layer, keys, values in zip(model.layers, self.cache[::2], self.cache[1::2], strict=True):
            x, attention = layer.input_layernorm(hidden), layer.self_attn
            keys.index_copy_(2, self.position, rotated(attention.k_proj(x)))
            values.index_copy_(2, self.position, attention.v_proj(x).view(1, heads, 1, depth))
            # The query heads that share a key head are the rows of one product, so the cache is not repeated.
            heard = nn.functional.scaled_dot_product_attention(rotated(attention.q_proj(x)), keys, values, is_seen)
            hidden = hidden + attention.o_proj(heard.reshape(1, 1, -1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        self.position.add_(1).clamp_(max=len(self.places) - 1)
        return self.decoder.choose(model.norm(hidden))


def write_model(decoder: Decoder, path: Path, *, is_4_bit: bool) -> None:
    """With a dynamic batch, length and cache, and a mask, as users' exports have."""
    from bench.onnx_decoders import export

    export(decoder, path)
    if is_4_bit:
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(str(path), block_size=_BLOCK, is_symmetric=True)
        quantizer.process()
        quantizer.model.save_model_to_file(str(path))
