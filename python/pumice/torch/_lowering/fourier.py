"""The three transforms that all of torch.fft, stft and istft come down to."""

from __future__ import annotations

import math
from collections.abc import Sequence

from pumice import _graph
from pumice._graph import Value
from pumice.torch._builder import Size
from pumice.torch._lowering.pairs import Complex, lowers_complex
from pumice.torch._lowering.table import Site


def _normalized(x: Value, lengths: Sequence[Size], mode: int, is_inverse: bool) -> Value:
    """The modes divide by 1, by the root of the length, and by the length. The builder's inverse has done the last."""
    exponent = is_inverse - mode / 2
    return x * math.prod(map(int, lengths)) ** exponent if exponent else x


def _transform(z: Complex, axes: Sequence[Size], is_inverse: bool) -> Complex:
    for axis in axes:
        z = Complex(*_graph.fourier_transform(z, int(axis), is_inverse))
    return z


@lowers_complex("_fft_c2c")
def complex_to_complex(site: Site, z: Complex, axes: Sequence[Size], mode: int, is_forward: bool) -> Complex:
    lengths = [z.real.shape[axis] for axis in axes]
    result = _transform(z.map(Value.widen), axes, not is_forward)
    return result.map(lambda part: _normalized(part, lengths, mode, not is_forward))


@lowers_complex("_fft_r2c")
def real_to_complex(site: Site, x: Value, axes: Sequence[int], mode: int, is_one_sided: bool) -> Complex:
    x = x.widen()
    if is_one_sided:
        result = _transform(Complex(*_graph.real_fourier_transform(x, axes[-1])), axes[:-1], False)
    else:
        result = _transform(Complex(x, site.builder.full(x.shape, 0, x.dtype)), axes, False)
    return result.map(lambda part: _normalized(part, [x.shape[axis] for axis in axes], mode, False))


@lowers_complex("_fft_c2r", gives_reals=True)
def complex_to_real(site: Site, z: Complex, axes: Sequence[int], mode: int, length: Size) -> Value:
    *others, last = axes
    half = z.map(lambda part: part.widen().narrow(last, 0, int(length) // 2 + 1))
    result = _graph.inverse_real_fourier_transform(_transform(half, others, True), last, int(length))
    return _normalized(result, [result.shape[axis] for axis in axes], mode, True)
