"""The device's memory statistics, under CUDA's names. Each first runs what has been recorded, so that it counts."""

from __future__ import annotations

import collections

import torch

from pumice._records import MemoryStats
from pumice.torch._device.session import session

# Drivers keep no peak of what they have reserved, so this is the most that has been seen, by the device's address.
_most_reserved: dict[int, int] = {}


def _measure() -> MemoryStats:
    session.flush(waits=True)
    stats, address = session.device.memory_stats(), session.device.address
    _most_reserved[address] = max(_most_reserved.get(address, 0), stats["reserved_bytes"], stats["peak_bytes"])
    return stats


def memory_stats(device: object = None) -> collections.OrderedDict[str, int]:
    stats = _measure()
    return collections.OrderedDict(
        {
            "active_bytes.all.current": stats["live_bytes"],
            "active_bytes.all.peak": stats["peak_bytes"],
            "allocated_bytes.all.current": stats["live_bytes"],
            "allocated_bytes.all.peak": stats["peak_bytes"],
            "allocation.all.current": stats["live_buffers"],
            "reserved_bytes.all.current": stats["reserved_bytes"],
            "reserved_bytes.all.peak": _most_reserved[session.device.address],
        }
    )


def memory_allocated(device: object = None) -> int:
    return _measure()["live_bytes"]


def max_memory_allocated(device: object = None) -> int:
    return _measure()["peak_bytes"]


def memory_reserved(device: object = None) -> int:
    return _measure()["reserved_bytes"]


def max_memory_reserved(device: object = None) -> int:
    return memory_stats()["reserved_bytes.all.peak"]


def reset_peak_memory_stats(device: object = None) -> None:
    """Also frees the idle working memory of earlier graphs, which would count towards the next peak."""
    session.flush(waits=True)
    session.device.trim()
    session.device.reset_peak()
    _most_reserved.pop(session.device.address, None)


def mem_get_info(device: object = None) -> tuple[int, int]:
    """How many more bytes the process can expect to be given, and the device's total."""
    stats, total = _measure(), session.device.info()["memory_bytes"]
    return max(min(stats["budget_bytes"], total) - stats["reserved_bytes"], 0), total


def empty_cache() -> None:
    """Drops the compiled graphs, and their working memory."""
    session.release_graphs()


def serve_torch_accelerator() -> None:
    """Its functions would ask an allocator and a stream in C++, which a device that is written in Python lacks."""
    torch._C._accelerator_isAllocatorInitialized = lambda: True
    torch._C._accelerator_emptyCache = lambda: session.device.trim()  # trainers call it often, so graphs stay
    torch._C._accelerator_getDeviceStats = memory_stats
    torch._C._accelerator_resetPeakStats = reset_peak_memory_stats
    torch._C._accelerator_resetAccumulatedStats = lambda device: None  # none of them accumulates
    torch._C._accelerator_getMemoryInfo = mem_get_info
    torch._C._accelerator_synchronizeDevice = lambda device: session.flush(waits=True)
