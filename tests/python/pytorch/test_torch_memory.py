"""The device's memory as others see it: formats, DLPack and statistics."""

import copy
import re

import numpy as np
import pytest
import torch
from networks import Calling, assert_matches, moved
from torch import nn
from torch.nn import functional
from torch.utils.dlpack import from_dlpack, to_dlpack

import pumice
from pumice.torch._device.session import session

pytestmark = pytest.mark.devices("cpu")
MIB = 1 << 20


LAYERS = {
    "convolution": nn.Conv2d(4, 6, 3),
    "depthwise": nn.Conv2d(4, 4, 3, groups=4),
    "transposed": nn.ConvTranspose2d(4, 6, 3),
    "volume": nn.Conv3d(4, 6, 3),
    "reflected": nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect"),
    "batch norm": nn.BatchNorm2d(4),
    "group norm": nn.GroupNorm(2, 4),
    "max pool": nn.MaxPool2d(2),
    "average pool": nn.AdaptiveAvgPool2d(4),
    "upsample": nn.Upsample(scale_factor=2),
    "pixel shuffle": nn.Sequential(nn.Conv2d(4, 8, 3), nn.PixelShuffle(2)),
    "pixel unshuffle": nn.PixelUnshuffle(2),
    "channel shuffle": nn.ChannelShuffle(2),
    "roll": Calling(lambda x: x.roll(1, 2)),
    "unpool": Calling(lambda x: functional.max_unpool2d(*functional.max_pool2d(x, 2, return_indices=True), 2)),
}


@pytest.mark.parametrize(
    ("name", "formatted"),
    [*((name, "both") for name in LAYERS), *(("convolution", it) for it in ("input", "weight", ""))],
)
def test_results_keep_the_memory_format(name, formatted, lazy):
    def run(layer, x):
        y = layer(x.requires_grad_())
        results = [y, *torch.autograd.grad(y, [x, *layer.parameters()], y.detach().sin())]
        # Off the CPU, autograd makes a group norm's input contiguous before the device sees it.
        return results, [it.squeeze().stride() for it in (results[:1] if name == "group norm" else results)]

    memory_format = torch.channels_last_3d if name == "volume" else torch.channels_last
    layer, x = copy.deepcopy(LAYERS[name]), torch.randn(2, 4, *[6] * (3 if name == "volume" else 2))
    if formatted in ("both", "input"):
        x = x.contiguous(memory_format=memory_format)
    if formatted in ("both", "weight"):
        layer.to(memory_format=memory_format)
    assert_matches(run(copy.deepcopy(layer).to(lazy), x.to(lazy)), run(layer, x))


@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
@pytest.mark.parametrize("starts", [range(0, 240, 6), [30, 0, 13, 200], [4, 7, 20], [234]], ids=str)
def test_writes_to_parts_of_a_bucket(starts, lazy):
    def fill(bucket, parts):
        for start, part in zip(starts, parts, strict=True):
            bucket[start : start + 6].view(3, 2).T.copy_(part * 2)
            if start == 13:
                yield bucket.sum()
        yield bucket

    for size in (240, 250, 260):  # which makes symbols of the sizes
        bucket, parts = torch.randn(size), list(torch.randn(len(starts), 2, 3))
        assert_matches([*fill(bucket.to(lazy), moved(parts, lazy))], [*fill(bucket, parts)])


def test_filling_a_bucket_moves_each_element_a_few_times(lazy):
    bucket = torch.empty(40 * 101, device=lazy)
    for number, part in enumerate(bucket.split(101)):
        part.fill_(number)
    assert bucket.cpu()[::101].tolist() == [*range(40)]
    spaces = re.findall(r'^step ".*" \[(\d+), (\d+)\]', session.dump(), re.MULTILINE)
    assert len(bucket) <= sum(int(rows) * int(columns) for rows, columns in spaces) <= 3 * len(bucket)


def test_other_libraries_get_a_copy_through_dlpack(lazy):
    host = torch.arange(12.0).reshape(3, 4)
    x = (host.to(lazy) + 1)[1:].T
    np.testing.assert_array_equal(np.from_dlpack(x), (host + 1)[1:].T.numpy(), strict=True)
    np.testing.assert_array_equal(pumice.asarray(x, "cpu").numpy(), np.from_dlpack(x), strict=True)
    assert_matches(from_dlpack(to_dlpack(x.bfloat16())), x.bfloat16(), 0)
    assert torch.from_dlpack(x, device="cpu").is_cpu
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(x, copy=False)
    for take in (np.from_dlpack, torch.from_dlpack):
        with pytest.raises(BufferError, match="gradient"):
            take(x.clone().requires_grad_())


def test_dlpack_within_pytorch_shares_memory(lazy):
    x = torch.zeros(4, device=lazy)
    shared, copied = from_dlpack(x[1:]), torch.from_dlpack(x, copy=True)
    shared += 1
    assert (shared.device, copied.device) == (lazy, lazy)
    assert (x.tolist(), copied.tolist()) == ([0, 1, 1, 1], [0, 0, 0, 0])


def test_dlpack_to_the_device(lazy):
    for source in (np.arange(3.0), pumice.asarray(np.arange(3.0), "cpu"), torch.arange(3.0)):
        x = torch.from_dlpack(source, device="pumice")
        assert (x.device, x.tolist()) == (lazy, [0, 1, 2])


@pytest.mark.devices("cpu", "vulkan")
@pytest.mark.parametrize("module", ["pumice", "accelerator"])
def test_memory_statistics(module, lazy):
    it = getattr(torch, module)
    it.reset_peak_memory_stats()
    before = it.memory_allocated()
    x = torch.ones(16 * MIB, dtype=torch.uint8, device=lazy)
    assert 16 * MIB <= it.memory_allocated() - before < 18 * MIB
    assert it.memory_allocated() <= it.memory_reserved() <= it.max_memory_reserved()
    free, total = it.mem_get_info() if module == "pumice" else it.get_memory_info()
    assert 0 < free <= total - 16 * MIB
    del x
    it.synchronize()
    it.empty_cache()
    assert it.memory_stats()["allocated_bytes.all.current"] - before < MIB
    assert it.max_memory_allocated() - before >= 16 * MIB
    it.reset_peak_memory_stats()
    assert it.max_memory_allocated() - before < MIB
