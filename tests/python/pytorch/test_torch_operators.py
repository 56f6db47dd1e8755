"""Losses, boxes, resizing, bags, counting and distributions, with their gradients, against PyTorch's CPU."""

import subprocess
import sys

import pytest
import torch
from networks import assert_matches, with_gradients
from torch.nn import functional

import pumice.torch

ops = pytest.importorskip("torchvision.ops")


def beside(x, values, dtype=None):
    return torch.tensor(values, dtype=dtype).to(x.device)


def ctc(targets, frames, labels, **options):
    return lambda x: functional.ctc_loss(x.log_softmax(-1), beside(x, targets), frames, labels, **options)


def roi_align(samples, aligned):
    regions = [[0, 1, 2, 13, 9.5], [1, -6, -3, 4, 30], [1, 5, 5, 5.2, 5], [0, 0, 0, 17, 15], [0, 1, 2, 13, 9.5]]
    return lambda x: ops.roi_align(x, beside(x, regions), (3, 2), 0.5, samples, aligned)


def resize(mode, *size, **options):
    return lambda x: functional.interpolate(x, size or None, mode=mode, **options)


def grid_sample(mode, padding, aligns):
    return lambda x, grid: functional.grid_sample(x, grid, mode, padding, aligns)


def bags(mode, **options):
    return lambda table, *weights: functional.embedding_bag(
        beside(table, [1, 4, 1, 0, 2, 2, 3]),
        table,
        beside(table, [0, 3, 3, 4, 7]),
        mode=mode,
        per_sample_weights=weights[0] if weights else None,
        **options,
    )


def fractional_pool(pool, rank):
    chances = torch.linspace(0.05, 0.95, 6 * rank).view(2, 3, rank).tolist()
    return lambda x: pool(x, 2, [3, 4, 2][:rank], _random_samples=beside(x, chances))


IMAGES = [2, 3, 8, 9]
CASES = {
    "ctc": (ctc([[1, 1, 2], [3, 0, 0], [2, 3, 9]], (8, 3, 6), (3, 0, 2), reduction="none"), [8, 3, 4]),
    "ctc, joined targets": (ctc([0, 1, 1, 1, 1, 2], (8, 4, 0), (2, 4, 0), blank=3, zero_infinity=True), [8, 3, 4]),
    "roi_align": (roi_align(2, False), IMAGES),
    "roi_align, adaptive": (roi_align(-1, True), IMAGES),
    "weight norm": (lambda v, g: torch._weight_norm(v, g, 0), [4, 3, 2], [4, 1, 1]),
    "weight norm, last axis": (lambda v, g: torch._weight_norm(v, g, 2), [4, 3, 2], [1, 1, 2]),
    "bicubic": (resize("bicubic", 29, 4), IMAGES),
    "bicubic, aligned": (resize("bicubic", 1, 40, align_corners=True), IMAGES),
    "bicubic, by a factor": (resize("bicubic", scale_factor=1.7), [1, 2, 33, 1]),
    "antialiased bilinear": (resize("bilinear", 7, 20, antialias=True), [1, 2, 50, 9]),
    "antialiased bicubic": (resize("bicubic", scale_factor=0.3, antialias=True), [1, 2, 51, 9]),
    "exact nearest": (resize("nearest-exact", 37, 4), IMAGES),
    "grid": (grid_sample("bilinear", "zeros", False), IMAGES, [2, 4, 5, 2]),
    "cubic grid": (grid_sample("bicubic", "reflection", True), IMAGES, [2, 4, 5, 2]),
    "far grid": (lambda x, grid: grid_sample("bilinear", "border", False)(x, grid * 1e30), IMAGES, [2, 2, 2, 2]),
    "grid in a volume": (grid_sample("bilinear", "border", True), [2, 2, 3, 4, 5], [2, 2, 3, 2, 3]),
    "weighted bags": (bags("sum", padding_idx=2), [5, 3], [7]),
    "mean of bags": (bags("mean", include_last_offset=True), [5, 3]),
    "maximum of bags": (bags("max", padding_idx=2), [5, 3]),
    "fractional pool": (fractional_pool(functional.fractional_max_pool2d, 2), IMAGES),
    "fractional pool of a volume": (fractional_pool(functional.fractional_max_pool3d, 3), [2, 3, 6, 7, 5]),
    "replication": (lambda x: functional.pad(x, (2, -1, 1, 3), "replicate"), IMAGES),
    "shrinking": (lambda x: functional.softshrink(x) + functional.hardshrink(x), [20]),
    "margins": (lambda x: functional.multi_margin_loss(x, beside(x, [2, 0, 3]), p=2), [3, 4]),
    "label margins": (lambda x: functional.multilabel_margin_loss(x, beside(x, [[2, 0, -1], [1, 1, 0]])), [2, 3]),
    "distances": (lambda a, b: torch.cdist(a, b, 3) + torch.cdist(a, b, 1), [2, 3, 4], [5, 4]),
    "pair distances": (functional.pdist, [5, 3]),
    "logcumsumexp": (lambda x: (x * 60).logcumsumexp(1) / 60, [2, 11]),
    "mode": (lambda x: (x.detach().round() + (x - x.detach())).mode(1)[0], [4, 9]),
}
ON_EVERY_DRIVER = ("ctc", "roi_align")


