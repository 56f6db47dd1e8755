"""pumice.tf.compile against TensorFlow itself."""

import gc
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import pumice
import pumice.tf
from small_models import ROOT
from tf_modules import Counter, KeywordSpotter, RingBuffer, SlidingWindow, Trainer, floats, with_random_weights

on_every_device = pytest.mark.devices("cpu", "vulkan", "swiftshader", "opencl")


def assert_close(got, expected, tolerance=1e-5):
    tf.nest.assert_same_structure(got, expected)
    for ours, theirs in zip(tf.nest.flatten(got), tf.nest.flatten(expected), strict=True):
        if theirs is None:
            assert ours is None
        else:
            np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), tolerance, tolerance, strict=True)


def batch():
    x = floats(6, 4)
    return {"x": x, "labels": x[:, :3].argmax(1).astype(np.int32)}


@on_every_device
@pytest.mark.parametrize(("kind", "size"), [(SlidingWindow, 3), (RingBuffer, 2)])
def test_a_stream_matches_over_100_calls(device, kind, size):
    module = kind()
    model = pumice.tf.compile(module, device=device)
    for item in floats(100, size):
        assert_close(model.push(item), module.push(item), 0)


@on_every_device
def test_two_methods_share_a_counter(device):
    module = Counter()
    model = pumice.tf.compile(module, device=device)
    assert list(model.functions) == ["add", "read"]
    assert list(model.state) == ["count"]  # nothing writes the other variable, so it is a weight
    for amount in range(100):
        assert model.add(amount) is None
        module.add(amount)
        assert_close(model.functions["read"](), module.read())
    twin = model.clone()
    twin.add()
    model.state["count"] = 5
    assert (model.read().numpy(), twin.read().numpy()) == (5, module.count + 2)
    model.reset_state()
    assert model.read().numpy() == 10


@on_every_device
def test_a_training_step_updates_its_variables(device):
    module = Trainer()
    model = pumice.tf.compile(module, device=device)
    for step in range(100):
        data = batch()
        assert_close(model.train(data), module.train(data), 1e-4)
        if step % 40 == 0:
            x = floats(step + 1, 4)
            assert_close(model.predict(x), module.predict(x), 1e-4)
    assert sorted(model.state) == ["layers.0", "layers.1", "velocities.0", "velocities.1"]
    assert_close(model.state["layers.1"], module.layers[1], 1e-4)


@on_every_device
def test_clones_of_a_keyword_spotter_listen_at_once(device):
    module = KeywordSpotter()
    model = pumice.tf.compile(module, device=device)
    streams = floats(3, 100, 320)
    with ThreadPoolExecutor(3) as pool:
        heard = list(
            pool.map(
                lambda clone, stream: [clone(part) for part in stream], [model, model.clone(), model.clone()], streams
            )
        )
    for stream, scores in zip(streams, heard, strict=True):
        for past in (module.audio, module.features, module.hidden):
            past.assign(tf.zeros_like(past))
        assert_close(scores, [module(part) for part in stream], 1e-4)


def test_a_saved_model_keeps_its_functions_and_the_paths_of_its_variables(tmp_path):
    module = Trainer()
    module.train(batch())
    tf.saved_model.save(module, str(tmp_path), signatures=module.predict)
    model = pumice.tf.compile(tmp_path, device="cpu")
    assert set(model.functions) == {"predict", "train", "serving_default"}
    data = batch()
    assert_close(model.train(batch=data), module.train(data))
    assert_close(model.state["velocities.0"], module.velocities[0])
    assert_close(model.serving_default(x=data["x"]), {"output_0": module.predict(data["x"])})
    with pytest.raises(pumice.ModelError, match="cannot load the SavedModel"):
        pumice.tf.compile(tmp_path / "variables")


def assert_matches_keras(network, device, *shape):
    model = pumice.tf.compile(network, device=device)
    first, second = floats(*shape), floats(*shape) * 3
    expected = network(first).numpy()
    errors = [np.linalg.norm(model(x).numpy() - expected) / np.linalg.norm(expected) for x in (first, second)]
    assert errors[0] < 1e-4 < errors[1]
    assert not model.state
    assert model.stats()["cpu_fallbacks"] == []
    return model


@on_every_device
def test_a_keras_lstm_matches(device):
    layers = [
        keras.Input((12, 5)),
        keras.layers.LSTM(8, return_sequences=True),
        keras.layers.GRU(6),
        keras.layers.Dense(3),
    ]
    assert_matches_keras(with_random_weights(keras.Sequential(layers)), device, 2, 12, 5)


@pytest.mark.slow
@pytest.mark.devices("cpu", "vulkan")
@pytest.mark.parametrize(("name", "kernels"), [("MobileNetV2", 60), ("ResNet50", 60)])
def test_keras_applications_match(device, name, kernels):
    network = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    model = assert_matches_keras(with_random_weights(network), device, 1, 224, 224, 3)
    assert device == "cpu" or model.stats()["dispatches"] <= kernels * 1.5  # batch norms and activations are fused


