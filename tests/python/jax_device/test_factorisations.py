"""JAX's linear algebra and its gradients against JAX's CPU, which is LAPACK."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as jsl
import numpy as np
import pytest
from jax import export, lax

import pumice
import pumice.jax

la = jnp.linalg


@pytest.fixture(autouse=True)
def on_jaxs_cpu():
    """Another test may have made Pumice the default."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def random(dtype, *shape):
    real, imaginary = np.random.default_rng(len(shape) + shape[-1]).standard_normal((2, *shape))
    return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)


def adjoint(a):
    return a.conj().mT


def positive(a):
    return a @ adjoint(a) + jnp.eye(a.shape[-2], dtype=a.dtype)


def magnitudes(results):
    """Of factors that are only defined up to a phase."""
    return [abs(result) for result in results]


def gradient_of(function):
    def loss(a):
        results = jax.tree.leaves(function(a))
        return sum((x.real * jnp.cos(jnp.arange(x.size, dtype=x.real.dtype)).reshape(x.shape)).sum() for x in results)

    return jax.grad(loss)


SQUARE, TALL, WIDE = (2, 5, 5), (2, 6, 4), (3, 5)
DIFFERENTIABLE = {
    "qr": (la.qr, TALL),
    "eigh": (lambda a: magnitudes(la.eigh(a)), SQUARE),
    "svd": (lambda a: magnitudes(la.svd(a, full_matrices=False)), TALL),
    "lstsq": (lambda a: la.lstsq(a[0], a[1, :, :2])[:2], TALL),
    "solve": (lambda a: la.solve(a[0], a[1]), SQUARE),
    "inv": (la.inv, SQUARE),
    "det": (lambda a: (la.det(a), la.slogdet(a)), SQUARE),
    "pinv": (la.pinv, WIDE),
    "norm": (lambda a: (la.norm(a, 2), la.norm(a, "nuc"), la.cond(a)), WIDE),
    "cholesky": (lambda a: jsl.cho_solve((la.cholesky(positive(a)), True), a), SQUARE),
}
CASES = {
    **DIFFERENTIABLE,
    **{f"{name}_gradient": (gradient_of(function), shape) for name, (function, shape) in DIFFERENTIABLE.items()},
    "complete_qr": (lambda a: (la.qr(a, "complete"), la.qr(a.mT), la.qr(a, "raw")), TALL),
    "pivoted_qr": (lambda a: jsl.qr(a, pivoting=True), TALL),
    "reflectors": (
        lambda a: [
            lax.linalg.ormqr(la.qr(a, "raw")[0].mT, la.qr(a, "raw")[1], a, left=s, transpose=t)
            for s in (True, False)
            for t in (True, False)
        ],
        SQUARE,
    ),
    "upper_eigh": (lambda a: la.eigh(a, "U", symmetrize_input=False)[0], SQUARE),
    "lu": (lambda a: (lax.linalg.lu(a), lax.linalg.lu(a.mT)), TALL),
    "matrix_rank": (lambda a: la.matrix_rank(a[..., :2] @ adjoint(a[..., :2])), TALL),
    "orthogonal": (lambda a: a @ jax.nn.initializers.orthogonal()(jax.random.key(0), (5, 3), a.dtype), WIDE),
    "hessenberg": (lambda a: jsl.hessenberg(a, calc_q=True), SQUARE),
    "tridiagonal": (lambda a: [lax.linalg.tridiagonal(a, lower=lower) for lower in (True, False)], SQUARE),
    "tridiagonal_solve": (
        lambda a: lax.linalg.tridiagonal_solve(a[..., 0].at[:, 0].set(0), a[..., 1], a[..., 2].at[:, -1].set(0), a),
        TALL,
    ),
    "triangular": (lambda a: [jsl.solve_triangular(positive(a), a, trans) for trans in "NTC"], SQUARE),
    "eig": (lambda a: [abs(x).sum((-1, -2)[: x.ndim - 1]) for x in la.eig(a)], SQUARE),
    "roots": (lambda a: jnp.poly(jnp.roots(a[0], strip_zeros=False)).astype(a.dtype), WIDE),
    "sqrtm": (lambda a: jsl.sqrtm(a[0] + 4 * jnp.eye(5, dtype=a.dtype)), SQUARE),
    "expm": (jsl.expm, SQUARE),
    "polar": (lambda a: jsl.polar(a, method="svd"), WIDE),
    "empty": (
        lambda a: (
            [f(a[:0]) for f in (la.qr, la.svd, la.eigh, la.inv)]
            + [f(a[:, :0, :0]) for f in (la.qr, la.svd, la.eigh, la.det)]
        ),
        SQUARE,
    ),
}
USUAL = {("cpu", name, "float32") for name in ("qr", "eigh", "lstsq", "det_gradient", "orthogonal")} | {
    ("cpu", "svd", "complex64")
}


