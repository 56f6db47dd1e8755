"""The dicts in which the library describes devices and models."""

from typing import TypedDict


class DeviceInfo(TypedDict):
    device_id: int
    name: str
    uri: str
    type: str
    vendor: str
    memory_bytes: int
    uuid: str


class MemoryStats(TypedDict):
    live_buffers: int
    live_bytes: int
    peak_bytes: int
    reserved_bytes: int
    budget_bytes: int


class ModelStats(TypedDict):
    dispatches: int
    barriers: int
    kernels_compiled: int
    recordings: int
    specializations: int
    weight_bytes: int
    arena_bytes: int
    cpu_fallbacks: list[str]


class GeneratorStats(TypedDict):
    running_streams: int
    waiting_streams: int
    cache_tokens: int
    used_cache_tokens: int
    layers: int
    gpu_layers: int
    steps: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    preemptions: int
    recordings: int
