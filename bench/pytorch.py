"""PyTorch as a peer, set up as someone who wants its best speed would."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from bench import decoding, networks
from bench.jobs import Job, Prepared, Run, Unavailable
from bench.networks import to_array, to_tensor
from bench.suite import Inputs


def _compile(network: torch.nn.Module, job: Job) -> Callable[..., Tensor]:
    def inductor_then_wait(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Any:
        compiled = torch._dynamo.lookup_backend("inductor")(graph, examples)
        job.wait_for_turn()  # its kernels tune themselves on their first run
        return compiled

    torch.backends.mha.set_fastpath_enabled(False)  # that one operator would hide its insides from the compiler
    return torch.compile(network, backend=inductor_then_wait, dynamic=False)


def _capture(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        output = step()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


def _transfer_ways(step: Callable[[], Tensor], slots: list[Tensor]) -> dict[str, Run]:
    """Small arrays move fastest straight from ordinary memory, and large ones through pinned memory."""
    pinned_inputs = [slot.cpu().pin_memory() for slot in slots]
    pinned_output = step().cpu().pin_memory()
    stream = torch.cuda.current_stream()

    def direct(inputs: Inputs) -> NDArray[Any]:
        for slot, array in zip(slots, inputs.values(), strict=True):
            slot.copy_(to_tensor(array), non_blocking=True)
        return to_array(step().cpu())

    def staged(inputs: Inputs) -> NDArray[Any]:
        for slot, pinned, array in zip(slots, pinned_inputs, inputs.values(), strict=True):
            slot.copy_(pinned.copy_(to_tensor(array)), non_blocking=True)
        pinned_output.copy_(step(), non_blocking=True)
        stream.synchronize()
        return to_array(pinned_output.clone())

    return {"direct": direct, "staged": staged}


def prepare(job: Job, *, graphed: bool, compiled: bool) -> Prepared:
    setting = job.setting
    if (setting.on_gpu or graphed) and not torch.cuda.is_available():
        raise Unavailable("PyTorch has no CUDA device")
    torch.set_num_threads(setting.threads)
    torch.set_grad_enabled(False)
    network = networks.build_in(job.case.network, setting.precision).to(memory_format=torch.channels_last)
    on_gpu = setting.on_gpu or graphed
    network = network.to("cuda" if on_gpu else "cpu")
    if isinstance(network, decoding.Decoder):
        if job.case.name.endswith("4bit"):
            raise Unavailable("PyTorch itself has no 4-bit layers")
        network = decoding.StaticStep(network)
    prepared = partial(Prepared, version=str(torch.__version__), rewind=getattr(network, "rewind", lambda: None))
    if not on_gpu:
        return prepared({"run": lambda x: to_array(network(*map(to_tensor, x.values())))})

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # f32 means f32 for every engine
    slots = [to_tensor(array).cuda() for array in job.case.inputs(setting.precision).values()]
    forward = _compile(network, job) if compiled else network
    if not compiled:
        job.wait_for_turn()

    def step() -> Tensor:
        return forward(*slots)

    return prepared(_transfer_ways(_capture(step) if graphed else step, slots))
