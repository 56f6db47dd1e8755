"""The device in use, and the work that waits for it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence

import torch

from pumice import _native
from pumice._device import open_device
from pumice._errors import DeviceError, Error, InputError
from pumice.torch import _tensors
from pumice.torch._counters import counters
from pumice.torch._device.cache import GraphCache
from pumice.torch._device.trace import Structure, Trace, by_risk
from pumice.torch._device.values import Call, Layout, Lazy, Signature
from pumice.torch._recipes import load, source_of

# Code that never reads a value is run after so many calls, or once they have made so many bytes.
_MAX_CALLS = 4096
_MIN_BYTES_BETWEEN_RUNS = 128 << 20
# A tensor of up to this size is kept on the host, and travels with each call that reads it.
_SMALL_BYTES = 256


class Cell:
    """What a storage holds now: one value, whose elements lie in it as `layout` says. Views share their base's cell."""

    __slots__ = ("__weakref__", "layout", "nbytes", "value")

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.value: Lazy | None = None
        self.layout: Layout | None = None


class Session:
    device: _native.Device

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._waiting: list[weakref.ref[Cell]] = []
        self._calls = 0
        self._bytes = 0
        self._last: tuple[Structure, tuple[int, ...], list[float]] | None = None
        self._last_result: weakref.ref[Lazy] | None = None

    def open(self, device: _native.Device) -> None:
        """What is still waiting runs on the new device, to which the old one's tensors are copied when read."""
        budget = device.memory_stats()["budget_bytes"]
        is_host = device.info()["type"] in ("cpu", "software")
        with self._lock:
            self.device = device
            self._max_bytes = max(_MIN_BYTES_BETWEEN_RUNS, 0 if is_host else budget // 8)
            self._cache = GraphCache(device, budget // (16 if is_host else 4))

    def record(self, signature: Signature, inputs: Sequence[Lazy], numbers: Sequence[float] = ()) -> list[Lazy | None]:
        if self._calls >= _MAX_CALLS or self._bytes >= self._max_bytes:
            self.flush()
        self._calls += 1
        self._bytes += signature.result_bytes
        counters.traced_ops += 1
        call = Call(signature, inputs, numbers)
        return [
            layout and Lazy(layout.dtype, layout.shape, call, index) for index, layout in enumerate(signature.layouts)
        ]

    def store(self, cell: Cell, value: Lazy, layout: Layout) -> None:
        cell.value, cell.layout = value, layout
        if value.call is not None:
            self._waiting.append(weakref.ref(cell))

    def upload(self, tensor: torch.Tensor) -> Lazy:
        """A tensor of a type that no device has stays on the host."""
        value = Lazy(tensor.dtype, tuple(tensor.shape))
        if tensor.nbytes <= _SMALL_BYTES or tensor.dtype not in _tensors.NATIVE:
            value.host = _tensors.snapshot(tensor)
        else:
            value.array = _tensors.upload(tensor, self.device)
            self._bytes += tensor.nbytes
        return value

    def download(self, value: Lazy) -> torch.Tensor:
        """The result may be shared, and must not be changed."""
        if value.host is not None:
            return value.host
        if value.call is not None:
            self.flush(value)
        assert value.array is not None
        host = _tensors.download(value.array)
        if host.nbytes <= _SMALL_BYTES:
            value.host = host
        return host

    def flush(self, wanted: Lazy | None = None, waits: bool = False) -> None:
        """Starts the work for every tensor that is alive. If a value is `wanted`, it waits too."""
        with self._lock:
            count = len(self._waiting)
            values = [cell.value for reference in self._waiting[:count] if (cell := reference())]
            roots = [value for value in dict.fromkeys([*values, wanted]) if value and value.call]
            self._calls = self._bytes = 0
            if roots:
                self._run_with_retry(roots, waits or wanted is not None)
            del self._waiting[:count]
            if waits and self._last_result and (last := self._last_result()) and last.array:
                last.array.wait()

    def _run_with_retry(self, roots: list[Lazy], waits: bool) -> None:
        try:
            self._run(roots, waits)
        except InputError:  # an index was out of range, which need spoil only what depends on it
            for group in by_risk(roots):
                self._run(group, waits=False)
        except DeviceError as error:
            if error.reason != "out of memory":
                raise
            self._cache.clear()
            self._run(roots, waits=False)

    def _run(self, roots: list[Lazy], waits: bool) -> None:
        trace = Trace(roots)
        self._last = trace.structure, trace.sizes, trace.numbers
        arrays = self._cache.run(trace)
        if waits:
            arrays[0].wait()
        for root, array in zip(trace.roots, arrays, strict=True):
            root.array, root.call = array, None
        self._last_result = weakref.ref(trace.roots[-1])

    def release_graphs(self) -> None:
        with self._lock:
            self._cache.clear()
            self.device.trim()

    def dump(self) -> str:
        """The plan of the last graph. Not public."""
        return self._cache.dump()

    def last_mlir(self) -> str:
        if self._last is None:
            raise Error('no graph has run on the device "pumice" yet')
        structure, sizes, numbers = self._last
        source = source_of(
            structure.ports(sizes),
            structure.result_ports(),
            lambda builder, leaves: structure.lower(builder, leaves, sizes, numbers),
        )
        return load(source, open_device("cpu")).mlir([])


session = Session()
