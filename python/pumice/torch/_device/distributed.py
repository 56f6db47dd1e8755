"""torch.distributed for the device's tensors: gloo runs each collective on copies in the host's memory."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree as pytree

from pumice.torch._device.fallback import is_on_device
from pumice.torch._libraries.patching import around
from pumice.torch._lowering import bind
from pumice.torch._lowering.table import operator_named

_COLLECTIVES = """
    _allgather_base_ _reduce_scatter_base_ allgather_ allgather_coalesced_ allgather_into_tensor_coalesced_ allreduce_
    allreduce_coalesced_ alltoall_ alltoall_base_ barrier broadcast_ gather_ monitored_barrier_ recv_ recv_any_source_
    reduce_ reduce_scatter_ reduce_scatter_tensor_coalesced_ scatter_ send
"""

_Copies = list[tuple[Tensor, Tensor]]
"""Tensors on the device, each with the one on the host that gloo fills for it."""


def _on_host(tensor: Tensor, is_read: bool, copies: _Copies | None) -> Tensor:
    """A stand-in for the tensor. If gloo is to write it, it is noted in `copies`."""
    if not is_on_device(tensor):
        return tensor
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if copies is not None:
        copies.append((tensor, host))
    return host.copy_(tensor.detach()) if is_read else host


def _copy_back(copies: _Copies) -> list[Tensor]:
    with torch._C._AutoDispatchBelowADInplaceOrView():  # as on any device, a collective may write to a parameter
        return [tensor.copy_(host) for tensor, host in copies]


def _then_copy_back(work: dist.Work, copies: _Copies, is_async: bool) -> dist.Work:
    def finish(done: Any) -> list[Tensor]:
        done.value()  # which raises if a peer has gone
        return _copy_back(copies)

    # gloo's threads only replace whole storages. To write a part is to record work, which could race with other parts.
    if is_async and all(tensor.nbytes == tensor.untyped_storage().nbytes() for tensor, _ in copies):
        try:
            return _create_work_from_future(work.get_future().then(finish))
        except RuntimeError:
            pass  # it has no future, since gloo finishes it only inside wait()
    work.wait()
    finished: Any = torch.futures.Future()
    finished.set_result(_copy_back(copies))
    return _create_work_from_future(finished)


def _run_collective(operator: Any, *args: Any, **kwargs: Any) -> Any:
    given = {it.name: value for it, value in zip(operator._schema.arguments, bind(operator, args, kwargs), strict=True)}
    copies: _Copies = []
    written, on_host = None, []
    for name, value in given.items():
        is_output = name.startswith("output") and name != "output_split_sizes"
        is_written = is_output or (name == "tensors" and operator is not torch.ops.c10d.send.default)
        written = value if is_written else written
        move = functools.partial(
            _on_host, is_read=not is_output and name != "tensor", copies=copies if is_written else None
        )
        on_host.append(pytree.tree_map_only(Tensor, move, value))
    results = operator(*on_host)
    if not copies:
        return (written, results[1]) if isinstance(results, tuple) else results
    work = dist.Work.unbox(results[1] if isinstance(results, tuple) else results)
    boxed = _then_copy_back(work, copies, given.get("async_op", False)).boxed()
    return (written, boxed) if isinstance(results, tuple) else boxed


class _Receiving(dist.Work):
    """A receive knows its sender, and has no future. The dispatcher would drop a work that is written in Python."""

    def __init__(self, work: dist.Work, copies: _Copies) -> None:
        super().__init__()
        self._work, self._copies = work, copies
        self.is_completed, self.source_rank, self._source_rank = work.is_completed, work.source_rank, work._source_rank

    def wait(self, *timeout: Any, **options: Any) -> bool:
        has_arrived: bool = self._work.wait(*timeout, **options)
        _copy_back(self._copies)
        self._copies = []
        return has_arrived


def _receive(receive: Any, group: dist.ProcessGroup, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> dist.Work:
    copies: _Copies = []
    work = receive(group, [_on_host(it, False, copies) for it in tensors], *args, **kwargs)
    return _Receiving(work, copies) if copies else work


def _make_gloo_the_default() -> None:
    dist.Backend.backend_capability["gloo"].append("pumice")
    dist.Backend.default_device_backend_map["pumice"] = "gloo"

    @around(dist.BackendConfig, "__init__")
    def with_the_cpu(configure: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        configure(config, *args, **kwargs)
        if "pumice" in config.device_backend_map:
            config.device_backend_map.setdefault("cpu", config.device_backend_map["pumice"])


def _adapt_data_parallel() -> None:
    @around(DistributedDataParallel, "_pre_forward")
    def prepare_for_device(prepare: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.device_type == "pumice":
            self.device_ids = self.device_ids and [0]  # whatever its rank, a process has one device
            # The reducer would copy its map of used parameters to the device through pinned memory, which PyTorch
            # cannot have for a device that is written in Python. gloo needs the map on the host anyway.
            if not self._use_python_reducer and is_on_device(used := self.reducer._get_local_used_map()):
                used.data = torch.zeros_like(used, device="cpu")
        return prepare(self, *args, **kwargs)


def register() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for operator in (operator_named(f"c10d::{name}") for name in _COLLECTIVES.split()):
            library.impl(operator, functools.partial(_run_collective, operator), "PrivateUse1")
    for name in ("recv", "recv_anysource"):
        around(dist.ProcessGroup, name)(_receive)
    _make_gloo_the_default()
    _adapt_data_parallel()
    return library