def test_keras_layers_match_and_attention_reaches_its_kernel():
    inputs = {"image": keras.Input((8, 8, 3)), "words": keras.Input((4,), dtype="int32")}
    x = keras.layers.BatchNormalization()(keras.layers.SeparableConv2D(6, 3, padding="same")(inputs["image"]))
    x = keras.layers.AveragePooling2D(3, 2, "same")(keras.layers.UpSampling2D(interpolation="bilinear")(x))
    x = keras.layers.MaxPooling2D(4)(keras.layers.Conv2DTranspose(8, 3, 2, activation="gelu")(x))
    words = keras.layers.LayerNormalization()(keras.layers.Embedding(9, 8)(inputs["words"]))
    y = keras.layers.MultiHeadAttention(2, 4)(words, keras.layers.Reshape((16, 8))(keras.layers.Dropout(0.5)(x)))
    network = with_random_weights(keras.Model(inputs, {"y": y}))
    model = pumice.tf.compile(network, device="cpu")
    given = {"image": floats(2, 8, 8, 3), "words": np.array([[1, 8, 0, 3], [2, 2, 5, 7]], np.int32)}
    assert_close(model(given), network(given), 1e-4)
    assert "= attention" in model._dump()


def test_a_keras_optimizer_trains():
    class Fitter(tf.Module):
        def __init__(self):
            self.network = keras.Sequential(
                [keras.Input((4,)), keras.layers.Dense(5), keras.layers.BatchNormalization()]
            )
            self.optimizer = keras.optimizers.Adam(0.01)
            self.optimizer.build(self.network.trainable_variables)

        def step(self, x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.network(x, training=True)[:, :4] - x) ** 2)
            self.optimizer.apply(tape.gradient(loss, self.network.trainable_variables))
            return loss

    module = Fitter()
    model = pumice.tf.compile(module, {"step": [tf.TensorSpec([8, 4])]}, "cpu")
    for x in floats(5, 8, 4):
        assert_close(model.step(x), module.step(x), 1e-4)
    assert_close(model.state["network.layers.0.kernel"], module.network.layers[0].kernel.value, 1e-4)


SHAPE = tf.constant([3, 8])
FUNCTIONS = {
    "ordering": lambda x: (tf.sort(x), tf.argsort(x, 0, "DESCENDING"), tuple(tf.math.top_k(x, 2)), tf.argmin(x)),
    "running_totals": lambda x: [tf.cumsum(x, 1, exclusive=e, reverse=r) for e in (False, True) for r in (False, True)],
    "segments": lambda x: (
        tf.math.unsorted_segment_sum(x, [2, 0, 2, -1], 3),
        tf.one_hot(tf.argmax(x, 1), 6),
        tf.roll(x, 2, 1),
    ),
    "special": lambda x: (
        tf.math.erfc(x),
        tf.math.lgamma(x),
        tf.nn.softplus(x),
        tf.round(x * 3),
        tf.math.floormod(x, 0.7),
    ),
    "signal": lambda x: tf.signal.inverse_stft(tf.signal.stft(tf.reshape(x, [-1]), 8, 4) * 1j, 8, 4),
    "control_flow": lambda x: tf.cond(x[0, 0] > 0, lambda: tf.map_fn(tf.sin, x), lambda: tf.scan(tf.add, x)),
    "batch_norm": lambda x: tf.compat.v1.nn.fused_batch_norm(tf.reshape(x, [1, 2, 2, 6]), x[0], x[1]),
    "captured_shape": lambda x: tf.reshape(x, SHAPE),
    "stateless_random": lambda x: tf.random.stateless_uniform([7], tf.cast(x[0, :2] * 9, tf.int32), alg="philox"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators_match(name):
    function = tf.function(FUNCTIONS[name], input_signature=[tf.TensorSpec([4, 6])], autograph=False)
    x = floats(4, 6)
    reference = tf.function(function, jit_compile=name == "stateless_random")  # XLA makes other floats of the bits
    assert_close(pumice.tf.compile(function, device="cpu")(x), reference(x))


def test_random_numbers_are_new_in_each_call():
    model = pumice.tf.compile(tf.function(lambda: tf.random.uniform([4000], 2, 4)), device="cpu")
    first, second = model().numpy(), model().numpy()
    assert 2 <= first.min() < 2.01 < 3.99 < first.max() < 4
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


def test_an_open_size_compiles_once():
    function = tf.function(lambda a, b: a @ b, input_signature=[tf.TensorSpec([2, None]), tf.TensorSpec([None, 3])])
    model = pumice.tf.compile(function, device="cpu")
    for depth in (1, 5, 1, 5):
        a, b = floats(2, depth), floats(depth, 3)
        assert_close(model(a, b), a @ b)
    assert model.stats()["specializations"] == 1
    with pytest.raises(pumice.InputError, match="do not fit"):
        model(floats(2, 4), floats(5, 3))
    with pytest.raises(pumice.InputError, match=r'"a" is f32\[3,4\]'):
        model(floats(3, 4), floats(4, 3))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: tf.strings.as_string(x), "AsString"),
        (lambda x: tf.numpy_function(np.sin, [x], tf.float32), "PyFunc"),
        (lambda x: tf.boolean_mask(x, x > 0), "set_dimension_size"),
    ],
)
def test_what_xla_rejects_is_named(function, name):
    with pytest.raises(pumice.UnsupportedError, match=name):
        pumice.tf.compile(tf.function(function, autograph=False), [tf.TensorSpec([3])], "cpu")


