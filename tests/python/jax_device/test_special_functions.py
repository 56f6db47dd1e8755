"""The special and complex functions of JAX, and CHLO's further operators, against JAX's CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import pumice
import pumice.jax

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(0.1, 0.9, (3, 7)).astype("f")
Z = (RANDOM.normal(size=(3, 7)) + 1j * RANDOM.normal(size=(3, 7))).astype("F")
# On each axis, which is where the cuts are, and far out.
ON_CUTS = np.array(
    [sign * size for size in (0.5, 2, 30) for sign in (1, -1)] + [complex(0, size) for size in (0.5, -0.5, 2, -2, 30)],
    "F",
)
FAR = np.array([1e30 + 1e30j, -1e30 + 1j, 1 - 1e30j, 1e-30 - 1e-30j], "F")
INVERSES = [jnp.arcsin, jnp.arccos, jnp.arctan, jnp.arcsinh, jnp.arccosh, jnp.arctanh, jnp.log, jnp.log1p, jnp.sqrt]


@pytest.fixture(autouse=True)
def on_jaxs_cpu():
    """Another test may have made Pumice the default."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def assert_close(got, expected):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(np.asarray(ours), theirs, *[2e-5 * (theirs.dtype.kind in "fc")] * 2)


CASES = {
    "inverses": (lambda z: [function(z) for function in INVERSES], np.concatenate([Z[0], ON_CUTS, FAR])),
    "hyperbolic": (lambda z: [function(z) for function in (jnp.sinh, jnp.cosh, jnp.tan, lax.logistic, lax.rsqrt)], Z),
    "pairs": (lambda z: [lax.atan2(z, z[::-1] * 2), z ** z[::-1], jnp.clip(z.real, 0, 1), jnp.maximum(z, z[::-1])], Z),
    "running": (
        lambda z: [
            jnp.cumprod(z, 1),
            lax.cumprod(z, 1, reverse=True),
            lax.cumlogsumexp(z, 1),
            lax.cumlogsumexp(z.real, 0),
        ],
        Z,
    ),
    "bessel": (lambda x: [special.i0(x), special.i0e(x), special.i1(x), special.i1e(x)], X * 40 - 20),
    "zeta": (
        lambda x: [special.zeta(x + 1, x * 9), special.polygamma(jnp.arange(7), x * 5), special.erfc(x * 9 - 3)],
        X,
    ),
    "gamma": (
        lambda x: [special.gammainc(x * 9, x[::-1] * 9), special.betainc(x * 3, x[::-1], x), special.ndtri(x)],
        X,
    ),
    "high_products": (
        lambda n: [lax.mulhi(x, x[::-1]) for x in (n, n.astype("uint32"), n.astype("int8"), n.astype("uint16"))],
        RANDOM.integers(-(2**31), 2**31, 40, "int32"),
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=() if it in ("running", "bessel") else pytest.mark.slow) for it in CASES]
)
@pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow))
def test_functions_match_jax(device, name):
    function, argument = CASES[name]
    assert_close(pumice.jax.jit(function, device)(argument), jax.jit(function)(argument))


@pytest.mark.slow
def test_a_running_total_of_any_kind_needs_no_square_of_its_length():
    x = RANDOM.normal(size=100_000).astype("f")
    assert_close(pumice.jax.jit(lax.cumlogsumexp, "cpu")(x), np.logaddexp.accumulate(x, dtype="d").astype("f"))


def test_ragged_products_that_were_lowered_for_a_tpu():
    def function(x, weights, sizes):
        y, pull_back = jax.vjp(lambda x, weights: lax.ragged_dot(x, weights, sizes), x, weights)
        return y, *pull_back(y), jax.vmap(lax.ragged_dot)(*(jnp.stack([it, it[::-1]]) for it in (x, weights, sizes)))

    arguments = X.T.copy(), RANDOM.normal(size=(4, 3, 2)).astype("f"), np.array([2, 0, 1, 3], "i")
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    assert "chlo.ragged_dot" in text
    assert_close(pumice.load(text.encode(), "cpu")(*arguments), function(*arguments))
