"""pumice.jax.jit, and through it the StableHLO reader, against JAX itself."""

import collections
import functools
import gc
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import pumice
import pumice.jax
from jax_cases import CASES, RANDOM, TIES, X, Y, floats, integers, transformer, transformer_loss, transformer_parameters

EVERY_DEVICE = ("cpu", "vulkan", "swiftshader", "opencl")
# A software GPU takes half a minute to compile the kernels of each of these.
SLOW_TO_COMPILE = ("philox", "complex", "pool_gradients")


def assert_close(got, expected, tolerance=2e-5):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for index, (ours, theirs) in enumerate(zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True)):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"result {index}"
        if tolerance and theirs.dtype.kind in "fc":
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"result {index}")
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=f"result {index}")


def sampled(cases):
    """Every case on the CPU and on one other device in turn, and on the rest with --all."""
    for name in cases:
        usual = ("cpu",) if name in SLOW_TO_COMPILE else ("cpu", EVERY_DEVICE[1 + zlib.crc32(name.encode()) % 3])
        for device in EVERY_DEVICE:
            yield pytest.param(device, name, marks=() if device in usual else pytest.mark.slow, id=f"{name}-{device}")


@pytest.mark.parametrize(("device", "name"), sampled(CASES), indirect=["device"])
def test_operators_match_jax(device, name):
    function, *arguments = CASES[name]
    assert_close(pumice.jax.jit(function, device)(*arguments), jax.jit(function)(*arguments))


@pytest.mark.parametrize(("device", "name"), sampled(RANDOM), indirect=["device"])
def test_random_bits_are_exact(device, name):
    function, *arguments = RANDOM[name]
    assert_close(pumice.jax.jit(function, device)(*arguments), jax.jit(function)(*arguments), tolerance=0)


REAL = [name for name in CASES if "complex" not in name and "transforms" not in name]


@pytest.mark.parametrize("name", REAL)
def test_the_generic_syntax_gives_the_same_results(name):
    function, *arguments = CASES[name]
    module = jax.jit(function).trace(*arguments).lower(lowering_platforms=("pumice",)).compiler_ir().operation
    texts = [module.get_asm(print_generic_op_form=generic, enable_debug_info=generic) for generic in (False, True)]
    custom, generic = (list(pumice.load(text.encode(), "cpu").run(*arguments).values()) for text in texts)
    assert_close(generic, custom, tolerance=0)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_text_that_was_lowered_for_another_platform_runs(platform):
    def function(x, seed):
        return x.cumsum(1), jax.lax.top_k(x, 2)[1], jax.random.uniform(jax.random.key(seed), (5,)), jax.lax.erf(x)

    text = export.export(jax.jit(function), platforms=[platform])(X, 3).mlir_module()
    assert_close(tuple(pumice.load(text.encode(), "cpu").run(X, 3).values()), function(X, 3))


def test_an_export_with_symbolic_sizes_serves_each_size():
    def function(x):
        return jnp.pad(x.reshape(-1), (1, 2))[1:] * jnp.arange(x.size + 2) + x[-1].mean()

    spec = jax.ShapeDtypeStruct(export.symbolic_shape("2 * n, 3"), np.float32)
    model = pumice.load(export.export(jax.jit(function))(spec).mlir_module().encode(), "cpu")
    assert model.inputs[0].shape == (None, 3)
    for x in (floats(2, 3), floats(6, 3)):
        assert_close(model(x), function(x))
    with pytest.raises(pumice.InputError, match="polymorphic shapes"):
        model(floats(3, 3))


@pytest.mark.devices("cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in EVERY_DEVICE[1:]))
def test_a_transformer_and_its_gradient_match_jax(device):
    parameters, tokens = transformer_parameters(), integers(2, 10, low=0, high=30)
    forward = pumice.jax.jit(transformer, device)
    assert_close(forward(parameters, tokens), jax.jit(transformer)(parameters, tokens), 1e-4)
    assert forward.models[0]._dump().count("= attention") == 2
    gradient = jax.value_and_grad(transformer_loss)
    assert_close(pumice.jax.jit(gradient, device)(parameters, tokens), jax.jit(gradient)(parameters, tokens), 1e-4)


def by_einsum(q, k, v):
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2), v)