def test_a_function_needs_a_signature():
    module = tf.Module()
    module.double = tf.function(lambda x: x * 2)
    with pytest.raises(pumice.InputError, match='no one signature is known for "double"'):
        pumice.tf.compile(module, device="cpu")
    module.double(tf.zeros(2)), module.double(tf.zeros(3))
    assert pumice.tf.compile(module, device="cpu").double([1, 2, 3, 4]).numpy().tolist() == [2, 4, 6, 8]


class Nested(tf.Module):
    def __init__(self):
        self.total = tf.Variable([0.0, 0.0])

    @tf.function(input_signature=[{"b": [tf.TensorSpec([2]), (tf.TensorSpec([], tf.int32),)], "a": tf.TensorSpec([2])}])
    def __call__(self, tree):
        return {"total": self.total.assign_add(tree["a"] * tree["b"][0]), "more": [tree["b"][1][0] + 1]}


PAIR = np.array([1, 2], np.float32)
WRONG = [
    ({"a": PAIR}, 'input "tree.b" is missing'),
    ({"a": PAIR, "b": [PAIR, (1,)], "c": 1}, 'no input "tree.c"'),
    ({"a": PAIR, "b": [PAIR]}, 'input "tree.b" is a list of 1, but must be a list of "tree.b.0", "tree.b.1"'),
    ({"a": PAIR, "b": [PAIR, PAIR]}, 'input "tree.b.1" is an array, but must be a tuple'),
    ({"a": {"x": PAIR}, "b": [PAIR, (1,)]}, 'input "tree.a": expected f32 elements, but got a dict'),
    ({"a": PAIR, "b": [PAIR[:1], (1,)]}, r'input "tree.b.0" is f32\[1\]'),
    ([PAIR], 'input "tree" is a list of 1, but must be a dict'),
]


def test_a_wrong_nesting_gives_the_path():
    model = pumice.tf.compile(Nested(), device="cpu")
    for tree, message in WRONG:
        with pytest.raises(pumice.InputError, match=message):
            model(tree)
    flat = model.run({"tree.a": PAIR, "tree.b.0": PAIR, "tree.b.1.0": 4})
    assert {name: value.tolist() for name, value in flat.items()} == {"more.0": 5, "total_": [1, 4]}


@on_every_device
@pytest.mark.parametrize("calls", [500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_nested_calls_leak_nothing(device, calls):
    model = pumice.tf.compile(Nested(), device=device)
    on_device = pumice.asarray(PAIR, device)
    good = {"a": PAIR, "b": [on_device, (np.int32(1),)]}

    def measure_after(count):
        for call in range(count):
            if call % 4:
                model(good)["total"].wait()
            else:
                with pytest.raises(pumice.InputError):
                    model(WRONG[call % len(WRONG)][0])
        gc.collect()
        watched = (PAIR, on_device, on_device._handle, good, good["b"], model, *(tree for tree, _ in WRONG))
        return model.device.memory_stats()["live_buffers"], [sys.getrefcount(each) for each in watched]

    before = measure_after(20)
    assert measure_after(calls) == before
    assert model.state["total"].numpy().tolist() == [(calls + 20) * 3 // 4, (calls + 20) * 3]


@pytest.mark.slow
def test_the_example_hears_its_words():
    example = ROOT / "examples/spot_keywords.py"
    printed = subprocess.run([sys.executable, example, "--device", "cpu"], capture_output=True, text=True, check=True)
    pairs = re.findall(r"said (\w+), heard (\w+)", printed.stdout)
    assert [heard for _, heard in pairs] == ["up", "nothing", "down", "down", "up"]


@pytest.mark.slow
@pytest.mark.devices("vulkan")
def test_a_driver_with_a_warm_shader_cache_opens_after_tensorflow(device, tmp_path, monkeypatch):
    script = f"""if True:
        import tensorflow as tf, pumice.tf, time
        square = tf.function(lambda x: x @ x, [tf.TensorSpec([64, 64])], autograph=False)
        assert pumice.tf.compile(square, device={device!r})(tf.ones([64, 64]))[0, 0] == 64
        time.sleep(1)  # Mesa writes its cache in the background
    """
    monkeypatch.setenv("MESA_SHADER_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("MESA_SHADER_CACHE_DISABLE", raising=False)
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_factorisations():
    @tf.function(input_signature=[tf.TensorSpec([2, 5, 5])])
    def function(a):
        values, vectors = tf.linalg.eigh(a)
        return *tf.linalg.qr(a), values, abs(vectors), tf.linalg.inv(a), tf.linalg.svd(a, compute_uv=False)

    a = np.random.default_rng(0).standard_normal((2, 5, 5), np.float32)
    for ours, theirs in zip(pumice.tf.compile(function, device="cpu")(a), function(a), strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4)
