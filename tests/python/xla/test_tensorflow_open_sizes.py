"""TensorFlow functions with `None` dimensions: each compiles once, saves as a module, and matches TensorFlow."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import pumice
import pumice.tf
from module_files import without_frameworks
from tf_modules import floats, with_random_weights

FILTER, VOLUME_FILTER = floats(3, 2, 4, 6), floats(2, 2, 2, 2, 3)
UNARY = "abs asinh atan ceil cos cosh erf erfc exp expm1 floor is_finite is_inf is_nan log_sigmoid negative round"
UNARY += " sigmoid sign sin sinh softplus softsign square tanh"
OF_FRACTIONS = "acos asin atanh log log1p reciprocal rsqrt sqrt tan"
BINARY = "add atan2 divide_no_nan equal floordiv floormod greater greater_equal less less_equal maximum minimum"
BINARY += " multiply multiply_no_nan not_equal realdiv squared_difference subtract"


def whole(x):
    return tf.cast(x * 5, tf.int32)


def each(names, *arguments):
    return [(getattr(tf.math, name, None) or getattr(tf, name))(*arguments) for name in names.split()]


def accumulate_rows(x):
    _, total = tf.while_loop(lambda i, _: i < tf.shape(x)[1], lambda i, y: (i + 1, y / 2 + x[:, i]), (0, x[:, 0]))
    return total


def resized(x, size):
    forms = [(False, False), (True, False), (False, True)]
    functions = tf.raw_ops.ResizeBilinear, tf.raw_ops.ResizeNearestNeighbor
    return [f(images=x, size=size, align_corners=a, half_pixel_centers=h) for f in functions for a, h in forms]


# Each takes images of [None, None, None, 4].
FUNCTIONS = {
    "unary": lambda x: each(UNARY, x) + each(OF_FRACTIONS, tf.sigmoid(x) * 0.9) + [tf.acosh(x * x + 1.5)],
    "binary": lambda x: [*each(BINARY, x, x[:, :1] + 0.1), tf.pow(abs(x), x), tf.add_n([x, x, x * x])],
    "integers": lambda x: [*each("floordiv floormod", whole(x), [3, -2, 1, -7]), whole(x) ** 2, tf.sign(whole(x))],
    "booleans": lambda x: [((x > 0) & ~(x > 1)) | tf.equal(x < -1, x < -2), tf.where(x > 0, x, tf.ones_like(x))],
    "rows_by_condition": lambda x: tf.compat.v1.where(x[:, 0, 0, 0] > 0, x, tf.zeros_like(x)),
    "activations": lambda x: [f(x) for f in (tf.nn.elu, tf.nn.selu, tf.nn.relu6, tf.nn.leaky_relu, tf.nn.silu)],
    "reductions": lambda x: [
        *each("reduce_sum reduce_mean reduce_max reduce_min reduce_logsumexp", x, [1, -1]),
        *each("reduce_all reduce_any", x > 0, 2),
        *each("argmax argmin reduce_prod", x, 1),
        tf.reduce_mean(whole(x), 2, keepdims=True),
        tf.nn.log_softmax(x, 1),
    ],
    "ordering": lambda x: [*tf.math.top_k(x, 2), tf.sort(x, 1), tf.cumsum(x, 1, True, True), tf.math.cumprod(x, 2)],
    "sizes": lambda x: [tf.shape(x) // -2, tf.shape(x, tf.int64) % 3, tf.size(x), x / tf.cast(tf.size(x), x.dtype)],
    "ranges": lambda x: [
        tf.range(tf.shape(x)[1], dtype=tf.float32),
        tf.range(tf.shape(x)[2], 0, -2),
        tf.range(0, 1, 0.3),
        tf.fill(tf.shape(x)[:2] + 1, x[0, 0, 0, 0]),
    ],
    "reshapes": lambda x: [
        tf.reshape(x, [-1, 2]),
        tf.reshape(x, [tf.shape(x)[0], -1, tf.reduce_prod(tf.shape(x)[2:])]),
        tf.squeeze(tf.transpose(x[:, None], [4, 1, 0, 2, 3]), 1),
        tf.tile(x, [1, 2, tf.shape(x)[1], 1]),
        tf.repeat(x, 2, 1),
        tf.broadcast_to(x[0], tf.shape(x)),
        tf.ensure_shape(x, [None, None, None, 4]),
    ],
    "parts": lambda x: [
        tf.concat([x, x[:, :1]], 1),
        tf.stack(tf.unstack(x, axis=-1)[::-1], 1),
        *tf.split(x, 2, 3),
        *tf.split(x, [1, -1], 1),
    ],
    "slices": lambda x: [
        x[..., 1],
        x[:, -1],
        x[::-1, 1:, None, ::2],
        x[:, :9, -9:],
        tf.slice(x, [0, 1, 0, 1], [1, -1, -1, 2]),
    ],
    "padding": lambda x: [
        tf.pad(x, [[0, 0], [1, tf.shape(x)[2]], [0, 2], [0, 0]], constant_values=3),
        tf.pad(x, [[0, 0], [1, 0], [0, 0], [2, 3]], "SYMMETRIC"),
        tf.pad(x, [[0, 0], [0, 0], [0, 0], [3, 1]], "REFLECT"),
        tf.reverse(x, [1, 3]),
    ],
    "gathers": lambda x: [
        tf.gather(x, [3, 0], axis=3),
        tf.gather(x, tf.argmax(x[:, 0], 1), axis=2, batch_dims=1),
        tf.gather_nd(x, tf.stack([tf.range(tf.shape(x)[0]), tf.argmax(x[..., 0, 0], 1, tf.int32)], 1)),
        tf.one_hot(whole(x[0]), 3, axis=1),
        tf.linalg.band_part(x, 1, -1),
    ],
    "mask": lambda x: [tf.boolean_mask(x, x[..., 0] > 0), tf.where(x > 1)],
    "matmuls": lambda x: [tf.matmul(x, x, transpose_a=True), x[0, 0] @ FILTER[0, 0], tf.einsum("bhwc,bHwc->hH", x, x)],
    "convolutions": lambda x: [
        tf.nn.conv2d(x, FILTER, 2, "SAME"),
        tf.nn.conv2d(x, FILTER[:1, :1], 3, "SAME"),
        tf.nn.conv2d(x, FILTER, 1, [[0, 0], [2, 1], [0, 3], [0, 0]]),
        tf.nn.convolution(x, FILTER, padding="SAME", dilations=[2, 3]),
        tf.nn.depthwise_conv2d(x, FILTER, [1] * 4, "SAME"),
        tf.nn.conv3d(tf.stack([x, x], -1), VOLUME_FILTER, [1] * 5, "SAME"),
        tf.nn.conv2d_transpose(x, FILTER.swapaxes(2, 3), tf.concat([tf.shape(x)[:3] * [1, 2, 2], [6]], 0), 2),
    ],
    "pools": lambda x: [
        pool(x, size, stride, "SAME")
        for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d)
        for size, stride in [(3, 2), (2, 4)]
    ],
    "batch_norm": lambda x: [
        tf.compat.v1.nn.fused_batch_norm(x, *abs(FILTER[:2, :, :, 0].reshape(4, 4)), is_training=is_training)[0]
        for is_training in (False, True)
    ],
    "pixels": lambda x: [y := tf.nn.depth_to_space(x, 2), tf.nn.space_to_depth(y[:, ::-1], 2)],
    "resizing": lambda x: resized(x, [7, 4]) + resized(x, tf.shape(x)[1:3] * 2),
    "control_flow": lambda x: [
        tf.cond(x[0, 0, 0, 0] > 0, lambda: tf.map_fn(tf.sin, x), lambda: tf.scan(tf.add, x)),
        accumulate_rows(x),
    ],
}
USUAL = ("reshapes", "slices", "pools", "control_flow")


def assert_matches(models, function, *arguments):
    expected = tf.nest.flatten(function(*map(tf.constant, arguments)))
    for model in models:
        for index, (ours, theirs) in enumerate(zip(tf.nest.flatten(model(*arguments)), expected, strict=True)):
            message = f"result {index} for {arguments[0].shape}"
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 1e-4, 1e-4, err_msg=message, strict=True)


def with_its_module(model, folder):
    model.save(folder / "m.pumice")
    return model, pumice.load(folder / "m.pumice", "cpu")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in USUAL else pytest.mark.slow) for name in FUNCTIONS]
)
def test_operators_match_at_every_size(name, tmp_path):
    function = tf.function(FUNCTIONS[name], input_signature=[tf.TensorSpec([None, None, None, 4])], autograph=False)
    models = with_its_module(pumice.tf.compile(function, device="cpu"), tmp_path)
    for sizes in [(3, 10, 13), (2, 11, 12)]:
        assert_matches(models, FUNCTIONS[name], floats(*sizes, 4))
    assert models[0].stats()["specializations"] == 1
    assert_matches(models, FUNCTIONS[name], floats(1, 1, 1, 4))


def transformer():
    words = keras.Input((None,), dtype="int32")
    x = layers.Embedding(9, 8)(words)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    x = x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)
    return keras.Model(words, layers.Dense(3, "softmax")(x[:, -1]))


NETWORKS = {
    "dense": lambda: [keras.Input((4,)), layers.Dense(8, "gelu"), layers.Dropout(0.5), layers.Dense(3, "softmax")],
    "convolutional": lambda: [
        keras.Input((8, 8, 3)),
        layers.Conv2D(4, 3, padding="same"),
        layers.BatchNormalization(),
        layers.ReLU(6),
        layers.MaxPooling2D(),
        layers.SeparableConv2D(4, 3, padding="same", dilation_rate=2),
        layers.AveragePooling2D(3, 2, "same"),
        layers.Conv2DTranspose(4, 3, 2),
        layers.UpSampling2D(),
        layers.GroupNormalization(2),
        layers.Flatten(),
        layers.Dense(6),
        layers.Reshape((2, 3)),
    ],
    "masked_words": lambda: [
        keras.Input((None,), dtype="int32"),
        layers.Embedding(9, 4, mask_zero=True),
        layers.Bidirectional(layers.LSTM(3, return_sequences=True)),
        layers.GlobalAveragePooling1D(),
    ],
    "recurrent": lambda: [
        keras.Input((None, 3)),
        layers.Conv1D(4, 3, padding="causal"),
        layers.LSTM(4, return_sequences=True),
        layers.SimpleRNN(4, return_sequences=True),
        layers.GRU(2),
    ],
    "transformer": transformer,
}


def network_named(name):
    network = NETWORKS[name]()
    return with_random_weights(keras.Sequential(network) if isinstance(network, list) else network)


def input_for(network, batch, length):
    [declared] = network.inputs
    x = floats(batch, *(size or length for size in declared.shape[1:]))
    return x if declared.dtype == "float32" else (abs(x) * 3).clip(0, 8).astype(np.int32)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_keras_model_compiles_once_and_saves(name, tmp_path):
    network = network_named(name)
    models = with_its_module(pumice.tf.compile(network, device="cpu"), tmp_path)
    for batch, length in [(3, 5), (1, 1), (6, 2)]:
        assert_matches(models, network, input_for(network, batch, length))
    assert models[0].stats()["specializations"] == 1
    assert name != "dense" or models[0]._dump().count("= mul(") < 10  # GELU is recognised, and its erfc not spelled out
    assert name != "transformer" or all("= attention" in model._dump() for model in models)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name != "dense" else ()) for name in NETWORKS]
)
def test_a_saved_model_runs_at_new_sizes_with_no_framework(name, tmp_path):
    network = network_named(name)
    network.export(str(tmp_path / "saved"), verbose=False)
    pumice.tf.compile(tmp_path / "saved", device="cpu").save(tmp_path / "m.pumice")
    inputs = [input_for(network, batch, length) for batch, length in [(1, 4), (5, 3)]]
    got = without_frameworks(tmp_path / "m.pumice", f"[model(x) for x in {[x.tolist() for x in inputs]}]")
    for x, ours in zip(inputs, got, strict=True):
        np.testing.assert_allclose(ours, network(x), 1e-4, 1e-4)


@pytest.mark.slow
@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("name", NETWORKS)
def test_a_keras_model_matches_on_a_gpu(device, name):
    network = network_named(name)
    model = pumice.tf.compile(network, device=device)
    for batch, length in [(3, 5), (1, 1)]:
        assert_matches([model], network, input_for(network, batch, length))


def test_a_batch_may_be_empty(tmp_path):
    for model in with_its_module(pumice.tf.compile(network_named("convolutional"), device="cpu"), tmp_path):
        assert model(floats(0, 8, 8, 3)).shape == (0, 2, 3)


class Statistics(tf.Module):
    def __init__(self):
        self.count, self.total, self.positives = tf.Variable(0), tf.Variable(tf.zeros(3)), tf.Variable(0.0)
        self.scale = tf.Variable([1.0, 2.0, 3.0])

    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def __call__(self, x):
        tf.debugging.assert_all_finite(x, "a number is not finite")
        tf.debugging.assert_non_negative(self.count)
        before = self.total.read_value()
        self.count.assign_add(tf.shape(x)[0])
        for i in tf.range(tf.shape(x)[0]):
            self.total.assign(self.total / 2 + x[i] * self.scale)
            if x[i, 0] > 0:
                self.positives.assign_sub(-x[i, 0])
        return {"change": self.total - before, "count": self.count + 0, "positives": self.positives + 0}


@pytest.mark.parametrize("is_restored", [False, True])
def test_variables_are_state_in_loops_and_branches(is_restored, tmp_path):
    module = Statistics()
    if is_restored:
        tf.saved_model.save(module, str(tmp_path / "saved"))
    models = with_its_module(pumice.tf.compile(tmp_path / "saved" if is_restored else module, device="cpu"), tmp_path)
    assert sorted(models[1].state) == ["count", "positives", "total"]
    for batch in (4, 1, 0, 9):
        assert_matches(models, module, floats(batch, 3))


def test_an_operator_with_no_translation_is_lowered_for_each_size_and_named_by_save(tmp_path):
    def function(a, b):
        return tf.math.lgamma(a @ b)

    model = pumice.tf.compile(tf.function(function, autograph=False), [tf.TensorSpec([None, None])] * 2, "cpu")
    calls = [(floats(2, size), floats(size, 3)) for size in (1, 5, 1, 5)]
    with ThreadPoolExecutor(len(calls)) as pool:  # while one is back in Python to compile, the others wait for it
        list(pool.map(lambda arguments: assert_matches([model], function, *arguments), calls))
    assert model.stats()["specializations"] == 2
    with pytest.raises(pumice.InputError, match="do not fit"):
        model(floats(2, 4), floats(5, 3))
    with pytest.raises(pumice.UnsupportedError, match="cannot be saved with open sizes: Lgamma is lowered only for"):
        model.save(tmp_path / "m.pumice")
    assert not (tmp_path / "m.pumice").exists()


def test_random_numbers_are_new_in_each_call():
    function = tf.function(
        lambda x: x + tf.random.normal(tf.shape(x)) - tf.random.uniform(tf.shape(x)), autograph=False
    )
    model = pumice.tf.compile(function, [tf.TensorSpec([None])], "cpu")
    first, second = (model(np.zeros(4000, np.float32)).numpy() for _ in range(2))
    assert first.mean() == pytest.approx(-0.5, abs=0.1)
    assert first.var() == pytest.approx(13 / 12, abs=0.15)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1
