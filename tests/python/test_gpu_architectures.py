"""The kernels that each GPU architecture gets, run for their results on a device that stands in for it."""

import itertools
import random

import pytest

import pumice
from graphs import check, with_options
from test_attention_bounds import check_grouped, check_non_finite_values
from test_kernels import MATRIX_CASES, ROW_CASES, attention

WITHOUT_MATRICES = ["generic", "intel-xe", "amd-gcn", "amd-rdna2", "apple", "adreno"]
ARCHITECTURES = [*WITHOUT_MATRICES, "nvidia", "nvidia-rtx", "intel-xe2", "amd-rdna3", "amd-rdna4"]
GRAPHS = {
    "attention of many queries": attention(3, 150, 200, 64, mask=(3, 1, 200)),
    "attention of a head in slices": attention(2, 70, 96, 128),
    "attention of uneven heads": attention(2, 40, 77, 80, 40),
    "attention of the largest head": attention(1, 40, 50, 256),
    "decode attention of a large head": attention(2, 1, 300, 128),
    **{name: MATRIX_CASES[name] for name in ("matmul of ragged tiles", "matmul of a long K", "convolution of 3x3")},
    "layer norm": ROW_CASES["layer norm"],
}
BOUNDS = {
    "a window, a cap and sinks": lambda uri, dtype: check_grouped(uri, 70, 150, dtype),
    "values that are not finite": lambda uri, dtype: check_non_finite_values(uri, 150, dtype),
}


def sample():
    """All the cases, of which a few are not slow. lavapipe takes long to build a real GPU's tiles of fragments."""
    cases = list(itertools.product(ARCHITECTURES, (*GRAPHS, *BOUNDS), (None, "f16")))
    plain = [case for case in cases if case[0] in WITHOUT_MATRICES and not case[1].startswith("a window")]
    quick = [*random.Random(0).sample(plain, 5), ("intel-xe2", "values that are not finite", "f16")]
    return [pytest.param(*case, marks=() if case in quick else pytest.mark.slow) for case in cases]


@pytest.mark.devices("vulkan")
@pytest.mark.parametrize(("architecture", "name", "precision"), sample())
def test_each_architectures_kernels_are_right(architecture, name, precision, device):
    """With one core, even a small step gets the tiles of a large one."""
    uri = with_options(device, f"architecture={architecture}&cores=1")
    if name in GRAPHS:
        check(GRAPHS[name], uri, precision)
    else:
        BOUNDS[name](uri, "f2" if precision else "f4")


@pytest.mark.devices("vulkan")
def test_an_unknown_architecture_is_refused_with_the_known_ones(device):
    with pytest.raises(pumice.InputError, match="no GPU architecture") as refusal:
        pumice.get_device(with_options(device, "architecture=amd"))
    assert sorted(str(refusal.value).split("there are ")[1].split(", ")) == sorted(ARCHITECTURES)
