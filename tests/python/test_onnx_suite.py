"""The backend tests that come with the `onnx` package. Each must match, or be refused and expected to be."""

import json
import os
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import pumice
from small_models import ROOT

DATA = Path(onnx.__file__).parent / "backend/test/data"
SUITES = ("node", "simple", "pytorch-converted", "pytorch-operator")
CASES = sorted(
    f"{suite}/{folder.name.removeprefix('test_')}" for suite in SUITES for folder in (DATA / suite).iterdir()
)
GPU_SAMPLE = set(random.Random(0).sample(CASES, 60))

# Patterns of whole names, by the reason that they are refused.
UNSUPPORTED = {
    "other domains": r"ai_onnx_ml_.*|ada(grad|m).*|(nesterov_)?momentum.*|gradient_.*",
    "strings and images": r"(equal_string|string_|strnorm|regex_|image_decoder).*",
    "sequences and optionals as inputs or outputs": r"identity_(opt|sequence)|if_(opt|seq)|loop1[36]_seq.*"
    r"|optional_get_element_(optional_.*|sequence)|optional_has_element_(empty_optional|optional|tensor)_input"
    r"|sequence_(insert|map)_.*|split_to_sequence_.*",
    "two meanings": r"resize_downsample_scales_(cubic|linear)_align_corners|maxunpool_export_with_output_shape",
}
# The stored outputs of these hold NumPy's random numbers, so only their types are compared.
RANDOM = r"bernoulli.*|training_dropout(_default)?(_mask)?"
# These have no f64 among their inputs and outputs, but compute in it.
DOUBLES_INSIDE = r"pow_types_int(32|64)_float32|reduce_log_sum_exp_empty_set_expanded"


def inverse_transform(x, *_axis):
    y = np.fft.ifft(x[..., 0].astype(np.float64) + 1j * x[..., 1].astype(np.float64), axis=1)
    return [np.stack([y.real, y.imag], axis=-1).astype(np.float32)]


def saturating_product(a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero):
    sums = (a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero)
    steps = sums * (a_scale.astype(np.float64) * b_scale / y_scale)
    return [np.clip(np.rint(steps) + y_zero, -128, 127).astype(np.int8)]


# Where the stored outputs contradict the specification, they are computed here.
CORRECTED = {
    r"dft_inverse(_opset19)?": inverse_transform,  # They have 1.9e-7 for 0, which is beyond their own tolerance.
    r"qlinearmatmul_.D_int8_.*": saturating_product,  # They wrap around.
}


def is_unsupported(case):
    return any(re.fullmatch(pattern, case.split("/")[1]) for pattern in UNSUPPORTED.values())


def read_tensors(folder, prefix):
    paths = sorted(folder.glob(f"{prefix}_*.pb"), key=lambda path: int(path.stem.split("_")[-1]))
    return [numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]


def uses_doubles(graph):
    return any(port.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE for port in (*graph.input, *graph.output))


def check(case, device):
    suite, name = case.split("/")
    folder = DATA / suite / f"test_{name}"
    model = pumice.load(folder / "model.onnx", device)
    for data in sorted(folder.glob("test_data_set_*")):
        inputs, outputs = read_tensors(data, "input"), read_tensors(data, "output")
        for pattern, reference in CORRECTED.items():
            outputs = reference(*inputs) if re.fullmatch(pattern, name) else outputs
        results = model.run(*inputs)
        for (output, actual), expected in zip(results.items(), outputs, strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), output
            if re.fullmatch(RANDOM, name):
                continue
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, expected, err_msg=output)
            else:  # The suite's own tolerances.
                rtol = 2**-6 if expected.dtype.name == "bfloat16" else 1e-3
                actual, expected = actual.astype(np.float64), expected.astype(np.float64)
                np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-7, err_msg=output)
    if model.stats()["cpu_fallbacks"] and not re.fullmatch(DOUBLES_INSIDE, name):
        assert uses_doubles(onnx.load(folder / "model.onnx").graph)


def matches_or_is_refused_as_expected(device, case):
    if is_unsupported(case):
        with pytest.raises(pumice.UnsupportedError):
            check(case, device)
    else:
        check(case, device)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.devices("cpu")
def test_on_the_cpu(device, case):
    matches_or_is_refused_as_expected(device, case)


@pytest.mark.parametrize("case", [pytest.param(c, marks=() if c in GPU_SAMPLE else pytest.mark.slow) for c in CASES])
@pytest.mark.devices("vulkan", "swiftshader", "opencl", pytest.param("plain", marks=pytest.mark.slow))
def test_on_a_gpu(device, case):
    matches_or_is_refused_as_expected(device, case)


LIGHT_MODELS = sorted(path.stem.removeprefix("light_") for path in DATA.glob("light/*.onnx"))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "squeezenet" else pytest.mark.slow) for n in LIGHT_MODELS]
)
@pytest.mark.devices(
    "cpu", "swiftshader", *(pytest.param(name, marks=pytest.mark.slow) for name in ("vulkan", "opencl", "plain"))
)
def test_a_light_model(device, name):
    model = pumice.load(DATA / f"light/light_{name}.onnx", device)
    (port,) = model.inputs
    count = np.prod(port.shape)
    (actual,) = model.run((np.arange(count) / count).astype(np.float32).reshape(port.shape)).values()
    (expected,) = read_tensors(DATA / "light", f"light_{name}_output")
    tolerances = json.loads((DATA / f"real/test_{name}/data.json").read_text())
    np.testing.assert_allclose(actual, expected, tolerances["rtol"], tolerances["atol"], strict=True)
    assert model.stats()["cpu_fallbacks"] == []


def is_plain(case):
    """Whether a node test has only standard operators on numeric tensors of whole bytes."""
    graph = onnx.load(DATA / case.replace("/", "/test_") / "model.onnx").graph
    types = {port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)}
    plain = {*range(1, onnx.TensorProto.UINT64 + 1), onnx.TensorProto.BFLOAT16} - {onnx.TensorProto.STRING}
    return types <= plain and not any(node.domain for node in graph.node)


def outcome(case):
    name = case.split("/")[1]
    reasons = (f"Refused: {reason}" for reason, pattern in UNSUPPORTED.items() if re.fullmatch(pattern, name))
    return next(reasons, "Run, but with other random numbers" if re.fullmatch(RANDOM, name) else "Match")


def test_the_manual_has_the_outcomes_that_the_tests_above_demand():
    nodes = [case for case in CASES if case.startswith("node/")]
    columns = [Counter(map(outcome, cases)) for cases in (filter(is_plain, nodes), nodes, set(CASES) - set(nodes))]
    rows = [(name, *(column[name] for column in columns)) for name, _ in columns[1].most_common()]
    rows = [("", "Plain node tests", "All node tests", "Models"), ("---",) * 4, *rows]
    rows.append(("In all", *(column.total() for column in columns)))
    table = "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)

    manual = ROOT / "docs/operators.md"
    current = re.sub(r"(?<=test_onnx_suite.py -->\n\n)(\|.*\n)*", table, manual.read_text())
    if os.environ.get("PUMICE_UPDATE_DOCS"):
        manual.write_text(current)
    assert table in manual.read_text()
