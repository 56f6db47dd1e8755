"""`torch.pumice`: what PyTorch and the libraries on it ask of a device's module."""

from __future__ import annotations

import contextlib

import torch

from pumice.torch._device.memory import (  # noqa: F401 (they are this module's too)
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_peak_memory_stats,
)
from pumice.torch._device.session import session

# Checkpoints from Pumice's first release hold a state of this size: a seed, and the count of draws since.
_SEED_AND_COUNT_BYTES = 16


def is_available() -> bool:
    return True


is_initialized = is_bf16_supported = is_available


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: object) -> None:
    """There is one."""


def device(device: object) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def get_device_name(device: object = None) -> str:
    return session.device.info()["name"]


def synchronize(device: object = None) -> None:
    """Runs what has been recorded, and waits for it."""
    session.flush(waits=True)


def manual_seed(seed: int) -> None:
    """The device draws from the CPU's generator."""
    torch.default_generator.manual_seed(int(seed))


manual_seed_all = manual_seed


def get_rng_state(device: object = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(state: torch.Tensor, device: object = None) -> None:
    if state.numel() == _SEED_AND_COUNT_BYTES:
        seed, count = state.cpu().view(torch.int64).tolist()
        manual_seed((seed + count) % 2**64)
    else:
        torch.set_rng_state(state.cpu())


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]
