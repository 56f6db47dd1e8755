"""The device's random numbers. Each call gets a key of its own, so they do not depend on where graphs are cut."""

from __future__ import annotations

import threading

import torch

from pumice.torch._device.values import Lazy


class Generator:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.seed(torch.initial_seed())

    def seed(self, seed: int, calls: int = 0) -> None:
        with self._lock:
            self._seed, self._calls = (seed + 2**63) % 2**64 - 2**63, calls

    def state(self) -> torch.Tensor:
        return torch.tensor([self._seed, self._calls], dtype=torch.int64, device="cpu").view(torch.uint8)

    def restore(self, state: torch.Tensor) -> None:
        self.seed(*state.cpu().view(torch.int64).tolist())

    def next_key(self) -> Lazy:
        key = Lazy(torch.int32, (4,))
        with self._lock:
            key.host = self.state().view(torch.int32)
            self._calls += 1
        return key


generator = Generator()
