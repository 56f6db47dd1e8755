"""`donate_argnums` and `donate_argnames` of `pumice.jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pumice

WIDTH = 128
RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(0, WIDTH, 16, np.int32)
TARGETS = RANDOM.standard_normal((16, WIDTH), np.float32)


def loss_of(parameters, tokens):
    x = parameters["embedding"][tokens]
    for w, b in parameters["layers"]:
        x = jnp.tanh(x @ w + b)
    return jnp.mean((x - TARGETS) ** 2)


def training_step(parameters, moments, tokens):
    loss, gradients = jax.value_and_grad(loss_of)(parameters, tokens)
    moments = jax.tree.map(lambda m, g: 0.9 * m + g, moments, gradients)
    return jax.tree.map(lambda p, m: p - 0.5 * m, parameters, moments), moments, loss


def first_state():
    def matrix():
        return RANDOM.standard_normal((WIDTH, WIDTH), np.float32) / 8

    parameters = {"embedding": matrix(), "layers": [(matrix(), matrix()[0]) for _ in range(4)]}
    return parameters, jax.tree.map(np.zeros_like, parameters)


@pytest.mark.devices("cpu", "vulkan")
def test_a_training_step_updates_its_parameters_in_place(device):
    device, expected = pumice.get_device(device, cache=False), first_state()
    state = jax.tree.map(lambda x: pumice.asarray(x, device), expected)
    state_bytes = device.memory_stats()["live_bytes"]
    step, plain = pumice.jax.jit(training_step, device, donate_argnums=(0, 1)), jax.jit(training_step)

    def addresses():
        is_on_cpu = device.info["type"] == "cpu"
        return is_on_cpu and [np.asarray(leaf, copy=False).ctypes.data for leaf in jax.tree.leaves(state)]

    before = addresses()
    for _ in range(3):
        given = jax.tree.leaves(state)
        *state, loss = step(*state, TOKENS)
        *expected, expected_loss = plain(*expected, TOKENS)
        assert float(loss) == pytest.approx(float(expected_loss), rel=1e-5)
        assert all(leaf.is_donated for leaf in given)
    assert addresses() == before
    for ours, theirs in zip(jax.tree.leaves(state), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    stats = step.models[0].stats()
    assert device.memory_stats()["peak_bytes"] < state_bytes + stats["weight_bytes"] + stats["arena_bytes"] + 8192
    assert stats["arena_bytes"] < 0.6 * state_bytes


@pytest.mark.parametrize("options", [{"donate_argnums": 1}, {"donate_argnums": [-1]}, {"donate_argnames": "y"}])
def test_arguments_are_donated_by_position_or_by_name(options):
    add = pumice.jax.jit(lambda x, y: x + y[0] + y[1], "cpu", **options)
    x, y = (pumice.asarray(np.ones(3, np.float32), "cpu") for _ in range(2))
    own = jnp.ones(3)
    assert add(x, (y, own)).numpy().tolist() == [3, 3, 3]
    assert (x.is_donated, y.is_donated, own.tolist()) == (False, True, [1, 1, 1])
    with pytest.raises(pumice.InputError, match="donated"):
        add(x, (y, own))


def test_a_static_argument_cannot_be_donated():
    with pytest.raises(pumice.InputError, match="both static and donated"):
        pumice.jax.jit(lambda x, n: x * n, "cpu", static_argnums=1, donate_argnames="n")
