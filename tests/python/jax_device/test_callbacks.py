"""Calls back to Python, both on JAX's device and under pumice.jax.jit."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import pumice
import pumice.jax

pytestmark = pytest.mark.devices("cpu", "vulkan")

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(params=["device", "jit"])
def jit(request, device, jax_device):
    return jax.jit if request.param == "device" else pumice.jax.jit(device=device)


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def test_a_pure_callback_takes_and_gives_any_tensors(jit):
    def on_host(x, z, flags, nothing):
        return {"x": np.exp(x), "z": np.conj(z), "flags": ~np.asarray(flags), "nothing": nothing}

    def function(x):
        given = {"x": x / 4, "z": x * 1j, "flags": x > 2, "nothing": x[:0].astype(jnp.bfloat16)}
        got = jax.pure_callback(on_host, jax.tree.map(like, given), **given)
        return got["x"] @ x.T, got["z"].imag, got["flags"].sum(), got["nothing"]

    expected = np.exp(X / 4) @ X.T, -X, 3, np.zeros((0, 3))
    for ours, theirs in zip(jit(function)(X), expected, strict=True):
        np.testing.assert_allclose(np.asarray(ours).astype(float), theirs, 1e-5)


def test_a_callback_of_constants_runs_in_each_call_and_never_in_compiling(jit):
    calls = []

    def count():
        calls.append(None)
        return np.int32(len(calls))

    def function():
        return lax.fori_loop(0, 10, lambda _, total: total + io_callback(count, like(np.int32(0))), 0)

    compiled = jit(function)
    assert [int(compiled()), int(compiled())] == [55, 155]


@pytest.mark.parametrize("ordered", [False, True])
def test_effects_happen_once_and_in_order(jit, ordered):
    log = []

    def note(label, value):
        jax.debug.callback(lambda value: log.append((label, int(value))), value, ordered=ordered)
        return value

    def function(n):
        note("start", 1)
        note("start", 1)
        lax.scan(lambda total, x: (note("unrolled", total + x), None), 0, jnp.arange(3))
        lax.while_loop(lambda i: note("condition", i) < n - 1, lambda i: i + 1, 0)
        choices = [lambda i: note("zero", i), lambda i: i, lambda i: jax.jit(note, static_argnums=0)("called", i)]
        lax.fori_loop(0, n, lambda i, _: lax.switch(i, choices, i), 0)
        note("end", n)

    compiled = jit(function)
    for _ in range(2):
        log.clear()
        assert compiled(3) is None
        jax.effects_barrier()
        assert log == [
            *(("start", 1), ("start", 1), ("unrolled", 0), ("unrolled", 1), ("unrolled", 3)),
            *(("condition", 0), ("condition", 1), ("condition", 2), ("zero", 0), ("called", 2), ("end", 3)),
        ]


def test_printing_works_under_transformations(jit, capsys):
    def function(x):
        jax.debug.print("{} {key}", x, key=x.astype(jnp.int32), ordered=True)
        return x * x

    np.testing.assert_array_equal(jit(jax.vmap(jax.grad(function)))(X[1]), 2 * X[1])
    assert capsys.readouterr().out == "3.0 3\n4.0 4\n5.0 5\n"


def test_a_callback_may_use_the_device_itself(jit, device, jax_device):
    inner = jit(lambda x: jax.pure_callback(np.negative, like(x), x))

    def on_host(x):
        return np.asarray(inner(np.asarray(x))) + np.asarray(jax.device_put(x, jax_device) * 3)

    np.testing.assert_array_equal(jit(lambda x: jax.pure_callback(on_host, like(x), x + 1))(X), 2 * (X + 1))


def test_an_exception_ends_only_that_call(jit):
    def positive(x):
        if x < 0:
            raise ArithmeticError("below zero")
        return x

    compiled = jit(lambda x: jax.pure_callback(positive, like(x), x) + 1)
    jax_error = (jax.errors.JaxRuntimeError, ValueError)  # the second on its fast path, as on its CPU
    for _ in range(2):
        assert int(compiled(1)) == 2
        with pytest.raises(jax_error if jit is jax.jit else ArithmeticError, match="below zero"):
            compiled(-1)
    with pytest.raises(RuntimeError, match="Incorrect output shape"):
        jit(lambda x: jax.pure_callback(np.ravel, like(x), x))(X)


def test_a_callback_lives_as_long_as_its_program(jit):
    class Double:
        def __call__(self, x):
            return np.asarray(x) * 2

    double = Double()
    alive, compiled = weakref.ref(double), jit(lambda x, double=double: jax.pure_callback(double, like(x), x))
    del double
    for _ in range(3):
        np.testing.assert_array_equal(compiled(X), X * 2)
        gc.collect()
    del compiled
    jax.clear_caches()
    gc.collect()
    assert alive() is None


def test_equinox_reports_its_own_error(jax_device):
    equinox = pytest.importorskip("equinox")
    checked = equinox.filter_jit(lambda x: equinox.error_if(x, x.sum() > 20, "too much") * 2)
    np.testing.assert_array_equal(checked(jnp.asarray(X)), X * 2)
    with pytest.raises(equinox.EquinoxRuntimeError, match="too much"):
        checked(jnp.asarray(X * 2))


def test_a_callback_cannot_leave_the_process(device, tmp_path):
    compiled = pumice.jax.jit(lambda x: jax.pure_callback(np.sin, like(x), x), device)
    compiled(X)
    for model in (compiled, compiled.models[0]):
        with pytest.raises(pumice.UnsupportedError, match="calls back"):
            model.save(tmp_path / "model.pumice")
