"""JAX functions that between them use every operator that the StableHLO reader lowers."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

_random = np.random.default_rng(0)


def floats(*shape):
    return _random.standard_normal(shape, np.float32)


def integers(*shape, low=-50, high=50, dtype=np.int32):
    return _random.integers(low, high, shape, dtype)


X, Y = floats(4, 6), floats(4, 6)
IMAGES = floats(2, 7, 6, 4)
EDGES = np.array([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 1e-4, 30, -30, np.inf, -np.inf, np.nan], np.float32)
TIES = np.array([[2, 5, 5, -1, 0, -0.0], [np.nan, 3, np.nan, -np.inf, 3, 7], [1, 1, 1, 1, 1, 1]], np.float32)
WORDS = np.array([0, 1, -1, 7, -8, 2**31 - 1, -(2**31), 123456789], np.int32)
SQUARES = floats(2, 5, 5)
LAYOUT = ("NHWC", "HWIO", "NHWC")


def convolve(x, w, strides=(1, 1), padding="SAME", layout=LAYOUT, **options):
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layout, **options)


def gradient_of(function, *numbers):
    return jax.grad(lambda *arguments: jnp.sum(jnp.sin(function(*arguments))), numbers or 0)


def max_pool(x):
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")


def recurrence(weights, inputs):
    def step(state, x):
        state = jnp.tanh(state @ weights + x)
        return state, state.sum()

    return lax.scan(step, jnp.zeros(weights.shape[0]), inputs)


def collatz(start):
    def step(state):
        number, count = state
        return lax.cond(number % 2 == 0, lambda: number // 2, lambda: 3 * number + 1), count + 1

    return lax.while_loop(lambda state: state[0] != 1, step, (start, 0))[1]


def samples(seed, algorithm):
    first, second = jax.random.split(jax.random.fold_in(jax.random.key(seed, impl=algorithm), 7))
    return (
        jax.random.bits(first, (3, 5)),
        jax.random.bits(second, (7,), jnp.uint8),
        jax.random.uniform(second, (2, 4)),
        jax.random.randint(first, (6,), 0, 1000),
        jax.random.bernoulli(first, 0.3, (9,)),
    )


def larger_magnitude(a, b):
    return lax.select(jnp.abs(a) > jnp.abs(b), a, b)


def complex_functions(x, y):
    z, w = lax.complex(x, y), lax.complex(y + 3, x)
    unary = (jnp.exp, jnp.log, jnp.sqrt, lax.rsqrt, jnp.sin, jnp.cos, jnp.tan, jnp.tanh, jnp.expm1, jnp.log1p, jnp.sign)
    return jnp.stack([z * w, z / w, z**w, jnp.conj(z) - w, *(function(z) for function in unary)]), jnp.abs(z), z == w


# Each is a function and its arguments. Floats must be close, and the rest equal.
CASES = {
    "arithmetic": (lambda x, y: (x + y, x * y - x / y, -x % y, jnp.maximum(x, y), jnp.abs(x) ** y, x**3), X, Y),
    "rounding": (
        lambda x: (jnp.floor(x), jnp.ceil(x), jnp.round(x), lax.round(x), jnp.sign(x), jnp.isfinite(x)),
        EDGES,
    ),
    "exponentials": (
        lambda x: [f(x) for f in (jnp.exp, jnp.expm1, jnp.log, jnp.log1p, lax.logistic, jnp.tanh, lax.rsqrt, jnp.cbrt)],
        EDGES,
    ),
    "trigonometry": (
        lambda x: (
            [f(x) for f in (jnp.sin, jnp.cos, jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctan, jnp.sinh, jnp.cosh)]
            + [jnp.arcsinh(x), jnp.arccosh(x), jnp.arctanh(x), jnp.arctan2(x, x[::-1])]
        ),
        X,
    ),
    "error_functions": (
        lambda x, p: (lax.erf(x), jnp.log(lax.erfc(x)), lax.erf_inv(p)),
        np.linspace(-3, 9, 49, dtype=np.float32),
        np.array([-1, -0.9999999, -0.99, -0.5, -1e-6, 0, 0.05, 0.11, 0.7, 0.92, 0.93, 0.9999, 1, 2], np.float32),
    ),
    "gamma_functions": (
        lambda x: (lax.lgamma(x), lax.digamma(x), special.polygamma(2, jnp.abs(x)), special.zeta(2.5, jnp.abs(x))),
        np.array([0.01, 0.5, 1, 2, 3.7, 50, 1e6, -0.5, -2.3], np.float32),
    ),
    "integer_division": (lambda a, b: (lax.div(a, b), lax.rem(a, b), a // b, a % b), WORDS, WORDS[::-1] % 5 - 1),
    "bits": (
        lambda a, n: (
            [shift(a, n) for shift in (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)],
            (lax.population_count(a), lax.clz(a), ~a & n | a ^ 5),
        ),
        WORDS,
        np.array([0, 1, 31, 32, 2, 5, 31, 40], np.int32),
    ),
    "bitcasts": (
        lambda x: (
            lax.bitcast_convert_type(x, jnp.int32),
            parts := lax.bitcast_convert_type(x, jnp.uint8),
            lax.bitcast_convert_type(parts[..., ::-1], jnp.uint32),
            lax.bitcast_convert_type(jnp.nextafter(x, 0.5), jnp.int32),
            lax.bitcast_convert_type(lax.reduce_precision(x**9, 5, 4), jnp.int32),
        ),
        X,
    ),
    "conversions": (
        lambda x: [x.astype(dtype) for dtype in (jnp.int32, jnp.int8, jnp.uint8, bool, jnp.float16)],
        EDGES,
    ),
    "booleans": (lambda a, b: (a & b, a > b, jnp.maximum(a, b), a.any(0), b.all(1), a.sum()), X > 0, Y > -1),
    "rearranging": (
        lambda x: (
            x.T.reshape(3, 8)[::2, 1:7:3],
            jnp.concatenate([x, x[::-1]]),
            jnp.tile(x, (2, 1, 2)),
            jnp.eye(4) @ x,
        ),
        X,
    ),
    "padding": (lambda x: (lax.pad(x, 9.0, [(1, -2, 1), (-1, 3, 2)]), jnp.pad(x, 2, "reflect")), X),
    "empty": (lambda x: (x[:0].sum(0), x[:, :0] @ x[:0], jnp.concatenate([x[:0], x]), jnp.sort(x[:0])), X),
    "dynamic_slices": (
        lambda x, i: (
            lax.dynamic_slice(x, (i[0], i[1]), (2, 3)),
            lax.dynamic_slice(x, (1, i[2]), (2, 3)),
            lax.dynamic_update_slice(x, -x[:2, :3], (i[0], i[2])),
            lax.dynamic_update_slice(x, -x[:2, :3], (1, 2)),
        ),
        X,
        np.array([1, 2, 99], np.int32),
    ),
    "gathers": (
        lambda x, i: (
            x[i % 2],
            x[:, i, :, i % 4],
            jnp.take(x, i - 3, 2, mode="fill"),
            jnp.take_along_axis(x[0, :3, :, 0], i, 1, mode="clip"),
            jax.vmap(lambda image, at: lax.dynamic_slice(image, (at[0], at[1], 0), (3, 2, 4)))(x, i[:2]),
        ),
        IMAGES,
        integers(3, 2, low=0, high=11),
    ),
    "scatters": (
        lambda x, i, y: (
            x.at[i].add(y),
            x.at[i].max(y),
            x.at[i].multiply(y),
            x.at[i].subtract(y),
            x.at[i[:2], 1:4].set(y[:2, :3]),
            x.at[i, i + 1].add(y[:, 0]),
            x.at[i].apply(jnp.cos),
            x.at[1::2].set(y[:2]),
            jax.vmap(lambda row, at: row.at[at].add(1))(x, i),
        ),
        X,
        np.array([2, 0, 2, 17], np.int32),
        Y,
    ),
    "gather_gradient": (gradient_of(lambda x, i: x[:, i, 1:4]), IMAGES, integers(5, low=0, high=7)),
    "contractions": (
        lambda a, b: (
            jnp.einsum("bhwc,bxwc->bxh", a, b),
            jnp.einsum("bhwc,bhwd->dbc", a, b),
            jnp.einsum("bhwc,c->hbw", a, b[0, 0, 0]),
            jnp.einsum("ij,ik->ijk", a[0, 0], b[0, 0]),
            jnp.vdot(a, b),
        ),
        IMAGES,
        floats(2, 7, 6, 4),
    ),
    "widening_contractions": (
        lambda a, x: (
            jnp.dot(a, a.T, preferred_element_type=jnp.int32),
            jnp.dot(x, x.T, preferred_element_type=jnp.float32),
        ),
        integers(3, 9, dtype=np.int8),
        X.astype(np.float16),
    ),
    "convolutions": (
        lambda x, w: (
            convolve(x, w, (2, 1), rhs_dilation=(1, 2)),
            convolve(x, w, padding=[(2, -1), (-1, 0)], lhs_dilation=(2, 3)),
            convolve(x, w[:, :, :2], feature_group_count=2),
            convolve(x, w, batch_group_count=2),
            convolve(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 1, 0), layout=("NCHW", "OIWH", "CWNH")),
            convolve(x[:, 0], w[0], (1,), layout=("NWC", "WIO", "NWC")),
        ),
        IMAGES,
        floats(3, 2, 4, 6),
    ),
    "integer_convolution": (
        lambda x, w: convolve(x, w, (2, 1), feature_group_count=2),
        integers(2, 5, 4, 4),
        integers(3, 2, 2, 6),
    ),
    "convolution_gradients": (
        gradient_of(lambda x, w, d: convolve(convolve(x, w, (2, 2)), d, feature_group_count=6), 0, 1, 2),
        IMAGES,
        floats(3, 3, 4, 6) / 6,
        floats(3, 3, 1, 6) / 3,
    ),
    "reductions": (
        lambda x: (x.sum((0, 2)), x.prod(1), x.min(), x.var(-1), lax.reduce(x, 0.5, lax.max, (3,))),
        IMAGES,
    ),
    "searches": (lambda x: (x.argmax(1), x.argmin(1), x.argmax(0), jnp.nanargmax(x, 1), (x > 2).argmax(1)), TIES),
    "any_reduction": (
        lambda x, a: (lax.reduce(x, 0.0, larger_magnitude, (1, 2)), jnp.bitwise_xor.reduce(a)),
        IMAGES,
        WORDS,
    ),
    "pools": (
        lambda x: (
            max_pool(x),
            lax.reduce_window(x, 0.0, lax.add, (1, 1, 2, 2), (1, 1, 2, 1), "VALID"),
            lax.reduce_window(x, jnp.inf, lax.min, (2, 2, 1, 1), (1, 1, 1, 1), "SAME", window_dilation=(1, 2, 1, 1)),
            lax.reduce_window(x, 0.0, larger_magnitude, (1, 2, 3, 1), (1, 2, 1, 1), "SAME"),
            lax.reduce_window((x * 9).astype(int), 0, lax.add, (2, 2, 2, 2), (1, 2, 2, 1), "SAME"),
        ),
        IMAGES,
    ),
    "pool_gradients": (
        gradient_of(lambda x: max_pool(x) + lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")),
        IMAGES.round(),
    ),
    "running_totals": (lambda x: (x.cumsum(1), x.cumprod(0), lax.cummax(x, 1, True), (x > 0).cumsum(0)), X),
    "sorts": (
        lambda x: (
            jnp.sort(x),
            jnp.argsort(x, 0),
            jnp.argsort(x, descending=True),
            jnp.lexsort((x[0], x[2], x[0] > 1)),
        ),
        TIES,
    ),
    "greatest": (lambda x: (lax.top_k(x, 3), lax.top_k(x, 1), lax.approx_min_k(x, 2)), X),
    "scan": (recurrence, floats(5, 5) / 2, floats(20, 5)),
    "short_scan": (recurrence, floats(5, 5) / 2, floats(3, 5)),
    "scan_gradient": (gradient_of(lambda w, x: recurrence(w, x)[1], 0, 1), floats(5, 5) / 3, floats(12, 5)),
    "while_loop": (collatz, np.int32(27)),
    "vmap_of_while_loop": (jax.vmap(collatz), np.array([1, 6, 7], np.int32)),
    "cond_and_switch": (
        lambda x, i: (
            [lax.switch(k, [jnp.sin, jnp.negative, lambda y: y @ x.T @ x], x) for k in i]
            + [lax.cond(x[0, 0] > limit, jnp.exp, jnp.abs, x) for limit in (-9, 9)]
        ),
        X,
        np.array([0, 1, 2, -4], np.int32),
    ),
    "nested_loops": (
        lambda x, n: lax.fori_loop(0, n, lambda i, y: lax.fori_loop(0, 10, lambda j, z: z.at[i].add(j * x[0]), y), x),
        X,
        np.int32(3),
    ),
    "normal_samples": (lambda seed: jax.random.normal(jax.random.key(seed), (200,)), np.uint32(3)),
    "complex": (complex_functions, X, Y),
    "complex_movement": (
        lambda z, i: (z @ z.T, z.sum(0), z.prod(1), z[i], z.at[i].add(1j), jnp.where(z.real > 0, z, 2j), jnp.sort(z)),
        X + 1j * Y,
        np.array([3, 1, 3], np.int32),
    ),
    "short_transforms": (
        lambda x: (jnp.fft.rfft(x), jnp.fft.fft2(x + 1j), jnp.fft.irfft2(jnp.fft.rfft2(x) * 1j), jnp.fft.irfft(x, 7)),
        X,
    ),
    "long_transforms": (lambda x: (jnp.fft.rfft(x), jnp.fft.ifft(x[:, :521])), floats(2, 1200) / 30),
    "linear_algebra": (
        lambda a, b: (
            lower := jnp.linalg.cholesky(a @ a.mT + jnp.eye(5)),
            lax.linalg.triangular_solve(lower, b, left_side=True, lower=True),
            lax.linalg.triangular_solve(lower, b.mT, lower=True, transpose_a=True, unit_diagonal=True),
            lax.linalg.triangular_solve(lower.mT, b, left_side=True),
            jnp.linalg.solve(a + 4 * jnp.eye(5), b),
        ),
        SQUARES,
        floats(2, 5, 3),
    ),
    "checkpoint": (gradient_of(jax.checkpoint(lambda x: jax.nn.gelu(x, approximate=False))), X),
}

# These must agree in every bit.
RANDOM = {
    "threefry": (lambda seed: samples(seed, "threefry2x32"), np.uint32(42)),
    "philox": (lambda seed: samples(seed, "rbg"), np.uint32(42)),
    "permutation": (lambda seed: jax.random.permutation(jax.random.key(seed), 40), np.uint32(1)),
    "generators": (
        lambda key: [
            lax.rng_bit_generator(key, shape, algorithm=algorithm)
            for shape in ((3, 5), (3, 4), ())
            for algorithm in (lax.RandomAlgorithm.RNG_THREE_FRY, lax.RandomAlgorithm.RNG_PHILOX)
        ],
        np.array([1, 2, 2**32 - 2, 2**32 - 1], np.uint32),
    ),
}


def transformer(parameters, tokens):
    """A causal language model's logits."""

    def normalized(x):
        return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)

    x = parameters["tokens"][tokens] + parameters["positions"][: tokens.shape[1]]
    for layer in parameters["layers"]:
        q, k, v = jnp.einsum("btc,cnhd->nbthd", normalized(x), layer["qkv"])
        x += jnp.einsum("bthd,hdc->btc", jax.nn.dot_product_attention(q, k, v, is_causal=True), layer["out"])
        x += jax.nn.gelu(normalized(x) @ layer["up"]) @ layer["down"]
    return normalized(x) @ parameters["tokens"].T


def transformer_loss(parameters, tokens):
    scores = jax.nn.log_softmax(transformer(parameters, tokens[:, :-1]))
    return -jnp.take_along_axis(scores, tokens[:, 1:, None], -1).mean()


def transformer_parameters():
    shapes = {"qkv": (16, 3, 2, 8), "out": (2, 8, 16), "up": (16, 32), "down": (32, 16)}
    layers = [{name: floats(*shape) / 4 for name, shape in shapes.items()} for _ in range(2)]
    return {"tokens": floats(30, 16) / 2, "positions": floats(12, 16) / 2, "layers": layers}
