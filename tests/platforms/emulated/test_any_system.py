"""What must hold on every system."""

import json
import re
import shutil
import wave

import numpy as np
import onnx
import pytest
from PIL import Image

import pumice
from small_models import DIGITS, ROOT, SEVEN, identity
from test_c_api import write_models

NEEDS_A_GPU = "*ulkan*:*OpenCl*:*opencl*:*swiftshader*:Gpus/*:Drivers/*/1:Drivers/*/2:Drivers/*/3"
ABORTS_QEMU = "ForkedPool.*"  # It cannot start a thread in the child of a process that had several.


def assert_tests_ran(report):
    assert re.search(r"PASSED  \] [1-9]", report)


@pytest.mark.parametrize(
    "layer",
    [
        "base",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("graph", "formats", "passes", "plan", "cpu", "hal")),
        pytest.param("model", marks=pytest.mark.slow),
        "pjrt",
    ],
)
def test_the_cpp_tests_pass_on_the_cpu(run, layer):
    left_out = f"--gtest_filter=-{NEEDS_A_GPU}:{ABORTS_QEMU}"
    assert_tests_ran(run(f"{layer}_test", "--gtest_brief=1", left_out, timeout=3000))


def test_the_c_program_passes(run, tmp_path):
    write_models(tmp_path)
    assert run("c_api_test", "cpu", cwd=tmp_path) == f"{pumice.__version__}\n"


@pytest.mark.parametrize(
    "folder", ["Mes modèles/数字 🌋", "/".join(["a long name " * 8 + "é"] * 4)], ids=["odd", "long"]
)
def test_the_command_reads_and_writes_in_any_folder(run, emulator, folder, tmp_path):
    (tmp_path / folder).mkdir(parents=True)
    shutil.copy(DIGITS, tmp_path / folder / "chiffre écrit.onnx")
    shutil.copy(SEVEN, tmp_path / folder / "sept.npy")
    model, module, image, results = (
        emulator.path(tmp_path / folder / name) for name in ("chiffre écrit.onnx", "é.pumice", "sept.npy", "à.npz")
    )
    assert "digit: i64[1]\n  [7]\n" in run("pumice", "run", model, "--input", image, "--device", "cpu")
    for _ in range(2):
        assert f"Wrote {module}" in run("pumice", "compile", model, "--output", module)
    run("pumice", "run", module, "--input", image, "--output", results, "--device", "cpu")
    assert np.load(tmp_path / folder / "à.npz")["digit"] == [7]
    assert "is the model itself" in run("pumice", "compile", module, "--output", module, status=1)
    assert len(list((tmp_path / folder).iterdir())) == 4


def test_external_data_is_read_only_from_the_models_folder(run, tmp_path):
    (tmp_path / "modèle/poids").mkdir(parents=True)
    model = onnx.load(DIGITS)
    onnx.save(model, tmp_path / "modèle/m.onnx", save_as_external_data=True, location="poids/é.data", size_threshold=64)
    words = ["run", "modèle/m.onnx", "--input", SEVEN, "--device", "cpu"]
    assert "[7]" in run("pumice", *words, cwd=tmp_path)
    shutil.copy(tmp_path / "modèle/poids/é.data", tmp_path / "outside")
    for location in ("../outside", str(tmp_path / "outside")):
        for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
            entry.value = location if entry.key == "location" else entry.value
        (tmp_path / "modèle/m.onnx").write_bytes(model.SerializeToString())
        assert "outside the model's folder" in run("pumice", *words, cwd=tmp_path, status=1)


def test_the_command_reads_a_picture(run, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    (tmp_path / "model.onnx").write_bytes(identity(np.uint8, [8, 8, 3]))
    for name in ("picture.png", "picture.jpg"):
        Image.fromarray(pixels).save(tmp_path / name)
        run("pumice", "run", "model.onnx", "--input", name, "--output", "y.npy", "--device", "cpu", cwd=tmp_path)
        np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), Image.open(tmp_path / name))


def test_the_command_reads_a_wav_file_and_names_a_format_that_it_lacks(run, tmp_path):
    (tmp_path / "model.onnx").write_bytes(identity(np.float32, [1, "length"]))
    with wave.open(str(tmp_path / "sound.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes(np.int16([0, 16384, -32768]).tobytes())
    run("pumice", "run", "model.onnx", "--input", "sound.wav", "--output", "y.npy", "--device", "cpu", cwd=tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), [[0, 0.5, -1]])
    (tmp_path / "sound.flac").write_bytes(b"fLaC" + bytes(100))
    refusal = run("pumice", "run", "model.onnx", "--input", "sound.flac", cwd=tmp_path, status=1)
    assert "it is in the FLAC format; save its sound as WAV" in refusal


def results_of(run, model, inputs, folder):
    np.savez(folder / "inputs.npz", **inputs)
    run("pumice", "run", model, "--input", "inputs.npz", "--output", "results.npz", "--device", "cpu", cwd=folder)
    return dict(np.load(folder / "results.npz"))


def test_a_module_that_is_saved_here_gives_the_same_results_there(run, tmp_path):
    model = pumice.load(DIGITS, "cpu")
    model.save(tmp_path / "digits.pumice")
    inputs = {"images": np.random.default_rng(0).random((5, *np.load(SEVEN).shape[1:]), np.float32)}
    results, expected = results_of(run, "digits.pumice", inputs, tmp_path), model.run(inputs)
    np.testing.assert_array_equal(results["digit"], expected["digit"])
    np.testing.assert_allclose(results["probabilities"], expected["probabilities"], rtol=1e-5)


def test_a_module_that_is_saved_there_gives_the_same_results_here(run, tmp_path):
    run("pumice", "compile", DIGITS, "--output", "there.pumice", cwd=tmp_path)
    images = np.random.default_rng(0).random((5, *np.load(SEVEN).shape[1:]), np.float32)
    results, expected = (pumice.load(path, "cpu").run(images) for path in (tmp_path / "there.pumice", DIGITS))
    np.testing.assert_equal(results, expected)


@pytest.mark.parametrize("name", ["version-1/attention", "version-2/grouped-attention", "version-2/sizes"])
def test_a_stored_module_gives_its_stored_results(run, name, tmp_path):
    stored = np.load(ROOT / f"tests/modules/{name}.npz")
    inputs, expected = (
        {key.split()[3]: stored[key] for key in stored if key.startswith(f"0 main {role} ")} for role in ("in", "out")
    )
    results = results_of(run, ROOT / f"tests/modules/{name}.pumice", inputs, tmp_path)
    assert results.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(results[key], value, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minilm", "resnet50"])
def test_a_pretrained_model_matches_onnx_runtime_also_as_a_module(run, name, tmp_path):
    from sklearn.datasets import load_sample_images

    from examples.classify_image import exported_model, read_pixels
    from test_hub_models import minilm_path, reference_session, tokens_of

    if name == "minilm":
        path, inputs = minilm_path(), tokens_of(["Pumice floats.", "It is a light and porous volcanic rock."])
    else:
        pixels = read_pixels(load_sample_images().filenames[0])
        path, inputs = exported_model(), {"pixel_values": pixels[None].astype(np.float32)}
    pumice.load(path, "cpu").save(tmp_path / "saved.pumice")
    [expected] = reference_session(path).run(None, inputs)
    for model in (path, "saved.pumice"):
        [actual] = results_of(run, model, inputs, tmp_path).values()
        print(name, model, error := np.linalg.norm(actual - expected) / np.linalg.norm(expected))
        assert error < 1e-4


def test_the_cpu_is_listed(run):
    assert "cpu://0" in json.dumps(json.loads(run("pumice", "devices", "--json")))
