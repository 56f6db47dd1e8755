"""GEMMs without matrix hardware, on tiles of f16 and of bytes, and with activations that are rounded to bytes."""

from dataclasses import replace

import numpy as np
import pytest

import pumice
from graphs import is_emulated, with_options
from test_kernels import MATRIX_CASES, check_launch
from test_quantized_operators import RANDOM, Case, assert_close, codes, floats, node

pytestmark = pytest.mark.devices("vulkan")

PLAIN = "cooperative_matrix=0"


def plain(device):
    return device if device.startswith("cpu") else with_options(device, PLAIN)


def run(case, uri):
    """The result, and the names of the kernels that made it."""
    model = pumice.load(case.model, uri)
    [result] = model.run(case.feed).values()
    return result, " ".join(
        each["name"] for step in model.profile(case.feed, runs=1).nodes for each in step["launches"]
    )


def narrowed(graph):
    """A matmul's left operand becomes a temporary, which f16 precision narrows."""
    return replace(graph, body="r = Relu(a) " + graph.body.replace("(a,", "(r,")) if "a" in graph.inputs else graph


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.mark.parametrize(
    "name",
    [
        *("matmul of odd sizes", "matmul of activations"),
        *slow("matmul of ragged tiles", "matmul of ragged activations", "matmul of a long K"),
        *slow("convolution of 3x3", "convolution with dilation"),
    ],
)
def test_f16_stays_narrow_in_tiles(name, device):
    check_launch(narrowed(MATRIX_CASES[name]), with_options(device, "architecture=apple&checked=1"), " halves ", "f16")


@pytest.mark.parametrize("name", ["matmul of a batch and shared weights", *slow("convolution of 3x3")])
def test_dot_products_of_halves(name, device, monkeypatch):
    """The validation layer does not know the extension, so a validated device does without it."""
    monkeypatch.delenv("PUMICE_VULKAN_VALIDATE", raising=False)
    check_launch(narrowed(MATRIX_CASES[name]), with_options(device, "architecture=amd-rdna2"), " halves ", "f16")


def integer_matmul(rows, k, columns, fed):
    x, w = codes(np.uint8, 2, rows, k), codes(np.int8, k, columns)
    return Case(node("MatMulInteger", "x,w"), fed=fed, x=x, w=w), x.astype(np.int64) @ w


@pytest.mark.parametrize("architecture", ["intel-xe", "amd-rdna2"], ids=["mixed signs", "signed only"])
@pytest.mark.parametrize(
    "sizes", [(19, 44, 24, "x,w"), *slow((70, 256, 136, "x"), (3, 4000, 9, "x"), (19, 37, 23, "x,w"))], ids=str
)
def test_dot_products_of_bytes_are_exact(sizes, architecture, device):
    case, expected = integer_matmul(*sizes)
    result, launches = run(case, with_options(device, f"architecture={architecture}&checked=1"))
    np.testing.assert_array_equal(result, expected)
    assert " bytes " in launches


@pytest.mark.parametrize("architecture", ["amd-rdna3", *slow("intel-xe2")])
@pytest.mark.parametrize(
    "sizes", [(19, 44, 24, "x,w"), (19, 37, 23, "x"), *slow((70, 256, 136, "x"), (20, 4000, 9, "x,w"))], ids=str
)
def test_fragments_of_bytes_are_exact(sizes, architecture, device):
    """A weight comes with the sums of its columns, and for an operand that is fed the kernel works them out."""
    case, expected = integer_matmul(*sizes)
    options = f"architecture={architecture}&checked=1" if is_emulated(device) else "checked=1"
    result, launches = run(case, with_options(device, options))
    np.testing.assert_array_equal(result, expected)
    assert not is_emulated(device) or " cooperative bytes " in launches


def test_a_grouped_convolution_on_fragments_of_bytes(device):
    x, w = codes(np.uint8, 1, 8, 6, 5), codes(np.int8, 10, 4, 3, 3)
    case = Case(node("ConvInteger", "x,w,zero", group=2, pads=[1] * 4), fed="x", x=x, w=w, zero=np.uint8(7))
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x[0] - np.int64(7), [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2)
    )
    expected = np.einsum("gchwij,gocij->gohw", windows.reshape(2, 4, 6, 5, 3, 3), w.reshape(2, 5, 4, 3, 3))
    result, launches = run(case, with_options(device, "architecture=amd-rdna3" if is_emulated(device) else ""))
    np.testing.assert_array_equal(result, expected.reshape(1, 10, 6, 5))
    assert not is_emulated(device) or " cooperative bytes " in launches


