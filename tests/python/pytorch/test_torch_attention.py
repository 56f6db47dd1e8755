"""Attention's gradients and dropout on the device, against PyTorch's plain form in f64."""

import re
from typing import NamedTuple

import pytest
import torch

import pumice.torch
from graphs import with_options

attend = torch.nn.functional.scaled_dot_product_attention

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Case(NamedTuple):
    queries: int = 70
    keys: int = 83
    head_size: int = 16
    value_size: int = 16
    shared_heads: int = 2
    is_causal: bool = False
    mask: str | None = None
    dtype: torch.dtype = torch.float32


CASES = {
    "causal and grouped": Case(is_causal=True, shared_heads=1),
    "padded in f16": Case(mask="padding", dtype=torch.float16),
    "whole blocks": Case(128, 64, 64, 64),
    "causal in bf16": Case(150, 150, 40, 40, is_causal=True, dtype=torch.bfloat16),
    "causal in f16": Case(128, 128, 64, 64, is_causal=True, dtype=torch.float16),
    "more queries than keys": Case(90, 20, is_causal=True),
    "one query": Case(1, 37),
    "one key": Case(5, 1),
    "one block": Case(4, 4, is_causal=True),
    "odd head sizes": Case(head_size=3, value_size=7),
    "wide heads": Case(20, 33, 256, 160),
    "heads too wide to fuse": Case(9, 11, 264, 264, is_causal=True),
    "f64": Case(is_causal=True, dtype=torch.float64),
    "a bias": Case(mask="bias"),
    "rows that see nothing": Case(mask="blind"),
    "rows that are masked by a finite number": Case(mask="finite"),
}


def mask_of(case):
    is_blind = torch.arange(case.queries)[:, None] % 7 == 3
    return {
        None: lambda: None,
        "padding": lambda: torch.arange(case.keys) < torch.tensor([case.keys, 9]).view(2, 1, 1, 1),
        "bias": lambda: torch.randn(2, case.queries, case.keys),
        "blind": lambda: (torch.rand(case.queries, case.keys) < 0.5) & ~is_blind,
        "finite": lambda: is_blind.expand(-1, case.keys) * torch.finfo(torch.float32).min,
    }[case.mask]()


def plain_weights(case, q, k, mask):
    scores = q @ k.repeat_interleave(2 // case.shared_heads, 1).mT / case.head_size**0.5
    if case.is_causal:
        mask = torch.ones(case.queries, case.keys, dtype=torch.bool).tril()
    if mask is None or mask.dtype is not torch.bool:
        return (scores + (0 if mask is None else mask.double())).softmax(-1)
    sees_any = mask.any(-1, keepdim=True)
    return scores.masked_fill(~mask & sees_any, -torch.inf).softmax(-1) * sees_any


def assert_close(ours, expected, dtype):
    for own, wanted in zip(ours, expected, strict=True):
        assert own.dtype is dtype
        assert (own.cpu().double() - wanted).abs().max() <= TOLERANCES[dtype] * max(1, wanted.abs().max())


def operands(case):
    shapes = [(2, case.queries, case.head_size), (case.shared_heads, case.keys, case.head_size)]
    shapes += [(case.shared_heads, case.keys, case.value_size), (2, case.queries, case.value_size)]
    return [torch.randn(2, *shape).to(case.dtype) for shape in shapes]


def with_gradients(function, q, k, v, gradient):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    result = function(*inputs)
    return result.detach(), *torch.autograd.grad(result, inputs, gradient)


def check(case, dropout, lazy, grown):
    tensors, mask = operands(case), mask_of(case)

    def ours(q, k, v, mask=mask):
        torch.manual_seed(1)
        return attend(q, k, v, None if mask is None else mask.to(lazy), dropout, case.is_causal, enable_gqa=True)

    is_kept = 1
    if dropout:  # with values that are an identity matrix, the result is the weights
        q, k, _, _ = (torch.zeros_like(x, device=lazy) for x in tensors)
        identity = torch.eye(case.keys, dtype=case.dtype).repeat(2, case.shared_heads, 1, 1).to(lazy)
        is_kept = (ours(q, k, identity, None).cpu() != 0).double() / (1 - dropout)

    def plain(q, k, v):
        return (plain_weights(case, q, k, mask) * is_kept) @ v.repeat_interleave(2 // case.shared_heads, 1)

    expected = with_gradients(plain, *(x.double() for x in tensors))
    assert_close(with_gradients(ours, *(x.to(lazy) for x in tensors)), expected, case.dtype)
    assert grown["fallbacks"] == {}


@pytest.mark.devices("cpu", *(pytest.param(it, marks=pytest.mark.slow) for it in ("vulkan", "swiftshader", "opencl")))
@pytest.mark.parametrize("dropout", [0, 0.25])
@pytest.mark.parametrize("name", CASES)
def test_gradients(name, dropout, lazy, grown):
    check(CASES[name], dropout, lazy, grown)


@pytest.mark.devices("vulkan")
def test_gradients_on_a_gpu(lazy, grown):
    check(CASES["causal and grouped"], 0.25, lazy, grown)


@pytest.mark.devices("vulkan", pytest.param("opencl", marks=pytest.mark.slow))
@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=() if it == "wide heads" else pytest.mark.slow) for it in CASES]
)
def test_gradients_read_only_within_their_tensors(name, device, lazy, grown):
    """What lies past the end has a weight of 0, so it shows in a result only if it happens to be a NaN."""
    pumice.torch.enable_device(with_options(device, "checked=1"))
    check(CASES[name], 0, lazy, grown)


@pytest.mark.devices("cpu")
def test_dropout_draws_each_weight_by_itself(lazy):
    zeros, identity = torch.zeros(2, 2, 256, 8, device=lazy), torch.eye(256).repeat(2, 2, 1, 1).to(lazy)
    masks = torch.stack([attend(zeros, zeros, identity, dropout_p=0.5).cpu() != 0 for _ in range(2)]) * 2.0 - 1
    bound = 5 / masks.numel() ** 0.5
    assert abs(masks.mean()) < bound
    for axis in range(masks.dim()):
        assert abs((masks * masks.roll(1, axis)).mean()) < 1.5 * bound
    # A hash of a row's number plus a column's would fail here if it mixed too little.
    pairs = masks * masks.roll(1, -1)
    assert abs((pairs * pairs.roll(1, -2)).mean()) < bound
    assert not attend(zeros, zeros, identity, dropout_p=1).cpu().any()


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("dropout", [0, 0.1])
def test_no_step_is_as_large_as_the_scores(dropout, lazy):
    from pumice.torch._device.session import session

    q, k, v, gradient = (torch.randn(1, 1, 1000, 8).to(lazy) for _ in range(4))
    results = with_gradients(lambda *x: attend(*x, dropout_p=dropout, is_causal=True), q, k, v, gradient)
    assert all(x.cpu().isfinite().all() for x in results)
    plan = session.dump()
    assert plan.count("attention_matmul{") >= 3
    sizes = [int(rows) * int(columns) for rows, columns in re.findall(r"step .* \[(\d+), (\d+)\]", plan)]
    assert 0 < max(sizes) <= 8000
