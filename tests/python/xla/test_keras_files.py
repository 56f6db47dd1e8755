"""`.keras` files, as `pumice.load` and `pumice.tf.compile` take them."""

import zipfile

import keras
import numpy as np
import pytest

import pumice
import pumice.tf

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    layers = [keras.Input([4]), keras.layers.Dense(5, "relu"), keras.layers.Dropout(0.5), keras.layers.Dense(2)]
    model, path = keras.Sequential(layers), tmp_path_factory.mktemp("keras") / "model.keras"
    model.compile("adam", lambda wanted, got: abs(wanted - got))  # a loss that cannot be loaded, and need not be
    with pytest.warns(UserWarning, match="lambda"):
        model.save(path)
    return path.read_bytes(), model(X).numpy()


@pytest.mark.parametrize("name", ["model.keras", "Mein Modell é.KERAS"])
def test_a_file_gives_what_keras_does(saved, name, tmp_path):
    (tmp_path / name).write_bytes(saved[0])
    for model in (pumice.load(tmp_path / name, "cpu"), pumice.tf.compile(str(tmp_path / name), device="cpu")):
        np.testing.assert_allclose(model(X), saved[1], atol=1e-6)
        np.testing.assert_allclose(model(X[:1]), saved[1][:1], atol=1e-6)


def test_code_in_a_file_is_not_run(tmp_path):
    keras.Sequential([keras.Input([4]), keras.layers.Lambda(lambda x: x + 1)]).save(tmp_path / "code.keras")
    with pytest.raises(pumice.ModelError, match=r"(?i)lambda"):
        pumice.load(tmp_path / "code.keras", "cpu")


def with_member(contents, path, name, change):
    path.write_bytes(contents)
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in (members | {name: change(members[name])}).items():
            archive.writestr(member, data)


def with_flipped_bit(contents, path):
    middle = len(contents) * 3 // 4
    path.write_bytes(contents[:middle] + bytes([contents[middle] ^ 1]) + contents[middle + 1 :])


DAMAGE = {
    "missing": (lambda contents, path: None, "cannot open"),
    "empty": (lambda contents, path: path.touch(), "not a whole ZIP"),
    "cut": (lambda contents, path: path.write_bytes(contents[:-100]), "cut short"),
    "old": (lambda contents, path: path.write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99)), "old HDF5 format"),
    "flipped": (with_flipped_bit, "checksum"),
    "config": (
        lambda contents, path: with_member(contents, path, "config.json", lambda x: x[:99]),
        "Keras cannot load",
    ),
    "weights": (
        lambda contents, path: with_member(contents, path, "model.weights.h5", lambda x: x[:999]),
        "Keras cannot load",
    ),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_file_is_a_model_error(saved, name, tmp_path):
    damage, message = DAMAGE[name]
    damage(saved[0], tmp_path / "model.keras")
    with pytest.raises(pumice.ModelError, match=message):
        pumice.load(tmp_path / "model.keras", "cpu")


def test_options_that_would_be_ignored_are_refused():
    with pytest.raises(pumice.InputError, match="no options but"):
        pumice.load("model.keras", "cpu", dims={"batch": 1})
