"""Complex tensors and Fourier transforms, with their gradients, against PyTorch's CPU."""

import copy

import pytest
import torch
from networks import assert_matches, with_gradients
from torch import fft

import pumice.torch


def z(*shape):
    return lambda: torch.randn(shape, dtype=torch.complex64)


def x(*shape):
    return lambda: torch.randn(shape)


def written_in_place(a, b):
    result = a.new_zeros(4, 6)
    result[1:, :3] = a * 2
    result[0] = 1 - 2j
    result[:, 4].add_(b)
    result.imag[2] *= 3
    result.conj()[3, 3:].mul_(a[0])
    return result.mul_(1j).conj_physical_()


def window(like, length):
    return torch.hann_window(length, device=like.device)


CASES = {
    "arithmetic": (lambda a, b, c: (a * b - 2j) / (b + 3) + a * c - 1 / b + a**2, z(3, 4), z(4), x(3, 1)),
    "conjugates": (lambda a, b: a.conj() * b + a.conj().imag + torch.conj_physical(b), z(3, 4), z(4)),
    "parts": (lambda a: torch.polar(a.abs(), a.angle() * 2) + torch.complex(a.imag, a.real) + a.sgn(), z(5)),
    "functions": (lambda a: a.exp() + a.log() + a.sqrt() + a.sin() + a.tanh() + a**1.5, z(5)),
    "joins": (lambda a, b: torch.cat([a.flip(0), torch.stack([b, b.roll(1)])]).t()[1:, ::2] * 2, z(3, 4), x(4)),
    "indexing": (lambda a: torch.where(a.real > 0, a[torch.tensor([2, 0, 2], device=a.device)], 1j), z(3, 4)),
    "sums": (lambda a: a.sum(0) + a.mean() + a.cumsum(1) + a.norm() + a.var(), z(3, 4)),
    "matmuls": (lambda a, b: torch.einsum("bij,jk->bik", a, b) @ b.mH + torch.vdot(b[0], b[1]), z(2, 3, 4), z(4, 5)),
    "writes": (written_in_place, z(3, 3), x(4)),
    "casts": (lambda a, b: a.to(torch.complex128).to(torch.complex64) + b.to(torch.complex64), z(3), x(3)),
    "fft": (lambda a: fft.ifft(fft.fft(a, 9, norm="ortho"), dim=0) + fft.fftn(a, (3, 9), norm="forward"), z(3, 7)),
    "rfft": (lambda a: fft.irfft2(fft.fftshift(fft.rfft2(a), 1), (6, 7)) + fft.irfft(fft.rfft(a), 7), x(2, 6, 8)),
    "hfft": (lambda a: fft.hfft(fft.ihfft2(a)) + fft.fft(a).real, x(4, 6)),
    "long fft": (lambda a: fft.fft(a, norm="ortho"), z(2, 1200)),
    "prime fft": (lambda a: fft.rfft(a, norm="ortho"), x(2, 521)),
    "stft": (lambda a: torch.stft(a, 16, 4, window=window(a, 16), return_complex=True), x(2, 50)),
    "istft": (lambda a: torch.istft(a, 16, 4, window=window(a, 16)), z(2, 9, 6)),
}
ON_EVERY_DRIVER = ("arithmetic", "rfft")


def check(name, run, grown, device="cpu"):
    function, *makers = CASES[name]
    inputs = [make() for make in makers]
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


class Rotary(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = torch.nn.Linear(8, 8)
        angles = torch.outer(torch.arange(16.0), 10.0 ** -torch.arange(4.0))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def forward(self, x):
        pairs = torch.view_as_complex(self.projection(x).unflatten(-1, (4, 2)))
        return torch.view_as_real(pairs * self.turns[: x.shape[1]]).flatten(2)


class FourierOperator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.randn(3, 3, 4, dtype=torch.complex64))

    def forward(self, x):
        spectrum = fft.rfft(x.mT[:, :3])
        mixed = torch.zeros_like(spectrum)
        mixed[..., :4] = torch.einsum("bix,iox->box", spectrum[..., :4], self.weights)
        return fft.irfft(mixed, x.shape[1])


class Spectrogram(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = torch.nn.Conv1d(1, 1, 3)
        self.register_buffer("window", torch.hann_window(16))

    def forward(self, x):
        signal = self.filter(x.flatten(1)[:, None])[:, 0]
        return (torch.stft(signal, 16, 4, window=self.window, return_complex=True).abs() + 1).log()


NETWORKS = [Rotary, FourierOperator, Spectrogram]


def train(network, run, batch):
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        (run(batch) - 1).square().mean().backward()
        optimizer.step()
    return [weight.detach() for weight in network.parameters()]


@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
@pytest.mark.parametrize("way", ["device", *(pytest.param(it, marks=pytest.mark.slow) for it in ("compile", "both"))])
@pytest.mark.parametrize("kind", NETWORKS)
def test_training(kind, way, compiled, lazy, grown):
    network, batch = kind(), torch.randn(2, 10, 8)
    ours = copy.deepcopy(network).to(place := "cpu" if way == "compile" else lazy)
    trained = train(ours, ours if way == "device" else compiled(ours), batch.to(place))
    assert_matches(trained, train(network, network, batch))
    assert grown["fallbacks"] == {}


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("kind", [Rotary, *(pytest.param(kind, marks=pytest.mark.slow) for kind in NETWORKS[1:])])
def test_export(kind, device):
    network, batch = kind(), torch.randn(5, 10, 8)
    model = pumice.torch.export(network, (batch[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}], device=device)
    assert_matches(torch.from_numpy(model(batch).numpy()), network(batch).detach())


@pytest.mark.devices("cpu")
def test_a_model_takes_no_complex_input(device):
    with pytest.raises(pumice.UnsupportedError, match="view_as_real"):
        pumice.torch.export(torch.nn.Tanh(), (z(3)(),), device=device)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_random_numbers_have_the_moments_of_the_cpus(draw, lazy, grown):
    ours, theirs = (torch.view_as_real(draw(20_000, dtype=torch.complex64, device=it).cpu()) for it in (lazy, "cpu"))
    torch.testing.assert_close(torch.std_mean(ours, 0), torch.std_mean(theirs, 0), atol=0.03, rtol=0)
    assert grown["fallbacks"] == {}
