"""Module files from TensorFlow and JAX."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import pumice
import pumice.jax
import pumice.tf
from module_files import without_frameworks
from tf_modules import Counter


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.pumice"


def test_tensorflow_functions_share_their_variables_and_keep_their_defaults(path):
    pumice.tf.compile(Counter(), device="cpu").save(path)
    calls = "[model.read(), model.add(), model.add(amount=3), model.read(), model.reset_state(), model.read()]"
    assert without_frameworks(path, calls) == [10, None, None, 18, None, 10]


def test_a_variable_is_saved_as_it_is_now_and_can_be_reset(path):
    model = pumice.tf.compile(Counter(), device="cpu")
    model.add(5)
    model.save(path)
    saved = pumice.load(path, "cpu")
    assert saved.read().numpy() == 20
    saved.reset_state()
    saved.save(path)
    assert pumice.load(path, "cpu").read().numpy() == 10
    assert pickle.loads(pickle.dumps(model.read))().numpy() == 20


def test_a_jax_function_is_saved_for_its_last_call(path):
    weights = jnp.arange(6.0).reshape(3, 2)

    def predict(batch, power, scale):
        y = (batch["x"] @ weights + batch["biases"][0]) ** power
        return {"y": y * scale, "sums": (y.sum(),)}

    jitted = pumice.jax.jit(predict, "cpu", static_argnums=1)
    with pytest.raises(pumice.UnsupportedError, match="call it first"):
        jitted.save(path)
    batch = {"x": np.float32([[1, 0, -1]]), "biases": [np.float32([1, 2])]}
    jitted(batch, 2, scale=1.0)
    jitted.save(path)
    call = "model({'x': [[1, 0, -1]], 'biases': [[1, 2]]}, scale=0.5)"
    assert without_frameworks(path, call) == {"y": [[4.5, 2]], "sums": [13]}
