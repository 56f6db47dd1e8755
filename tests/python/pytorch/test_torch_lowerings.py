"""Operators and their gradients, on every driver."""

import random

import pytest
import torch
from networks import assert_matches, with_gradients
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

EVERYWHERE = {
    "convolution": (
        lambda x, w, b: functional.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2),
        [2, 4, 9, 8],
        [6, 2, 3, 2],
        [6],
    ),
    "adaptive pooling": (lambda x: functional.adaptive_avg_pool2d(x, (3, 2)), [2, 3, 7, 6]),
    "views": (
        lambda x: x.permute(2, 0, 1)[1::2, :, 1:].unsqueeze(1).expand(-1, 2, -1, -1).flatten(1).t() * 2,
        [2, 3, 5],
    ),
}
ON_THE_CPU = {
    "depthwise": (lambda x, w: functional.conv2d(x, w, None, 2, 1, 1, 4), [2, 4, 8, 8], [4, 1, 3, 3]),
    "transposed": (lambda x, w: functional.conv_transpose2d(x, w, None, 2, 1, 1, 2), [2, 4, 5, 4], [4, 3, 3, 3]),
    "convolution 1d": (lambda x, w: functional.conv1d(x, w, None, 3), [2, 3, 12], [4, 3, 2]),
    "max pooling": (lambda x: functional.max_pool2d(x, 3, 2, 1, ceil_mode=True), [2, 3, 8, 7]),
    "average pooling": (lambda x: functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False), [2, 3, 8, 7]),
    "resizing": (
        lambda x: functional.interpolate(x, (7, 9), mode="bilinear") + functional.interpolate(x, (7, 9)),
        [2, 2, 3, 4],
    ),
    "attention": (
        lambda *x: functional.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True),
        [2, 4, 5, 8],
        *[[2, 2, 5, 8]] * 2,
    ),
    "blind rows": (
        lambda q, k: functional.scaled_dot_product_attention(q, k, k, torch.ones(5, 5, device=q.device).tril(-1) > 0),
        *[[2, 2, 5, 8]] * 2,
    ),
    "learnt mask": (functional.scaled_dot_product_attention, [3, 5, 8], [3, 6, 8], [3, 6, 4], [1, 5, 6]),
    "broadcast attention": (functional.scaled_dot_product_attention, [2, 2, 2, 5, 8], *[[2, 1, 6, 8]] * 2),
    "cross entropy": (
        lambda x, y, z: (
            functional.cross_entropy(x, torch.tensor([2, -100, 0], device=x.device), torch.ones_like(x[0]).cumsum(0))
            + functional.cross_entropy(
                y, torch.arange(12, device=x.device).view(2, 3, 2) % 4, None, None, 1, None, "none"
            )
            + functional.cross_entropy(z, torch.tensor(1, device=x.device), reduction="sum")
        ),
        [3, 5],
        [2, 4, 3, 2],
        [3],
    ),
    "norms": (lambda x, w: functional.group_norm(functional.layer_norm(x, [4], w), 2, w), [3, 4, 4], [4]),
    "overlapping views": (lambda x: x.unfold(1, 3, 2).sum(2) + x.diagonal().sum(), [4, 7]),
    "other diagonals": (lambda x: x.diagonal(-1, 2, 0).square().sum() + x.diagonal(2, 0, 1).sin(), [4, 3, 5]),
}


def check(function, shapes, way, compiled, lazy, grown):
    inputs = [torch.randn(shape) for shape in shapes]
    expected = with_gradients(function, inputs)
    if way == "compile":
        assert_matches(with_gradients(compiled(function), inputs), expected)
    else:
        assert_matches(with_gradients(function, [x.to(lazy) for x in inputs]), expected)
    assert grown["fallbacks"] == {}


WAYS = [pytest.param("compile", marks=pytest.mark.slow), "device"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", EVERYWHERE)
def test_on_every_driver(name, way, compiled, lazy, grown):
    check(EVERYWHERE[name][0], EVERYWHERE[name][1:], way, compiled, lazy, grown)


@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ON_THE_CPU)
def test_gradients(name, way, compiled, lazy, grown):
    check(ON_THE_CPU[name][0], ON_THE_CPU[name][1:], way, compiled, lazy, grown)


@pytest.mark.devices("cpu")
def test_labels_may_be_bytes(lazy, grown):
    labels = torch.tensor([1, 156], dtype=torch.uint8)  # the second is the ignored -100, as a byte
    check(lambda x: functional.nll_loss(x, labels.to(x.device)), [[2, 200]], "device", None, lazy, grown)


@pytest.mark.devices("cpu")
def test_attention_has_second_derivatives_in_its_plain_form(lazy):
    def curvature(x):
        with sdpa_kernel(SDPBackend.MATH):
            y = functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    x = torch.randn(1, 2, 3, 4)
    assert_matches(curvature(x.to(lazy).requires_grad_()), curvature(x.requires_grad_()))


SEEN = torch.tensor([True] * 5 + [False]).repeat(6, 1)
BLIND = SEEN & (torch.arange(6) > 0)[:, None]
# Each has a mask, and what its last key holds. PyTorch adds a boolean mask to the scores, but selects by a causal one.
MASKED = {
    "boolean": (functional.scaled_dot_product_attention, SEEN, torch.nan),
    "blind row": (functional.scaled_dot_product_attention, BLIND, 1e30),
    "causal": (lambda q, k, v, _: functional.scaled_dot_product_attention(q, k, v, is_causal=True), SEEN, torch.nan),
    "filled": (lambda q, k, v, seen: (q @ k.mT).masked_fill(~seen, -torch.inf).softmax(-1) @ v, BLIND, torch.nan),
}


@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", MASKED)
def test_a_masked_key_counts_as_in_eager_mode(name, way, compiled, lazy):
    attend, mask, padding = MASKED[name]
    inputs = *(torch.randn(1, 2, 6, 16) for _ in range(3)), mask
    inputs[1][..., -1, :] = padding
    result = compiled(attend)(*inputs) if way == "compile" else attend(*(x.to(lazy) for x in inputs))
    assert_matches(result, attend(*inputs))


@pytest.mark.devices("cpu")
def test_a_sample_of_the_operator_database(lazy, grown):
    import operator_database

    for name in random.Random(0).sample(sorted(operator_database.ENTRIES.keys() - operator_database.LISTED.keys()), 60):
        operator_database.check(name, most_samples=4)


@pytest.mark.slow
@pytest.mark.devices("cpu")
def test_the_whole_operator_database(device, grown):
    import operator_database

    totals = operator_database.main(device)
    assert totals["FAILED"] == 0
    assert totals["lowered"] >= 540