def check(name, run, grown, device="cpu"):
    function, *shapes = CASES[name]
    inputs = [torch.randn(shape) for shape in shapes]
    assert_matches(with_gradients(run(function), [it.to(device) for it in inputs]), with_gradients(function, inputs))
    assert grown["fallbacks"] == {}


@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
@pytest.mark.parametrize("name", CASES)
def test_on_the_device(name, lazy, grown):
    check(name, lambda function: function, grown, lazy)


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_EVERY_DRIVER)
def test_on_every_driver(name, lazy, grown):
    check(name, lambda function: function, grown, lazy)


@pytest.mark.slow
@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", CASES)
def test_compiled(name, compiled, grown):
    check(name, compiled, grown)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_grid_that_is_not_finite_gives_nan(mode, lazy):
    x, grid = torch.randn(1, 2, 3, 3), torch.tensor([[[[torch.nan, 0], [0, torch.inf], [0.3, 0.1]]]])
    sample = grid_sample(mode, "zeros", False)
    torch.testing.assert_close(sample(x.to(lazy), grid.to(lazy)).cpu(), sample(x, grid), equal_nan=True)


@pytest.mark.devices("cpu")
def test_ctc_stops_compiling_for_new_lengths(lazy, grown):
    for frames in range(20, 32):
        if frames == 26:
            grown.reset()
        scores, targets = torch.randn(frames, 3, 6).log_softmax(-1), torch.randint(1, 6, (3, 12))
        lengths = torch.tensor([frames, frames - 5, 9]), torch.tensor([frames % 7 + 5, 3, frames % 4])
        results = [
            with_gradients(lambda x: functional.ctc_loss(x, targets.to(x.device), *lengths), [x])  # noqa: B023
            for x in (scores.to(lazy), scores)
        ]
        assert_matches(*results)
    assert (grown["compilations"], grown["fallbacks"]) == (0, {})


@pytest.mark.devices("cpu")
@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: ctc([[1, 4]], (5,), (2,))(x[0, 0, :5, None, :4]),
        lambda x: ops.roi_align(x, beside(x, [[2.0, 0, 0, 3, 3]]), 2),
        lambda x: functional.embedding_bag(beside(x, [1, 2]), x[0, 0], beside(x, [1])),
        lambda x: functional.embedding_bag(beside(x, [1, 2, 3]), x[0, 0], beside(x, [0, 2, 1])),
        lambda x: torch.normal(x, -x.abs()),
        lambda x: torch.poisson(-x.abs()),
    ],
    ids=["label", "image", "first offset", "falling offset", "deviation", "rate"],
)
def test_a_value_out_of_range_is_an_error(misuse, lazy):
    with pytest.raises(pumice.InputError):
        misuse(torch.randn(IMAGES).to(lazy)).cpu()


def boxes_and_scores(count):
    corners = torch.rand(count, 2) * 50
    return torch.cat([corners, corners + torch.rand(count, 2) * 30], 1), torch.randperm(count) / 100


def integers(*shape, below=5):
    return lambda: (torch.randint(below, shape),)


