"""torch.linalg and torch.special: gradients, errors and accuracy. The operator database has their plain results."""

import mpmath
import pytest
import torch
from networks import Calling, assert_matches
from torch import linalg, special

import pumice.torch

ON_CPU = pytest.mark.devices("cpu")
ALSO_ON_LAVAPIPE = pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))


def positive(a):
    return a @ a.mT + torch.eye(a.shape[-1], device=a.device)


def flattened(results):
    return torch.cat([result.flatten() for result in results])


# The gradients of the first three use factors that depend on whether the matrix is contiguous.
FUNCTIONS = {
    "solve": lambda a: linalg.solve(a, a[0, :, :2].cos()) + linalg.solve(a.mT, a[..., 0].cos())[..., None],
    "det": lambda a: linalg.det(a) + 2 * linalg.det(a.mT),
    "slogdet": lambda a: flattened([*linalg.slogdet(a), *linalg.slogdet(a.mT)]),
    "inv": linalg.inv,
    "lu": lambda a: flattened(linalg.lu(a[..., :3])),
    "cholesky": lambda a: torch.cholesky_solve(a, linalg.cholesky(positive(a))),
    "qr": lambda a: flattened(linalg.qr(a[..., :3])),
    "householder_product": lambda a: linalg.householder_product(a, a[:, 0, :3]),
    "eigh": lambda a: flattened(linalg.eigh(a + a.mT)).abs(),
    "svd": lambda a: flattened(linalg.svd(a[:, :3], full_matrices=False)).abs(),
    "pinv": lambda a: linalg.pinv(a[..., :3]),
    "lstsq": lambda a: linalg.lstsq(a[..., :2], a[..., 2:]).solution,
    "matrix_exp": linalg.matrix_exp,
    "gamma": lambda a: flattened([a.lgamma(), a.abs().digamma(), special.gammainc(a.detach().abs(), a.exp())]),
    "bessel": lambda a: flattened([special.i0(a), special.i1e(a), special.log_ndtr(a), special.ndtri(a.sigmoid())]),
}
USUAL = ("solve", "det", "slogdet", "eigh", "gamma")


def with_gradient(function, a):
    a = a.detach().requires_grad_()
    result = function(a)
    weights = torch.linspace(-1, 2, result.numel()).view(result.shape).to(result.device)
    return result, torch.autograd.grad(result, a, weights)


def matrices():
    return torch.randn(2, 4, 4) + 2 * torch.eye(4).flip(0)


@ALSO_ON_LAVAPIPE
@pytest.mark.parametrize("name", [pytest.param(it, marks=() if it in USUAL else pytest.mark.slow) for it in FUNCTIONS])
def test_gradients_on_the_device(name, lazy, grown):
    a = matrices()
    assert_matches(with_gradient(FUNCTIONS[name], a.to(lazy)), with_gradient(FUNCTIONS[name], a))
    assert grown["fallbacks"] == {}


@pytest.mark.slow
@ON_CPU
@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_gradients(name, compiled, grown):
    a = matrices()
    assert_matches(with_gradient(compiled(FUNCTIONS[name]), a), with_gradient(FUNCTIONS[name], a))


SINGULAR = {
    "inv": linalg.inv,
    "checked inv": lambda a: linalg.inv_ex(a, check_errors=True).inverse,
    "solve": lambda a: linalg.solve(a, a),
    "lu_factor": lambda a: linalg.lu_factor(a).LU,
    "cholesky": linalg.cholesky,
    "cholesky_inverse": lambda a: torch.cholesky_inverse(a - 4 * torch.eye(2, device=a.device)),
}


def with_a_singular_one():
    return torch.tensor([[[2.0, 1], [1, 2]], [[1, 2], [2, 4]]])


@ON_CPU
@pytest.mark.parametrize("name", SINGULAR)
def test_singular_matrices_raise_pytorchs_own_errors(name, lazy, grown):
    messages = []
    for a in (with_a_singular_one(), with_a_singular_one().to(lazy)):
        with pytest.raises(RuntimeError, match="Batch element 1") as raised:
            SINGULAR[name](a)
        messages.append(repr(raised.value))
    assert messages[0] == messages[1]


@ON_CPU
@pytest.mark.parametrize("way", ["export", "compile", "compile on the device"])
@pytest.mark.parametrize(
    "name", ["inv", *(pytest.param(it, marks=pytest.mark.slow) for it in ("solve", "lu_factor", "cholesky"))]
)
def test_a_traced_function_still_refuses_singular_matrices(name, way, lazy):
    regular = with_a_singular_one() + torch.eye(2)
    if way == "export":
        function = pumice.torch.export(Calling(SINGULAR[name]), (regular,), device="cpu")
    else:
        function = torch.compile(SINGULAR[name], backend="pumice", options={"device": "cpu"}, fullgraph=True)

    def run(a):
        return torch.from_dlpack(function(a.to(lazy) if way == "compile on the device" else a)).cpu()

    with pytest.raises((RuntimeError, pumice.InputError), match=r"a matrix is (singular|not positive definite)"):
        run(with_a_singular_one())
    assert_matches(run(regular), SINGULAR[name](regular))


