"""The device in use, and the work that waits for it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence

import torch

from pumice import _native
from pumice._device import open_device
from pumice._errors import DeviceError, Error, InputError, ModelError
from pumice.torch import _tensors
from pumice.torch._counters import counters
from pumice.torch._device.cache import GraphCache
from pumice.torch._device.trace import Structure, Trace, spoil
from pumice.torch._device.values import Layout, Lazy, RecordedCall, Signature
from pumice.torch._sources import load, source_of

# Code that never reads a value is run after so many calls, or once they have made so many bytes.
_MAX_CALLS = 4096
_MIN_BYTES_BETWEEN_RUNS = 128 << 20
# Integers up to this size stay on the host too, where they can be checked as indices without waiting for the device.
_MAX_INDEX_BYTES = 4 << 20
# A tensor of up to this size is kept on the host, and travels with each call that reads it.
_SMALL_BYTES = 256
# An index that is a constant is found out of range while the graph is compiled.
_INDEX_ERRORS = (InputError, ModelError)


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
        self._unchecked: list[tuple[weakref.ref[Lazy], str]] = []
        self._overwritten: list[tuple[weakref.ref[Cell], Lazy, Layout | None]] = []
        """What cells have held since the first of `_unchecked` was recorded, to go back to if one of those fails."""
        self._calls = 0
        self._bytes = 0
        self._last: tuple[Structure, list[tuple[int, ...]], list[int], list[float]] | None = None
        self._last_result: weakref.ref[Lazy] | None = None

    def open(self, device: _native.Device) -> None:
        """What is still waiting runs on the new device, to which the old one's tensors are copied when read."""
        budget = device.memory_stats()["budget_bytes"]
        is_host = device.info()["type"] in ("cpu", "software")
        with self._lock:
            self.device = device
            self._max_bytes = max(_MIN_BYTES_BETWEEN_RUNS, 0 if is_host else budget // 8)
            self._cache = GraphCache(device)

    def record(self, signature: Signature, inputs: Sequence[Lazy], numbers: Sequence[float] = ()) -> list[Lazy | None]:
        if self._calls >= _MAX_CALLS or self._bytes >= self._max_bytes:
            self.flush()
        for value in inputs:
            if value.failure:
                raise InputError(value.failure)
        self._calls += 1
        self._bytes += signature.result_bytes
        counters.traced_ops += 1
        call = RecordedCall(signature, inputs, numbers)
        return [
            layout and Lazy(layout.dtype, layout.shape, call, index) for index, layout in enumerate(signature.layouts)
        ]

    def distrust(self, value: Lazy, complaint: str) -> None:
        """Computing the value may fail on an index, so its graph is waited for, and its writes can be undone."""
        self._unchecked.append((weakref.ref(value), complaint))

    def check_indices(self) -> None:
        """Raises if any index that has been recorded is out of range."""
        if self._unchecked:
            self.flush()

    def store(self, cell: Cell, value: Lazy, layout: Layout) -> None:
        if value.failure:
            raise InputError(value.failure)
        if self._unchecked and cell.value is not None:
            self._overwritten.append((weakref.ref(cell), cell.value, cell.layout))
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
            if tensor.dtype in (torch.int32, torch.int64) and tensor.nbytes <= _MAX_INDEX_BYTES:
                value.host = _tensors.snapshot(tensor)
        return value

    def download(self, value: Lazy) -> torch.Tensor:
        """The result may be shared, and must not be changed."""
        if value.host is not None:
            return value.host
        if value.call is not None:
            self.flush(value)
        if value.failure:
            raise InputError(value.failure)
        assert value.array is not None
        host = _tensors.download(value.array)
        if host.nbytes <= _SMALL_BYTES:
            value.host = host
        return host

    def flush(self, wanted: Lazy | None = None, waits: bool = False) -> None:
        """Starts the work for every tensor that is alive. If a value is `wanted`, it waits too."""
        with self._lock:
            waiting, unchecked, overwritten = len(self._waiting), len(self._unchecked), len(self._overwritten)
            self._calls = self._bytes = 0
            complaint = None
            try:
                self._run_with_retry(self._roots(wanted), waits or wanted is not None or unchecked > 0)
            except _INDEX_ERRORS:
                if not (complaints := self._find_failures()):
                    raise
                has_undone = self._undo_failed_writes(wanted)
                self._run_with_retry(self._roots(wanted), waits=True)
                # A read of something else can go on, since each value that failed raises when it is used.
                complaint = complaints[0] if has_undone or wanted is None else None
            del self._waiting[:waiting], self._unchecked[:unchecked], self._overwritten[:overwritten]
            if complaint:
                raise InputError(complaint)
            if waits and self._last_result and (last := self._last_result()) and last.array:
                last.array.wait()

    def _roots(self, wanted: Lazy | None) -> list[Lazy]:
        """Unchecked values are among them, so that every index is read, whatever part of them is used."""
        alive = [cell.value for reference in self._waiting[:] if (cell := reference())]
        values = dict.fromkeys([*alive, *(reference() for reference, _ in self._unchecked), wanted])
        return [value for value in values if value and value.call]

    def _find_failures(self) -> list[str]:
        """Runs the unchecked values one by one, and marks those that fail."""
        complaints = []
        for reference, complaint in self._unchecked:
            if (value := reference()) is None or value.call is None:
                continue
            try:
                self._run_with_retry([value], waits=True)
            except _INDEX_ERRORS:
                value.call, value.failure = None, complaint
                complaints.append(complaint)
                spoil(self._roots(None))
        return complaints

    def _undo_failed_writes(self, wanted: Lazy | None) -> bool:
        """Gives each cell back the last value that it had before one that failed. Tells whether any needed that."""
        spoil([*self._roots(wanted), *(value for _, value, _ in self._overwritten)])
        has_undone = False
        for reference, value, layout in reversed(self._overwritten):
            if (cell := reference()) and cell.value and cell.value.failure and not value.failure:
                cell.value, cell.layout, has_undone = value, layout, True
        return has_undone

    def _run_with_retry(self, roots: list[Lazy], waits: bool) -> None:
        if not roots:
            return
        try:
            self._run(roots, waits)
        except DeviceError as error:
            if error.reason != "out of memory":
                raise
            self._cache.clear()
            self._run(roots, waits)

    def _run(self, roots: list[Lazy], waits: bool) -> None:
        trace = Trace(roots)
        self._last = trace.structure, [leaf.shape for leaf in trace.leaves], trace.sizes, trace.numbers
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
        structure, shapes, sizes, numbers = self._last
        source = source_of(
            [port._replace(shape=shape) for port, shape in zip(structure.leaf_ports(), shapes, strict=True)],
            structure.result_ports(),
            lambda builder, leaves: structure.lower(builder, leaves, sizes, numbers),
        )
        return load(source, open_device("cpu")).mlir([])


session = Session()
