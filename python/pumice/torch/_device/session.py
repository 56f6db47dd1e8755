"""The device in use, and the work that waits for it."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from pumice import _native
from pumice._device import open_device
from pumice._errors import DeviceError, Error, InputError, ModelError
from pumice._instruments import Profile
from pumice._lazy import Completion, Summary, Tape, Trace, WeakLazy, spoil
from pumice.torch import _tensors
from pumice.torch._counters import counters
from pumice.torch._device import bounds, images
from pumice.torch._device.cache import GraphCache
from pumice.torch._device.trace import Structure
from pumice.torch._device.values import Lazy
from pumice.torch._sources import load, source_of

# Code that never reads a value is run after so many calls, or once they have made so many bytes.
_MAX_CALLS = 4096
_MIN_BYTES_BETWEEN_RUNS = 128 << 20
# A GPU gets its work in pieces, while the host records on. They are counted in calls, whatever the sizes, so that every
# step is cut in the same places. One that makes few bytes joins the next. Short pieces leave the GPU the least to do
# once the host has finished, but each is a graph to compile and keep, so in a long step they grow.
_FIRST_PIECE_CALLS = 128
_PIECES_OF_ONE_LENGTH = 16
_MIN_PIECE_BYTES = 256 << 20
# Work of this many calls is started before an optimiser's step, and runs while the step is recorded. It is then also
# compiled only once, though the first step, which makes the optimiser's state, differs from the others.
_CALLS_WORTH_STARTING = 400
# Integers up to this size stay on the host too, where they can be checked as indices without waiting for the device.
_MAX_INDEX_BYTES = 4 << 20
# Indices that follow from such integers by up to this many calls are computed on the host, to be checked there.
_MAX_INDEX_CALLS = 1024
# If more of those integers than this are only on the device, the check runs there, which takes one wait and not many.
_MAX_FETCHED_INDICES = 3
# A tensor of up to this size is kept on the host, and travels with each call that reads it.
_SMALL_BYTES = 256
# An index that is a constant is found out of range while the graph is compiled.
_INDEX_ERRORS = (InputError, ModelError)

_Uses = Callable[[], Iterable[bounds.Use]]


class _Unchecked(NamedTuple):
    """The results of one call."""

    references: list[WeakLazy]
    complaint: str
    uses: _Uses | None

    def alive(self) -> list[Lazy]:
        return [value for reference in self.references if (value := reference())]


class Session(Tape):
    device: _native.Device

    def __init__(self) -> None:
        super().__init__()
        self.on_full, self.on_piece = self._make_room, self._end_piece
        self.piece_calls, self._pieces = _FIRST_PIECE_CALLS, 0
        self.max_calls = _MAX_CALLS
        self._lock = threading.RLock()
        self._unchecked: list[_Unchecked] = []
        """While it has any, the tape keeps what cells held before, to go back to if one of these fails."""
        self.profiles: list[Profile] | None = None
        """While there is a list, each graph that runs adds its own."""
        self._last: Summary | None = None
        self._last_run: Completion | None = None
        self._host_cache: GraphCache | None = None

    def open(self, device: _native.Device) -> None:
        """What is still waiting runs on the new device, to which the old one's tensors are copied when read."""
        budget = device.memory_stats()["budget_bytes"]
        is_host = device.info()["type"] in ("cpu", "software")
        with self._lock:
            self.device = device
            self.max_bytes = max(_MIN_BYTES_BETWEEN_RUNS, 0 if is_host else budget // 8)
            self.min_piece_bytes = math.inf if is_host else _MIN_PIECE_BYTES
            self._cache = GraphCache(device)

    def distrust(self, results: Iterable[Lazy], complaint: str, uses: _Uses | None = None) -> None:
        """The call that gives these may fail on an index, so its graph is waited for, and its writes can be undone.

        Neither is needed if all the indices that `uses` gives are found to be in range beforehand.
        """
        self._unchecked.append(_Unchecked([value.weak() for value in results], complaint, uses))
        self.keeps_overwritten = True

    def check_indices(self) -> None:
        """Raises if any index that has been recorded is out of range."""
        with self._lock:
            self._check_ahead()
            if self._unchecked:
                self.flush()

    def begin_optimizer_step(self) -> None:
        self.check_indices()
        if self.calls >= _CALLS_WORTH_STARTING or self.bytes >= self.min_piece_bytes:
            self.flush()

    def _end_piece(self) -> None:
        with self._lock:
            pieces = self._pieces + 1
            if self.bytes >= self.min_piece_bytes:
                self._check_ahead()
                if not self._unchecked:  # or the host would have to wait
                    self._make_room()
            self._pieces = pieces
            self.piece_calls = self.calls + (_FIRST_PIECE_CALLS << pieces // _PIECES_OF_ONE_LENGTH)

    def _make_room(self) -> None:
        """Starts the work in the midst of a model, whose images are then stored as the next graph will want them."""
        with self._lock:
            for cell in self.waiting_images():
                self.calls = self.bytes = 0
                images.store_channels_last(self, cell)
            self.flush()

    def _check_ahead(self) -> None:
        """Trusts all unchecked values if a small graph of their indices alone finds that none will fail."""
        count, (_, overwritten) = len(self._unchecked), self.lengths()
        wanted = [it.uses for it in self._unchecked[:count] if it.alive()]
        if not count or None in wanted:
            return
        if wanted:
            counts, self.calls, self.bytes = (self.calls, self.bytes), 0, 0  # the check must move no graph's end
            try:
                (verdict,) = self.record(*bounds.check_of(use for uses in wanted if uses for use in uses()))
            finally:
                self.calls, self.bytes = counts
            assert verdict is not None
            if not verdict.is_small_integer_work(_MAX_INDEX_CALLS, _MAX_INDEX_BYTES) or not self._is_zero(verdict):
                return
        self._forget_checked(0, count, overwritten)

    def _is_zero(self, value: Lazy) -> bool:
        trace = Trace([value])
        missing = [(leaf, array) for leaf in trace.leaves if leaf.host is None and (array := leaf.array)]
        if len(missing) > _MAX_FETCHED_INDICES:
            cache = self._cache
        else:
            cache = self._host_cache = self._host_cache or GraphCache(open_device("cpu"))
            for leaf, array in missing:
                leaf.host = _tensors.download(array)
        try:
            cache.run(trace, waits=True)
        except _INDEX_ERRORS:  # an index that the others are computed with
            return False
        return not self.download(value).item()

    def _forget_checked(self, waiting: int, unchecked: int, overwritten: int) -> None:
        del self._unchecked[:unchecked]
        self.keeps_overwritten = bool(self._unchecked)
        self.forget(waiting, overwritten)

    def upload(self, tensor: torch.Tensor) -> Lazy:
        """A tensor of a type that no device has stays on the host."""
        value = Lazy(tensor.dtype, tuple(tensor.shape))
        if tensor.nbytes <= _SMALL_BYTES or tensor.dtype not in _tensors.NATIVE:
            value.host = _tensors.snapshot(tensor)
        else:
            value.array = _tensors.upload(tensor, self.device)
            if self.calls:  # or loading a model would move the places where its first step is cut
                self.bytes += tensor.nbytes
            if tensor.dtype in (torch.int32, torch.int64) and tensor.nbytes <= _MAX_INDEX_BYTES:
                value.host = _tensors.snapshot(tensor)
        return value

    def download(self, value: Lazy) -> torch.Tensor:
        """The result may be shared, and must not be changed."""
        if value.host is not None:
            return value.host
        if value.is_waiting:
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
            self.calls = self.bytes = 0
            self.piece_calls, self._pieces = _FIRST_PIECE_CALLS, 0
            waits = waits or wanted is not None
            if self._unchecked and (not waits or self.lengths()[1]):  # to be spared a wait, or a copy of what changes
                self._check_ahead()
            (waiting, overwritten), unchecked = self.lengths(), len(self._unchecked)
            complaint = None
            try:
                self._run(self.trace(self._more_roots(wanted)), waits or unchecked > 0)
            except _INDEX_ERRORS:
                if not (complaints := self._find_failures()):
                    raise
                has_undone = self._undo_failed_writes(wanted)
                self._run(self.trace(self._more_roots(wanted)), waits=True)
                # A read of something else can go on, since each value that failed raises when it is used.
                complaint = complaints[0] if has_undone or wanted is None else None
            self._forget_checked(waiting, unchecked, overwritten)
            if complaint:
                raise InputError(complaint)
            if waits and wanted is None and self._last_run:
                self._last_run.wait()

    def _more_roots(self, wanted: Lazy | None) -> list[Lazy]:
        """Those beside the values in cells. Unchecked ones count, so that every index is read, whatever is used."""
        return [value for it in self._unchecked for value in it.alive()] + ([wanted] if wanted else [])

    def _find_failures(self) -> list[str]:
        """Runs the unchecked values one by one, and marks those that fail."""
        complaints = []
        for unchecked in self._unchecked:
            values = [value for value in unchecked.alive() if value.is_waiting]
            try:
                self._run(Trace(values), waits=True)
            except _INDEX_ERRORS:
                for value in values:
                    value.fail(unchecked.complaint)
                complaints.append(unchecked.complaint)
                spoil([*self.waiting_values(), *self._more_roots(None)])
        return complaints

    def _undo_failed_writes(self, wanted: Lazy | None) -> bool:
        """Gives each cell back the last value that it had before one that failed. Tells whether any needed that."""
        overwritten = self.overwritten()
        spoil([*self.waiting_values(), *self._more_roots(wanted), *(value for _, value, _ in overwritten)])
        has_undone = False
        for cell, value, layout in reversed(overwritten):
            if cell and cell.value and cell.value.failure and not value.failure:
                cell.restore(value, layout)
                has_undone = True
        return has_undone

    def _run(self, trace: Trace, waits: bool) -> None:
        if not trace:
            return
        self._last = trace.summary()
        may_donate = not self._unchecked  # or the graph may have to run again
        try:
            self._last_run = self._cache.run(trace, waits, may_donate, self.profiles)
        except DeviceError as error:
            if error.reason != "out of memory":
                raise
            self._cache.clear()
            self._last_run = self._cache.run(trace, waits, may_donate, self.profiles)

    def release_graphs(self) -> None:
        with self._lock:
            self._cache.clear()
            self._host_cache = None
            self.device.trim()

    def dump(self) -> str:
        """The plan of the last graph. Not public."""
        return self._cache.dump()

    def last_mlir(self) -> str:
        if self._last is None:
            raise Error('no graph has run on the device "pumice" yet')
        last = self._last
        structure, shapes = Structure(*last.structure.unpack()), last.leaf_shapes()
        source = source_of(
            [port._replace(shape=shape) for port, shape in zip(structure.leaf_ports(), shapes, strict=True)],
            structure.result_ports(),
            lambda builder, leaves: structure.lower(builder, leaves, last.sizes, last.numbers),
        )
        return load(source, open_device("cpu")).mlir([])


session = counters.tape = Session()