def assert_close(got, expected):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        tolerance = 400 * np.finfo(theirs.dtype).eps if theirs.dtype.kind in "fc" else 0
        np.testing.assert_allclose(np.asarray(ours), theirs, rtol=0, atol=tolerance * np.abs(theirs).max(initial=1))


@pytest.mark.parametrize(
    ("device", "name", "dtype"),
    [
        pytest.param(device, name, dtype, marks=() if (device, name, dtype) in USUAL else pytest.mark.slow)
        for name in CASES
        for device, dtype in [("cpu", "float32"), ("cpu", "complex64"), ("cpu", "float64"), ("vulkan", "float32")]
    ],
    indirect=["device"],
)
def test_jit_matches_jax(device, name, dtype):
    function, shape = CASES[name]
    with jax.enable_x64(dtype == "float64"):
        a = random(dtype, *shape)
        assert_close(pumice.jax.jit(function, device)(a), jax.jit(function)(a))


@pytest.mark.slow
@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", CASES)
def test_jaxs_own_jit_runs_them_on_the_device(jax_device, name):
    function, shape = CASES[name]
    a = random("float32", *shape)
    with jax.default_device(jax_device):
        got = jax.jit(function)(a)
    assert {x.device for x in jax.tree.leaves(got)} == {jax_device}
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(got, jax.jit(function)(a))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("name", [name for name in CASES if not name.endswith("gradient")])
def test_text_that_was_lowered_for_the_cpu_runs(name, dtype):
    function, shape = CASES[name]
    a = random(dtype, *shape)

    def on_parts(real, imaginary):
        results = jax.tree.leaves(function(lax.complex(real, imaginary) if dtype == "complex64" else real))
        return [part for x in results for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]

    compiled, parts = jax.jit(on_parts, keep_unused=True), (a.real.copy(), a.imag.copy())
    text = compiled.lower(*parts).as_text()
    assert_close(list(pumice.load(text.encode(), "cpu").run(*parts).values()), compiled(*parts))


@pytest.mark.slow
def test_one_export_serves_every_size():
    def function(a):
        return *la.qr(a), la.eigvalsh(a), la.svdvals(a), la.inv(a), abs(la.eigvals(a)).sum(-1)

    spec = jax.ShapeDtypeStruct(export.symbolic_shape("batch, n, n"), np.float32)
    model = pumice.load(export.export(jax.jit(function), platforms=["cpu"])(spec).mlir_module().encode(), "cpu")
    for a in (random("float32", 2, 5, 5), random("float32", 1, 1, 1), random("float32", 3, 8, 8)):
        assert_close(model(a), function(a))
    assert model.stats()["specializations"] == 1


def hard_matrices(order):
    """Symmetric ones: random, with a spectrum that falls through the whole precision, of low rank, and clustered."""
    a = random("float64", order, order)
    q = np.linalg.qr(a)[0]
    spectra = [np.logspace(0, -9, order), np.arange(order) < order // 8, np.where(np.arange(order) % 2, 1, -1)]
    hilbert = 1 / (1 + np.add.outer(np.arange(order), np.arange(order)))
    return np.stack([a + a.T, *(q * spectrum @ q.T for spectrum in spectra), hilbert, np.ones_like(a)]).astype("f")


def errors_of(a, left, values, right):
    """The greatest over the batch: of the product, and of the orthogonality on each side."""
    left, values, right = (np.asarray(x, np.float64) for x in (left, values, right))
    norms = [np.linalg.norm(x, 2, (1, 2)) for x in (a, left * values[:, None] @ right - a)]
    squares = [np.linalg.norm(x @ x.mT - np.eye(len(a[0])), 2, (1, 2)).max() for x in (left, right)]
    return np.array([(norms[1] / norms[0]).max(), *squares])


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [la.svd, lambda a: (la.eigh(a)[1], la.eigh(a)[0], la.eigh(a)[1].mT)], ids=["svd", "eigh"]
)
def test_errors_are_within_a_small_factor_of_lapacks(function):
    a = hard_matrices(128)
    ours, theirs = (errors_of(a, *compiled(a)) for compiled in (pumice.jax.jit(function, "cpu"), jax.jit(function)))
    assert (ours < 3 * theirs).all(), ours / theirs