def on_a_grid(*shape):
    """Activations that rounding to bytes leaves as they are, with another scale in each block."""
    padded = (*shape[:-1], -(-shape[-1] // 32), 32)
    steps = RANDOM.integers(-127, 128, padded).astype(np.float32)
    steps[..., ::16] = RANDOM.choice([-127, 127], steps[..., ::16].shape)
    return (steps * 2.0 ** RANDOM.integers(-9, -4, (*padded[:-1], 1))).reshape(*shape[:-1], -1)[..., : shape[-1]]


def n_bits(x, outputs, bits=4, block=32, has_zeros=False, accuracy_level=4):
    """The case, and what it gives if nothing is rounded."""
    k = x.shape[-1]
    blocks = -(-k // block)
    numbers = RANDOM.integers(0, 1 << bits, (outputs, blocks, block))
    zeros = RANDOM.integers(0, 1 << bits, (outputs, blocks)) if has_zeros else np.full((outputs, blocks), 1 << bits - 1)
    scales = RANDOM.uniform(-0.03, 0.03, (outputs, blocks)).astype(x.dtype)

    def packed(numbers):
        numbers = np.pad(numbers, [(0, 0)] * (numbers.ndim - 1) + [(0, -numbers.shape[-1] % (8 // bits))])
        return (numbers.reshape(*numbers.shape[:-1], -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)

    sizes = {"K": k, "N": outputs, "bits": bits, "block_size": block, "accuracy_level": accuracy_level}
    case = Case(
        node("com.microsoft.MatMulNBits", "x,w,s,z", **sizes),
        x=x,
        w=packed(numbers),
        s=scales,
        z=packed(zeros) if has_zeros else None,
    )
    weights = (numbers - zeros[..., None]) * scales[..., None].astype(np.float64)
    return case, x.astype(np.float64) @ weights.reshape(outputs, -1)[:, :k].T


ROUNDED = {
    "ragged tiles": ((2, 35, 160), {"outputs": 70}),
    "zero points": ((20, 256), {"outputs": 24, "block": 128, "has_zeros": True}),
    "one row": ((1, 2048), {"outputs": 19, "has_zeros": True}),
}
SLOWLY_ROUNDED = {
    "two bits": ((12, 192), {"outputs": 16, "bits": 2, "block": 64, "has_zeros": True}),
    "eight bits": ((12, 96), {"outputs": 16, "bits": 8}),
    "a last block that is cut short": ((9, 75), {"outputs": 9}),
    "a long K": ((9, 16384), {"outputs": 8}),
    "a few rows": ((3, 1024), {"outputs": 10, "bits": 2, "block": 64}),
}


@pytest.mark.parametrize("name", [*ROUNDED, *slow(*SLOWLY_ROUNDED)])
def test_activations_are_rounded_block_by_block(name, device):
    shape, options = (ROUNDED | SLOWLY_ROUNDED)[name]
    case, expected = n_bits(on_a_grid(*shape).astype(np.float32), **options)
    result, launches = run(case, with_options(device, f"{PLAIN}&cores=64&checked=1"))
    assert_close(result, expected, 2e-6)
    assert "bytes" in launches


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", [*ROUNDED, *SLOWLY_ROUNDED])
def test_the_cpu_rounds_block_by_block_too(name, device):
    shape, options = (ROUNDED | SLOWLY_ROUNDED)[name]
    case, expected = n_bits(on_a_grid(*shape).astype(np.float32), **options)
    assert_close(run(case, with_options(device, "checked=1"))[0], expected, 2e-6)


@pytest.mark.devices("cpu")
def test_the_cpu_can_be_told_not_to_round(device):
    case, expected = n_bits(floats(5, 1024), 16)
    assert_close(run(case, with_options(device, "dot_products=0"))[0], expected, 2e-6)
    assert_close(case.run(device, precision="f32")[0], expected, 2e-6)


@pytest.mark.devices("cpu", "vulkan")
@pytest.mark.parametrize("rows", [1, *slow(16)])
def test_activations_are_rounded_only_if_the_model_allows(rows, device):
    x = floats(rows, 1024)
    for options in ({"accuracy_level": 0}, {"bits": 8, "has_zeros": True}):
        case, expected = n_bits(x, 16, **options)
        assert_close(run(case, plain(device))[0], expected, 2e-6)

    case, expected = n_bits(x, 16)
    error = np.linalg.norm(run(case, plain(device))[0] - expected) / np.linalg.norm(expected)
    assert 1e-3 < error < 1e-2


@pytest.mark.devices("cpu", "vulkan")
@pytest.mark.parametrize("rows", [4, *slow(16)])
def test_rounding_hides_no_nan_or_infinity(rows, device):
    x = on_a_grid(rows, 1024).astype(np.float16)
    x[0, 40], x[1, 700], x[2] = np.nan, np.inf, 0
    with np.errstate(invalid="ignore"):
        case, expected = n_bits(x, 8)
    result, _ = run(case, plain(device))
    assert not np.isfinite(result[:2]).any()
    assert_close(result[2:], expected[2:], 1e-3)


def test_a_module_keeps_leave_to_round(device, tmp_path):
    case, _ = n_bits(floats(16, 64), 16)
    pumice.load(case.model, "cpu").save(tmp_path / "model.pumice")
    case.model = tmp_path / "model.pumice"
    assert "scaled bytes" in run(case, with_options(device, PLAIN))[1]


@pytest.mark.parametrize("architecture", ["intel-xe2", *slow("amd-rdna3")])
@pytest.mark.parametrize("name", ["matmul of activations", *slow("convolution of 3x3")])
def test_fragments_of_another_shape(name, architecture, device):
    check_launch(MATRIX_CASES[name], with_options(device, f"architecture={architecture}"), " cooperative ", "f16")