ATTENTIONS = {
    "einsum": by_einsum,
    "matmul": lambda q, k, v: jax.nn.softmax(q @ k.mT * 0.5 + jnp.triu(jnp.full((4, 4), -1e9), 1)) @ v,
    "keys_first": lambda q, k, v: jax.nn.softmax((k @ q.mT).mT) @ v,
    "library": jax.nn.dot_product_attention,
    "grouped": lambda q, k, v: jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2], is_causal=True),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_reaches_its_kernel(name):
    arguments = [floats(2, 5, 4, 8) for _ in range(3)]
    compiled = pumice.jax.jit(ATTENTIONS[name], "cpu")
    assert_close(compiled(*arguments), ATTENTIONS[name](*arguments))
    assert "= attention" in compiled.models[0]._dump()


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_attention_in_16_bits_reaches_its_kernel_though_its_scores_are_f32(dtype):
    arguments = [floats(2, 5, 4, 8).astype(dtype) for _ in range(3)]
    compiled = pumice.jax.jit(ATTENTIONS["grouped"], "cpu")
    exact = ATTENTIONS["grouped"](*(x.astype(np.float32) for x in arguments))
    assert_close(np.asarray(compiled(*arguments)).astype(np.float32), exact, 2 * float(jnp.finfo(dtype).eps))
    assert "= attention" in compiled.models[0]._dump()


def test_64_bit_types_follow_jax():
    def function(x):
        unary = (jax.lax.erfc, jax.lax.lgamma, jax.lax.digamma, lambda y: jax.lax.erf_inv(jnp.tanh(3 * y)))
        return [f(2 * x) for f in unary], x @ x.T, jnp.fft.rfft(x), jax.random.bits(jax.random.key(1), (3,))

    compiled, x = pumice.jax.jit(function, "cpu"), X.astype(np.float64) / 2
    assert compiled(x)[1].dtype == np.float32
    with jax.enable_x64():
        assert_close(compiled(x), function(x), 1e-10)


def test_bfloat16_goes_in_and_out():
    x = jnp.asarray(X, jnp.bfloat16)
    got = pumice.jax.jit(lambda x: jnp.tanh(x @ x.T / 8), "cpu")(x)
    assert got.dtype == jnp.bfloat16
    np.testing.assert_allclose(got.numpy().astype(np.float32), np.tanh(X @ X.T / 8), atol=2e-2)


def test_pytrees_keep_their_form():
    point = collections.namedtuple("Point", "x y")

    def function(pair, *, extra):
        return {"sum": point(pair.x + pair.y, None), "rest": [extra["a"] * 2, ()], "same": pair.x}

    arguments = (point(X, jnp.asarray(Y)),), {"extra": {"a": 3, "unused": TIES}}
    assert_close(
        pumice.jax.jit(function, "cpu")(*arguments[0], **arguments[1]), jax.jit(function)(*arguments[0], **arguments[1])
    )


def test_a_function_compiles_once_for_each_shape_and_static_value():
    compiled = pumice.jax.jit(
        lambda x, power, axis=0: (x**power).sum(axis), "cpu", static_argnums=1, static_argnames="axis"
    )
    calls = [
        ((X, 2), {}, 1),
        ((Y, 2), {}, 1),
        ((X, 3), {}, 2),
        ((X[:2], 3), {}, 3),
        ((X, 2, 1), {}, 4),
        ((Y, 2), {}, 4),
    ]
    for positions, keywords, count in [*calls, ((X,), {"power": 2}, 5)]:
        assert_close(compiled(*positions, **keywords), compiled.__wrapped__(*positions, **keywords))
        assert len(compiled.models) == count
    with pytest.raises(pumice.InputError, match="hashable"):
        compiled(X, [2])


