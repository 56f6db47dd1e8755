"""safetensors, accelerate and transformers' Trainer. PEFT and diffusers load their weights through the first."""

from __future__ import annotations

import os
from typing import Any

import torch

from pumice.torch._libraries.patching import Adapter, around, rebind


def _device() -> torch.device:
    return torch.device("pumice", 0)


class _Uploading:
    """An open file of safetensors, or a slice of one, that reads on the CPU and gives its tensors on the device."""

    def __init__(self, on_cpu: Any) -> None:
        self._on_cpu = on_cpu

    def __getattr__(self, name: str) -> Any:
        return getattr(self._on_cpu, name)

    def __enter__(self) -> _Uploading:
        self._on_cpu.__enter__()
        return self

    def __exit__(self, *error: object) -> Any:
        return self._on_cpu.__exit__(*error)

    def get_tensor(self, name: str) -> Any:
        return self._on_cpu.get_tensor(name).to(_device())

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._on_cpu.offset_keys()}

    def get_slice(self, name: str) -> _Uploading:
        return _Uploading(self._on_cpu.get_slice(name))

    def __getitem__(self, index: Any) -> Any:
        return self._on_cpu[index].to(_device())


def _adapt_safetensors(safetensors: Any) -> None:
    original = safetensors.safe_open

    class safe_open:
        __doc__ = original.__doc__

        def __new__(cls, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
            if framework in ("pt", "torch", "pytorch") and str(device).partition(":")[0] == "pumice":
                return _Uploading(original(filename, framework, "cpu", **options))
            return original(filename, framework, device, **options)

    rebind({original: safe_open})


def _adapt_accelerate(state: Any) -> None:
    @around(state.PartialState, "_prepare_backend")
    def choose_gloo(original: Any, self: Any, cpu: bool = False, *args: Any, **kwargs: Any) -> Any:
        """Under torchrun, accelerate would let each process train alone. Its way for CPUs is DDP over gloo."""
        if not cpu and int(os.environ.get("LOCAL_RANK", "-1")) >= 0:
            return "gloo", state.DistributedType.MULTI_CPU
        return original(self, cpu, *args, **kwargs)

    @around(state.PartialState, "set_device")
    def choose_device(original: Any, self: Any) -> None:
        if self.device is None and not self._cpu:
            self.device = _device()
        original(self)


def _adapt_trainer(training_args: Any) -> None:
    arguments = training_args.TrainingArguments
    set_up = arguments.device.fget

    def device(self: Any) -> Any:
        chosen = set_up(self)
        if self.distributed_state is None or self.distributed_state.device.type != "pumice":
            return chosen
        self._n_gpu = min(self._n_gpu, 1)  # or CUDA's GPUs would be counted, and DataParallel used
        return _device()

    arguments.device = property(device, doc=set_up.__doc__)
    training_args.is_torch_bf16_gpu_available = lambda: True


ADAPTERS: dict[str, Adapter] = {
    "safetensors": _adapt_safetensors,
    "accelerate.state": _adapt_accelerate,
    "transformers.training_args": _adapt_trainer,
}
