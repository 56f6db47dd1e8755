"""Programs that jax.export lowers for symbolic shapes: each compiles once, saves as a module, and matches JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import pumice
from jax_cases import convolve, floats, gradient_of, max_pool

W, FILTER, TABLE = floats(4, 4), floats(3, 3, 4, 4) / 4, floats(9, 4)


def attention(q, k, v):
    scores = jnp.einsum("bhqd,bhkd->bhqk", q, k) / 2
    mask = jnp.tril(jnp.ones(scores.shape[-2:], bool))
    return jnp.einsum("bhqk,bhkd->bhqd", jax.nn.softmax(jnp.where(mask, scores, -1e9)), v)


def convolutional(x):
    x = max_pool(jax.nn.relu(convolve(x, FILTER, (2, 2))))
    return convolve(x, FILTER).mean((1, 2)) @ W


def recurrent(xs):
    def step(state, x):
        state = jnp.tanh(state @ W + x)
        return state, state * jnp.ones(state.shape)

    return lax.scan(step, jnp.zeros(xs.shape[1:]), xs)


def index_of(x):
    return (x.ravel()[0] * 3).astype(np.int32)


# A function, and the shape of each argument.
CASES = {
    "mlp": (lambda x, y: jax.nn.log_softmax(jax.nn.gelu(x @ W) @ W + y), "b, 4", "b, 4"),
    "mlp_gradient": (gradient_of(lambda w, x: jnp.tanh(x @ w).mean(0)), "4, 4", "b, 4"),
    "convolutional": (convolutional, "b, n, m, 4"),
    "pool_gradient": (gradient_of(max_pool), "b, 5, 6, 4"),
    "transposed_convolution": (lambda x: lax.conv_transpose(x, FILTER, (2, 2), "SAME"), "b, n, 3, 4"),
    "attention": (attention, "b, 2, n, 4", "b, 2, m, 4", "b, 2, m, 4"),
    "running_totals": (lambda x: (x.cumsum(0), lax.cummax(x, 1, reverse=True), x.cumprod(1)), "n, m"),
    "spanning_window": (lambda x: lax.reduce_window(x, 0.0, lax.add, (1, *x.shape[1:]), (1, 1, 1), "VALID"), "b, n, m"),
    "reductions": (lambda x: (x.argmax(1), x.var(0), (x > 0).any(1), x[1:].sum(0), x[1:].T @ x[1:]), "n, m"),
    "sort": (lambda x: (jnp.sort(x), jnp.argsort(x, 0, descending=True)), "n, m"),
    "top_k": (lambda x: (*lax.top_k(x, 2), *lax.top_k(x, x.shape[0]), *lax.approx_max_k(x, x.shape[0])), "n, n + 2"),
    "reshape": (lambda x: (x.reshape(-1, 2), x.reshape(2, -1).T, jnp.tile(x, (2, 1)), x.repeat(3, 0)), "2 * n, m"),
    "pad": (lambda x: (jnp.pad(x, ((1, x.shape[1]), (0, 2))), lax.pad(x, 1.0, ((-1, 2, 0), (0, 0, 1)))), "n, m"),
    "slices": (lambda x: (x[1:], x[::2, -1], x[::-1], x[: x.shape[0] // 2], jnp.roll(x, 2, 0)), "n, m"),
    "concatenate": (
        lambda x, y: jnp.concatenate([x, y]) * jnp.arange(x.shape[0] + y.shape[0])[:, None],
        "n, 4",
        "m, 4",
    ),
    "gather": (lambda x: (jnp.asarray(TABLE)[x.argmin(1) % 9], x[jnp.arange(3) % x.shape[0]]), "n, m"),
    "take_along_axis": (lambda x: jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1), "n, m"),
    "scatter": (lambda x: (x.at[x.argmax(0)].add(1.0), x.at[:, 0].set(x[:, -1])), "n, m"),
    "dynamic_slice": (lambda x: lax.dynamic_slice(x, (index_of(x), 1), (x.shape[0] - 1, x.shape[1])), "n + 1, m"),
    "dynamic_update_slice": (lambda x, y: lax.dynamic_update_slice(x, y, (index_of(x), 0)), "n + m, 4", "n, 4"),
    "scan": (recurrent, "n, b, 4"),
    "control_flow": (
        lambda x: lax.cond(x.sum() > 0, lambda: lax.fori_loop(0, x.shape[0], lambda i, y: y + i, x), lambda: x * 0),
        "n, m",
    ),
    "random": (lambda x: jax.random.bits(jax.random.key(1), x.shape), "n, m"),
    "bit_generator": (lambda x: lax.rng_bit_generator(jnp.arange(4, dtype=np.uint32), x.shape), "n, m"),
    "sizes_as_numbers": (lambda x: (x / x.size, jnp.int32(x.shape[0] % 3), jnp.eye(x.shape[0]) @ x), "n, m"),
}
SIZES = [{"b": 3, "n": 5, "m": 8}, {"b": 1, "n": 1, "m": 1}, {"b": 2, "n": 12, "m": 3}]


def exported(function, *shapes):
    scope = export.SymbolicScope()
    specs = [jax.ShapeDtypeStruct(export.symbolic_shape(shape, scope=scope), np.float32) for shape in shapes]
    return export.export(jax.jit(function))(*specs).mlir_module().encode()


def assert_matches(models, function, shapes, sizes):
    arguments = [floats(*eval(f"[{shape}]", dict(sizes))) for shape in shapes]
    expected = jax.tree.leaves(jax.jit(function)(*arguments))
    for model in models:
        for ours, theirs in zip(model.run(*arguments).values(), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4, err_msg=str(sizes), strict=True)


USUAL = ("mlp", "convolutional", "attention", "running_totals", "top_k", "reshape", "scan")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in USUAL else pytest.mark.slow) for name in CASES]
)
def test_one_compilation_and_one_module_serve_every_size(name, tmp_path):
    function, *shapes = CASES[name]
    model = pumice.load(exported(function, *shapes), "cpu")
    model.save(tmp_path / "m.pumice")
    for sizes in SIZES:
        assert_matches([model, pumice.load(tmp_path / "m.pumice", "cpu")], function, shapes, sizes)
    assert model.stats()["specializations"] == 1
    assert name != "attention" or "= attention" in model._dump()


@pytest.mark.slow
@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("name", CASES)
def test_a_gpu_serves_every_size(device, name):
    function, *shapes = CASES[name]
    model = pumice.load(exported(function, *shapes), device)
    for sizes in SIZES[:2]:
        assert_matches([model], function, shapes, sizes)


def test_an_operator_that_needs_its_sizes_is_compiled_for_each(tmp_path):
    model = pumice.load(exported(lax.cumlogsumexp, "n"), "cpu")
    for sizes in SIZES:
        assert_matches([model], lax.cumlogsumexp, ["n"], sizes)
    assert model.stats()["specializations"] == len(SIZES)
    with pytest.raises(pumice.UnsupportedError, match="cannot be saved with open sizes"):
        model.save(tmp_path / "m.pumice")


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((4, 3), r"dimension size args\[1\].shape\[0\] \(= 3\) and the specification 'n' \(= 2\)"),
        ((5, 2), "Division had remainder 1"),
        ((0, 0), "Expected value >= 1"),
    ],
)
def test_sizes_that_break_the_specification_are_refused(sizes, message):
    model = pumice.load(exported(lambda x, y: x[::2] + y, "2 * n", "n"), "cpu")
    with pytest.raises(pumice.InputError, match=message):
        model(*map(floats, sizes))