def test_jit_is_a_decorator_with_options_or_without():
    @pumice.jax.jit(device="cpu", static_argnames="power")
    def raised(x, power):
        return x**power

    @functools.partial(pumice.jax.jit, device="cpu", static_argnums=1)
    def total(x, axis):
        return x.sum(axis)

    assert_close(total(raised(X, power=2), 1), (X**2).sum(1))
    assert_close(pumice.jax.jit(jnp.negative)(X), -X)
    assert raised.__name__ == "raised"


def test_complex_numbers_go_in_and_out():
    z = (X + 1j * Y).astype(np.complex64).T
    compiled = pumice.jax.jit(lambda z, scale: (z * scale, abs(z), z[0, 0]), "cpu")
    assert_close(compiled(z, 2j), (z * 2j, abs(z), z[0, 0]))


def test_numbers_are_weakly_typed():
    assert pumice.jax.jit(lambda x, scale: x * scale, "cpu")(X.astype(np.float16), 2.0).dtype == np.float16


def test_results_stay_on_the_device_and_feed_the_next_call(device):
    def step(state, rate):
        key, noise = jax.random.split(state["key"])
        return {"key": key, "x": state["x"] - rate * jax.random.uniform(noise, (4, 6))}

    compiled = pumice.jax.jit(step, device)
    ours = theirs = {"key": jax.random.key(0), "x": jnp.asarray(X)}
    for rate in (0.5, 0.25, 0.125):
        ours, theirs = compiled(ours, rate), step(theirs, rate)
    assert ours["x"].device == pumice.get_device(device)
    assert ours["key"] == theirs["key"]
    assert_close(ours["x"], theirs["x"])
    assert len(compiled.models) == 1


@pytest.mark.devices("vulkan")
def test_a_jax_array_is_uploaded_once_and_freed_with_its_original(device):
    compiled = pumice.jax.jit(jnp.sum, device)
    compiled(X).wait()
    gc.collect()
    before = compiled.device.memory_stats()["live_buffers"]
    weights = jnp.asarray(Y)
    for _ in range(3):
        assert_close(compiled(weights), Y.sum())
        assert compiled.device.memory_stats()["live_buffers"] == before + 1
    del weights
    assert compiled.device.memory_stats()["live_buffers"] == before


def test_a_compiled_function_can_be_transformed_further():
    compiled = pumice.jax.jit(lambda x: jnp.sin(x).sum(), "cpu")
    assert_close(pumice.jax.jit(jax.grad(compiled), "cpu")(X), np.cos(X))


def test_what_cannot_run_is_refused_by_name():
    with pytest.raises(pumice.UnsupportedError, match="@no_such_kernel"):
        pumice.jax.jit(jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct((), np.float32)), "cpu")(X)
    with pytest.raises(pumice.InputError, match=r"argument 0\['name'\] is a str"):
        pumice.jax.jit(lambda tree: tree["x"], "cpu")({"x": X, "name": "first"})


@pytest.mark.devices("cpu")
def test_a_function_is_traced_again_whenever_jax_would(device):
    weights = [1.0]

    def draw(key):
        return jax.random.uniform(key, (3,)) * weights[0]

    ours, key = pumice.jax.jit(draw, device), jax.random.PRNGKey(0)
    for is_partitionable in (True, False, True):
        with jax.threefry_partitionable(is_partitionable):
            assert_close(ours(key), draw(key))
    assert len(ours.models) == 2
    weights[0] = 2.0
    jax.clear_caches()
    assert_close(ours(key), draw(key))


@pytest.mark.devices("cpu")
def test_a_reference_from_outside_is_refused(device):
    total = jax.new_ref(jnp.zeros(2))
    with pytest.raises(pumice.UnsupportedError, match=r"jax\.Ref"):
        pumice.jax.jit(lambda x: x + total[...], device)(np.ones(2, np.float32))