@pytest.mark.slow
def test_an_exported_program_has_the_factorisations():
    class Solver(torch.nn.Module):
        def forward(self, a):
            return linalg.inv(a) + linalg.pinv(a) * linalg.det(a)[:, None, None] + linalg.svdvals(a)[..., None]

    a = torch.randn(2, 2, 2)
    model = pumice.load(torch.export.export(Solver(), (a,)), "cpu")
    assert_matches(torch.from_dlpack(model(a)), Solver()(a))


@ON_CPU
@pytest.mark.parametrize("pivot", [0, 3])
def test_a_pivot_out_of_range_is_an_error(pivot, lazy):
    a = torch.eye(2, device=lazy)
    with pytest.raises(pumice.InputError, match="out of range"):
        linalg.lu_solve(a, torch.tensor([pivot, 2], dtype=torch.int32).to(lazy), a).cpu()


def envelope(x):
    """Of a function that oscillates: near a zero, an error counts beside this."""
    return (1 + abs(x)) ** -0.5


def scaled(function, order, sign):
    return lambda x: function(order, x) * mpmath.exp(sign * abs(x))


def lower_gamma(a, x):
    return mpmath.gammainc(a, 0, x, regularized=True)


def upper_gamma(a, x):
    return mpmath.gammainc(a, x, regularized=True)


POSITIVE = [1e-20, 1e-3, 0.4, 1, 1.9, 2, 2.1, 3.7, 7.9, 8.1, 20, 80]
BOTH = [0, *POSITIVE, *(-x for x in POSITIVE)]
OFF_POLES = [*POSITIVE[1:], -0.3, -2.25, -30.75]
SHAPES = [0.01, 0.5, 1, 3, 9.5, 60, 2000, 30000]
AROUND_SHAPES = [(a, a + k * a**0.5) for a in SHAPES for k in (-4, -0.9, -0.05, 0, 1, 4) if a + k * a**0.5 > 0]
# Each has its exact form, its arguments, and the least magnitude that an error is measured against.
SPECIAL = {
    "bessel_j0": (mpmath.j0, [*BOTH, 3000], envelope),
    "bessel_j1": (mpmath.j1, [*BOTH, 3000], envelope),
    "bessel_y0": (lambda x: mpmath.bessely(0, x), POSITIVE, envelope),
    "bessel_y1": (lambda x: mpmath.bessely(1, x), POSITIVE, envelope),
    "i0": (scaled(mpmath.besseli, 0, 0), [*BOTH, 90], None),
    "i1e": (scaled(mpmath.besseli, 1, -1), [*BOTH, 1e9], None),
    "modified_bessel_k0": (scaled(mpmath.besselk, 0, 0), POSITIVE, None),
    "scaled_modified_bessel_k1": (scaled(mpmath.besselk, 1, 1), [*POSITIVE, 1e9], None),
    "airy_ai": (mpmath.airyai, [x for x in BOTH if abs(x) < 9], lambda x: envelope(x) * (x < 0)),
    "erfcx": (lambda x: mpmath.erfc(x) * mpmath.exp(x * x), [*POSITIVE, 2.4, 1e9, -3], None),
    "log_ndtr": (
        lambda x: mpmath.log1p(-mpmath.ncdf(-x)) if x > 0 else mpmath.log(mpmath.ncdf(x)),
        [-1e9, -40, -2, 0, 1, 5],
        None,
    ),
    "ndtri": (lambda p: mpmath.sqrt(2) * mpmath.erfinv(2 * p - 1), [1e-30, 1e-6, 0.02, 0.03, 0.4, 0.9, 0.9999], None),
    "gammaln": (lambda x: mpmath.log(abs(mpmath.gamma(x))), OFF_POLES, lambda x: 1),
    "zeta": (mpmath.zeta, [(s, q) for s in (2, 3, 9) for q in OFF_POLES] + [(1.01, 2), (2.5, 1e6), (300, 1)], None),
    "gammainc": (lower_gamma, AROUND_SHAPES, None),
    "gammaincc": (upper_gamma, AROUND_SHAPES, lambda a, x: a < 1),
    "chebyshev_polynomial_u": (
        lambda x, n: mpmath.chebyu(n, x),
        [(x, n) for x in (-1, -0.7, 0.2, 1, 1.1) for n in (0, 5, 20, 21)],
        lambda *_: 1,
    ),
}


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.float32),
        *(pytest.param(*it, marks=pytest.mark.slow) for it in [("cpu", torch.float64), ("vulkan", torch.float32)]),
    ],
    indirect=["device"],
    ids=str,
)
@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_are_accurate_to_a_few_roundings(name, dtype, lazy, grown):
    exact, arguments, least = SPECIAL[name]
    rows = torch.tensor(arguments, dtype=dtype).reshape(len(arguments), -1)
    got = getattr(special, name)(*(column.to(lazy) for column in rows.T)).tolist()
    with mpmath.workdps(60):
        for row, ours in zip(rows.tolist(), got, strict=True):
            expected = exact(*map(mpmath.mpf, row))
            scale = max(abs(expected), least(*row) if least else 0)
            assert abs(ours - expected) <= 64 * torch.finfo(dtype).eps * scale, (
                row,
                ours,
                float(abs(ours - expected) / scale),
            )
    assert grown["fallbacks"] == {}
