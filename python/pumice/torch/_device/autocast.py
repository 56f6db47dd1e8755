"""torch.autocast("pumice"): matmuls and convolutions in 16 bits, and what needs range or precision in 32."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from pumice.torch._device.fallback import is_on_device
from pumice.torch._lowering.table import operator_named

_NARROW = """
    _convolution addbmm addmm addmv addr baddbmm bmm conv1d conv1d.padding conv2d conv2d.padding conv3d conv3d.padding
    conv_transpose1d conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell linalg_multi_dot
    linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
"""
_FULL = """
    acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity
    cross_entropy_loss cumprod cumsum dist erfinv exp expm1 group_norm hinge_embedding_loss huber_loss kl_div l1_loss
    layer_norm linalg_vector_norm log log10 log1p log2 log_softmax.int logsumexp margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss nll_loss2d norm.Scalar norm.ScalarOpt_dim pdist
    poisson_nll_loss pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prod prod.dim_int reciprocal renorm rms_norm rsqrt
    sinh smooth_l1_loss soft_margin_loss softmax.int softplus sum sum.dim_IntList tan triplet_margin_loss
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot"

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_ELIGIBLE = frozenset([torch.float16, torch.bfloat16, torch.float32])


def _is_eligible(value: Any) -> bool:
    return is_on_device(value) and value.dtype in _ELIGIBLE


def _cast(values: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    cast = list(values)
    for place, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            if value.dtype is not dtype and _is_eligible(value):
                cast[place] = value.to(dtype=dtype)
        elif type(value) is list:
            cast[place] = _cast(value, dtype)
    return cast


def _narrow(args: Any) -> torch.dtype:
    return torch.get_autocast_dtype("pumice")


def _widest(args: Any) -> torch.dtype:
    return functools.reduce(torch.promote_types, {x.dtype for x in args if _is_eligible(x)} or {torch.float32})


def _call(operator: Any, choose: Callable[[Any], torch.dtype], *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return operator(*_cast(args, choose(args)), **kwargs)


def kernels() -> Iterator[tuple[Any, Callable[..., Any]]]:
    for names, choose in ((_NARROW, _narrow), (_FULL, lambda _: torch.float32), (_WIDEST, _widest)):
        for operator in map(operator_named, names.split()):
            yield operator, functools.partial(_call, operator, choose)
