"""Pretrained models from Hugging Face against ONNX Runtime, and the examples that use them."""

import functools
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import pumice
from small_models import ROOT

MINILM = "Xenova/all-MiniLM-L6-v2"
PRECISIONS = pytest.mark.parametrize(("precision", "bound"), [(None, 1e-4), ("f16", 1e-2)])


@functools.cache
def minilm_path():
    return hf_hub_download(MINILM, "onnx/model.onnx")


@functools.cache
def reference_session(path):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def assert_matches_onnx_runtime(model, path, inputs, bound):
    [actual], [expected] = model.run(inputs).values(), reference_session(path).run(None, inputs)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) < bound
    assert model.stats()["cpu_fallbacks"] == []


def tokens_of(texts):
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {name: np.array([getattr(text, field) for text in encoded]) for name, field in fields.items()}


def run_example(name, *arguments):
    return subprocess.check_output([sys.executable, ROOT / "examples" / name, *arguments], text=True).splitlines()


@PRECISIONS
def test_minilm_matches_onnx_runtime(device, precision, bound):
    model = pumice.load(minilm_path(), device, precision=precision)
    for texts in (["Pumice floats."], ["A short one.", ("Two parts,", "so that both token types are in use here.")]):
        assert_matches_onnx_runtime(model, minilm_path(), tokens_of(texts), bound)


@pytest.mark.devices("cpu", "vulkan")
@pytest.mark.parametrize(
    "lengths",
    [(1, 2, 3, 5, 8, 13, 21, 34, 128), pytest.param(range(1, 129), marks=pytest.mark.slow)],
    ids=["some", "all"],
)
def test_minilm_compiles_no_kernel_once_per_length(device, lengths):
    model, random = pumice.load(minilm_path(), device), np.random.default_rng(0)
    counts = []
    for length in lengths:
        ids = random.integers(1000, 30000, (1, length))
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        assert_matches_onnx_runtime(model, minilm_path(), inputs, 1e-4)
        counts.append(model.stats()["kernels_compiled"])
    assert len(set(counts)) <= 5
    assert counts[-1] <= 4 * counts[0]


def test_semantic_search_finds_a_line_that_shares_no_word_with_the_query():
    lines = run_example("semantic_search.py", "What can I cook tonight?")
    assert len(lines) == 3
    assert "lentils" in lines[0]


@pytest.fixture(scope="module")
def photograph():
    from sklearn.datasets import load_sample_images

    return next(name for name in load_sample_images().filenames if name.endswith("china.jpg"))


@pytest.mark.slow
@PRECISIONS
def test_resnet50_matches_onnx_runtime(device, precision, bound, photograph):
    from examples.classify_image import exported_model, read_pixels

    inputs = {"pixel_values": read_pixels(photograph)[None].astype(np.float32)}
    assert_matches_onnx_runtime(
        pumice.load(exported_model(), device, precision=precision), exported_model(), inputs, bound
    )


@pytest.mark.slow
def test_the_image_classifier_agrees_with_transformers(photograph):
    from transformers import pipeline

    expected = pipeline("image-classification", "microsoft/resnet-50")(photograph)[0]
    percentage, label = run_example("classify_image.py", photograph)[1].split("%")
    assert label.strip() == expected["label"]
    assert float(percentage) / 100 == pytest.approx(expected["score"], abs=0.1)  # the two resize a little differently
