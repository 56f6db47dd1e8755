"""Makes PyTorch's spare device type the device "pumice". None of this can be undone."""

from __future__ import annotations

import atexit
import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from pumice import _native
from pumice._errors import UnsupportedError
from pumice.torch._libraries import adapt_libraries

# PyTorch's own way to these, through their `out=` forms and the fallback, takes twice as long.
_COMMON_UPDATES = "add_.Tensor sub_.Tensor mul_.Tensor div_.Tensor relu_"
# PyTorch's own kernels for any device lose the memory format of these.
_FORMAT_KEEPERS = "pixel_shuffle pixel_unshuffle"

_libraries: list[torch.library.Library] = []  # their kernels last as long as they do


def register() -> None:
    if _libraries:
        return
    if (owner := torch._C._get_privateuse1_backend_name()) not in ("privateuseone", "pumice"):
        raise UnsupportedError(f'PyTorch has room for one device that it does not know, and "{owner}" has taken it')
    torch.utils.rename_privateuse1_backend("pumice")  # the modules below name the device as they load
    from pumice.torch._device import dlpack, guard, memory, module, values

    values.connect_to_pytorch()
    _setup_privateuseone_for_python_backend("pumice", module, device_guard=guard.Guard())
    torch.autograd.Variable._execution_engine = guard.Engine(torch.autograd.Variable._execution_engine)
    _register_kernels()
    _adapt_pytorch()
    _stand_before_inductor()
    memory.serve_torch_accelerator()
    dlpack.register()
    if torch.distributed.is_available():
        from pumice.torch._device import distributed

        _libraries.append(distributed.register())
    adapt_libraries()
    _outlast_exit()


def _outlast_exit() -> None:
    """Daemon threads, and handlers that were registered before PyTorch's own, may use the device to the very end."""
    for library in _libraries:
        for reference in weakref.getweakrefs(library):
            if isinstance(reference.__callback__, weakref.finalize):  # it would take the kernels away
                reference.__callback__.atexit = False  # type: ignore[misc]  # a property, which the stubs call a field
    atexit.register(_native.spare_unwound_threads)


def _stand_before_inductor() -> None:
    """The default back end of torch.compile has no code generator for this device, and so its graphs come to ours."""
    inductor = torch._TorchCompileInductorWrapper.__call__

    @functools.wraps(inductor)
    def compile_graph(self: Any, module: Any, examples: list[Any], **options: Any) -> Any:
        from pumice.torch._compile import backend, uses_device

        return backend(module, examples) if uses_device(module) else inductor(self, module, examples, **options)

    torch._TorchCompileInductorWrapper.__call__ = compile_graph


def _has_native_kernel(operator: Any) -> bool:
    """PyTorch's own kernels for these share memory, or leave the work to operators that the device has."""
    arguments = [argument.name for argument in operator._schema.arguments]
    is_like = "device" in arguments and "self" in arguments
    return (
        operator.is_view
        or is_like
        or operator.__name__.partition(".")[0] in ("clone", "_unsafe_view", "empty_permuted", "copy")
    )


def _register_kernels() -> None:
    from pumice.torch import _recurrent
    from pumice.torch._device import (  # noqa: F401 (they fill KERNELS)
        autocast,
        counting,
        ctc_loss,
        foreach,
        kernels,
        layers,
        meta_kernels,
        training,
        variants,
        vision,
    )
    from pumice.torch._device.dispatch import KERNELS, kernel_for
    from pumice.torch._lowering import LOWERINGS
    from pumice.torch._lowering.decompositions import is_composite
    from pumice.torch._lowering.table import operator_named

    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, aten, vision.library()])
    everything.fallback(lambda operator, *args, **kwargs: kernel_for(operator)(*args, **kwargs), "PrivateUse1")
    KERNELS.update(foreach.kernels())
    lowered = [it for it in LOWERINGS if it.namespace == "aten" and not _has_native_kernel(it) and not is_composite(it)]
    for operator in {*lowered, *KERNELS, *map(operator_named, f"{_COMMON_UPDATES} {_FORMAT_KEEPERS}".split())}:
        aten.impl(operator, kernel_for(operator), "PrivateUse1")
    aten.impl("_has_compatible_shallow_copy_type", kernels.can_exchange_data, "AutogradPrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl("scaled_dot_product_attention", layers.attention, key)
        for operator, kernel in _recurrent.kernels().items():
            aten.impl(operator, kernel, key)
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operator, kernel in autocast.kernels():
        aten.impl(operator, kernel, "AutocastPrivateUse1")
    # PyTorch now asks this device for pinned memory, and Python cannot give it an allocator. Any memory serves.
    aten.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")


def _adapt_pytorch() -> None:
    from pumice.torch._device.session import session
    from pumice.torch._device.storage import DEVICE

    def new_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
        """PyTorch would call the allocator that the device lacks."""
        if kwargs.get("device") is None or torch.device(kwargs["device"]).type != DEVICE.type:
            return torch._C.StorageBase.__new__(cls, *args, **kwargs)
        contents = args[0] if args else 0
        make = torch.empty if isinstance(contents, int) else torch.tensor
        return make(contents, dtype=torch.uint8, device=DEVICE).untyped_storage()

    torch.UntypedStorage.__new__ = new_storage
    torch.UntypedStorage.new = lambda it: (
        type(it)(device=DEVICE) if it.device == DEVICE else torch._C.StorageBase.new(it)
    )
    # pickle would read a storage by its address.
    torch.UntypedStorage._write_file = lambda storage, *args: torch._C.StorageBase._write_file(storage.cpu(), *args)
    # The fast path of nn.MultiheadAttention is one opaque operator, on nested tensors.
    torch.backends.mha.set_fastpath_enabled(False)

    # Checkpoints name the CPU, so that they load anywhere. A low priority comes first.
    torch.serialization.register_package(
        5, lambda storage: "cpu" if storage.device == DEVICE else None, lambda storage, location: None
    )

    # Printing computes with the values, which would compile a dozen graphs.
    format_values = torch._tensor_str._tensor_str
    torch._tensor_str._tensor_str = functools.wraps(format_values)(
        lambda tensor, indent: format_values(tensor.cpu() if tensor.device == DEVICE else tensor, indent)
    )

    register_optimizer_step_pre_hook(lambda *_: session.begin_optimizer_step())
    register_optimizer_step_post_hook(lambda *_: session.flush())