COUNTING = {
    "nms": (lambda *x: ops.nms(*x, 0.3), lambda: boxes_and_scores(200)),
    "nms of nothing": (lambda *x: ops.nms(*x, 0.3), lambda: boxes_and_scores(0)),
    "batched nms": (lambda b, s: ops.batched_nms(b, s, (s * 10).long() % 3, 0.5), lambda: boxes_and_scores(60)),
    "unique": (lambda x: x.unique(return_inverse=True, return_counts=True), integers(4, 5)),
    "unique columns": (lambda x: x.unique(return_inverse=True, return_counts=True, dim=-1), integers(2, 9, below=2)),
    "consecutive": (lambda x: x.unique_consecutive(return_inverse=True, return_counts=True), integers(20, below=2)),
    "bincount": (lambda x: (x.bincount(minlength=9), x.bincount(x / 2)), integers(30)),
    # The CPU has no histc of integers.
    "histc": (lambda x: torch.histc(x.float() if x.is_cpu else x.int(), 8, 0, 7).long(), integers(99, below=9)),
    "histc of many bins": (lambda x: torch.histc(x.float(), 300), integers(500, below=301)),
    "histogram": (lambda x: tuple(torch.histogram(x, 5, density=True)), lambda: (torch.randn(50),)),
    "frexp": (lambda x: tuple(x.frexp()), lambda: (torch.tensor([0, -3.5, 1e-40, 1e38, torch.inf]),)),
}


@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
@pytest.mark.parametrize("name", COUNTING)
def test_counting(name, lazy, grown):
    function, make = COUNTING[name]
    inputs = make()
    assert_matches(function(*(x.to(lazy) for x in inputs)), function(*inputs))
    assert grown["fallbacks"] == {}


class Detector(torch.nn.Module):
    def forward(self, images, boxes, scores):
        kept = boxes[ops.nms(boxes, scores, 0.3)]
        return ops.roi_align(images, functional.pad(kept, (1, 0)), 2, 0.1, 2)


@pytest.mark.slow
@pytest.mark.devices("cpu")
def test_boxes_are_exported(device):
    inputs = torch.randn(IMAGES), *boxes_and_scores(40)
    model = pumice.torch.export(Detector(), inputs, device=device)
    assert_matches(torch.from_numpy(model(*inputs).numpy()), Detector()(*inputs))


@pytest.mark.devices("cpu")
def test_roi_align_under_autocast(lazy, grown):
    x = torch.randn(IMAGES).half()
    with torch.autocast("pumice"):
        result = ops.roi_align(x.to(lazy), [torch.tensor([[0.5, 1, 7, 6]]).to(lazy)], 2)
    torch.testing.assert_close(result.cpu(), ops.roi_align(x.float(), [torch.tensor([[0.5, 1, 7, 6]])], 2).half())
    assert grown["fallbacks"] == {}


@pytest.mark.slow
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["torchvision first", "device first"])
def test_torchvision_is_imported_at_any_time(order):
    steps = ["import torchvision", "pumice.torch.enable_device('cpu')"]
    script = f"""import torch, pumice.torch; {steps[order[0]]}; {steps[order[1]]}
x, boxes = torch.ones(1, 1, 4, 4).to("pumice").requires_grad_(), torch.tensor([[0.0, 0, 2, 2]] * 2).to("pumice")
torchvision.ops.roi_align(x, [boxes[torchvision.ops.nms(boxes, boxes[:, 0], 0.5)]], 1).sum().backward()
assert (x.grad.sum().item(), pumice.torch.metrics()["fallbacks"]) == (1, {{}})"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


DRAWS = {
    "cauchy": lambda x: x.cauchy_(1, 2),
    "geometric": lambda x: x.geometric_(0.2),
    "log-normal": lambda x: x.log_normal_(0.5, 0.7),
    "normal": lambda x: torch.normal(x, x * 3),
    "gamma": lambda x: torch._standard_gamma(x * 2.5),
    "gamma of a small shape": lambda x: torch._standard_gamma(x * 0.2),
    "dirichlet": lambda x: torch._sample_dirichlet(torch.stack([x * 0.5, x * 3, x], 1))[:, 0],
    "poisson": lambda x: torch.poisson(x * 4),
    "poisson of a middling rate": lambda x: torch.poisson(x * 11),
    "poisson of a high rate": lambda x: torch.poisson(x * 3e6),
    "rrelu": lambda x: functional.rrelu(-x, training=True),
}


@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
@pytest.mark.parametrize("name", DRAWS)
def test_a_distribution_is_the_cpus(name, lazy, grown):
    """By Kolmogorov and Smirnov's test, whose statistic exceeds this bound once in 100,000 times."""
    count = 20_000
    ours, theirs = (DRAWS[name](torch.ones(count).to(it)).cpu().sort()[0] for it in (lazy, "cpu"))
    below = [torch.searchsorted(sample, torch.cat([ours, theirs]), right=True) for sample in (ours, theirs)]
    assert (below[0] - below[1]).abs().max() / count < 0.025
    assert grown["fallbacks"] == {}
