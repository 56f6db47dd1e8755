"""A model's time in bf16 over that in f16, through `pumice.torch.export`, with its errors beside PyTorch's."""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

import pumice
import pumice.torch
from bench import networks


class LlamaLayers(nn.Module):
    """Two layers of Llama 3 8B. The result is small, so that copying it to the host takes no time."""

    def __init__(self) -> None:
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
        self.model = LlamaModel(LlamaConfig(num_hidden_layers=2, vocab_size=1000, use_cache=False, **sizes))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens).last_hidden_state.mean(1)


_MODELS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "llama": lambda: (LlamaLayers(), torch.randint(1000, (1, 1024))),
    "vit": lambda: (networks.build("vit"), torch.randn(16, 3, 224, 224)),
}


def _in_type(network: nn.Module, x: Tensor, dtype: torch.dtype) -> tuple[nn.Module, Tensor]:
    """Only the parameters change: a rotation's frequencies stay in f32, as they do when transformers loads a model."""
    network = copy.deepcopy(network)
    for parameter in network.parameters():
        parameter.data = parameter.data.to(dtype)
    return network, x.to(dtype) if x.is_floating_point() else x


def _run_in_pytorch(network: nn.Module, x: Tensor) -> Tensor:
    place = "cuda" if torch.cuda.is_available() else "cpu"
    return network.to(place)(x.to(place)).float().cpu()


def _time(model: pumice.Model, x: Tensor) -> tuple[float, Tensor]:
    """The median in milliseconds, from host to host, and the result."""
    import ml_dtypes

    array = x.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()
    seconds = []
    for _ in range(60):
        start = time.perf_counter()
        [result] = model.run({model.inputs[0].name: array}).values()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[10:]) * 1e3, torch.from_numpy(result.astype(np.float32))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.half_types", description=__doc__)
    parser.add_argument("--device", help="a URI; by default the best GPU, or else the CPU")
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=[*_MODELS])
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in arguments.models:
        torch.manual_seed(0)
        network, x = _MODELS[name]()
        expected = _run_in_pytorch(*_in_type(network.eval(), x, torch.float32))
        times = []
        for dtype in (torch.float16, torch.bfloat16):
            narrow, given = _in_type(network, x, dtype)
            milliseconds, result = _time(pumice.torch.export(narrow, (given,), device=arguments.device), given)
            own, peer = (
                (each - expected).norm() / expected.norm() for each in (result, _run_in_pytorch(narrow, given))
            )
            print(f"{name:6}{dtype!s:15}{milliseconds:8.3f} ms  error {own:.1e}  PyTorch's {peer:.1e}", flush=True)
            times.append(milliseconds)
        print(f"{name:6}bf16 over f16  {times[1] / times[0]:8.2f}")


if __name__ == "__main__":
    main()
