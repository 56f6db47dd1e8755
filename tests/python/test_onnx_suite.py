"""The backend tests that come with the `onnx` package. Each must match, or be refused and expected to be."""

import json
import os
import random
import re
from collections import Counter
from functools import partial

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import pumice
from onnx_cases import CASES, DATA, NODES, SUITES, as_array, read_tensors
from small_models import ROOT

GPU_SAMPLE = set(random.Random(0).sample(list(CASES), 30))

# Patterns of whole names, by the reason that they are refused.
UNSUPPORTED = {
    "gradients": r"gradient_.*",
    "strings and images": r"(equal_string|string_|strnorm|regex_|image_decoder|ai_onnx_ml_label_encoder_).*",
}
# The outputs of these hold NumPy's random numbers, so only their types are compared.
RANDOM = r"bernoulli.*|training_dropout(_default)?(_mask)?"
# These have no f64 among their inputs and outputs, but compute in it.
DOUBLES_INSIDE = (
    r"pow_types_int(32|64)_float32|reduce_log_sum_exp_(empty_set|float16_large_sum)_expanded.*"
    r"|attention_local_window_gqa_rank4_mask_expanded|(mish|selu|softplus).*_expanded_ver29"
)


def inverse_transform(x, *_axis):
    y = np.fft.ifft(x[..., 0].astype(np.float64) + 1j * x[..., 1].astype(np.float64), axis=1)
    return [np.stack([y.real, y.imag], axis=-1).astype(np.float32)]


def mean_of_what_is_there(x):
    taps = [slice(start, start + 9, 2) for start in range(0, 25, 3)]
    return [np.array([[[[[x[0, 0, d, h, w].mean() for w in taps] for h in taps] for d in taps]]])]


def as_spelled_out(x, *, axis):
    shifted = x - x.max(axis, keepdims=True)
    return [shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))]


def rounded_once(*inputs, name):
    model = NODES[name].model
    wide = {port.name: x.astype(np.float64) for port, x in zip(model.graph.input, inputs, strict=True)}
    return [y.astype(np.float16) for y in ReferenceEvaluator(model).run(None, wide)]


def wrapped(x, *_like, dtype):
    return [as_array(x).astype(np.int8).astype(dtype)]


# Where the package's outputs are not what the specification gives, they are computed here.
CORRECTED = {
    r"dft_inverse(_opset19)?": inverse_transform,  # They have 1.9e-7 for 0, which is beyond their own tolerance.
    # It counts what a last window overhangs as padding, though the node has no pads. PyTorch and ONNX Runtime do not.
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": mean_of_what_is_there,
    # They expect LogSoftmax's accuracy of a graph that takes Log(1 + tiny), where the sum rounds to 1.
    **{
        rf"logsoftmax_small_log_probability_float(32|64)_axis_{axis}_expanded(_ver18)?": partial(
            as_spelled_out, axis=axis
        )
        for axis in (0, 1, -1)
    },
    # ONNX leaves floats out of range undefined, and what ml_dtypes makes of them depends on its version. Pumice wraps.
    **{
        rf"cast(like)?_FLOAT(16)?_to_{name.upper()}(_expanded)?": partial(wrapped, dtype=getattr(ml_dtypes, name))
        for name in ("int2", "uint2", "int4", "uint4")
    },
    # They are rounded to f16 at every step, which uses up their whole tolerance.
    **{
        rf"{name}(_expanded)?": partial(rounded_once, name=name)
        for name in ("attention_4d_fp16", "attention_4d_causal_fp16", "attention_4d_gqa_with_past_and_present_fp16")
    },
}


def is_unsupported(case):
    return any(re.fullmatch(pattern, case.split("/")[1]) for pattern in UNSUPPORTED.values())


def uses_doubles(graph):
    return any(port.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE for port in (*graph.input, *graph.output))


def as_value(value):
    """A sequence stays a list, and an empty optional None."""
    return [*map(as_array, value)] if isinstance(value, list) else None if value is None else as_array(value)


def paired_tensors(results, wanted):
    for (output, actual), expected in zip(results.items(), wanted, strict=True):
        if isinstance(expected, list):
            assert isinstance(actual, list), output
            yield from ((output, *pair) for pair in zip(actual, expected, strict=True))
        elif expected is None:
            assert actual is None, output
        else:
            yield output, actual, expected


def check(case, device):
    name, test = case.split("/")[1], CASES[case]
    model = pumice.load(test.model.SerializeToString(), device)
    for inputs, outputs in test.data_sets:
        results = model.run(*map(as_value, inputs))
        correction = next((mend for pattern, mend in CORRECTED.items() if re.fullmatch(pattern, name)), None)
        wanted = correction(*inputs) if correction else map(as_value, outputs)
        for output, actual, expected in paired_tensors(results, wanted):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), output
            if re.fullmatch(RANDOM, name):
                continue
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, expected, err_msg=output)
            else:  # The suite's own tolerances.
                rtol = max(test.rtol, 2**-6) if expected.dtype.name == "bfloat16" else test.rtol
                actual, expected = actual.astype(np.float64), expected.astype(np.float64)
                np.testing.assert_allclose(actual, expected, rtol=rtol, atol=test.atol, err_msg=output)
    if model.stats()["cpu_fallbacks"] and not re.fullmatch(DOUBLES_INSIDE, name):
        assert uses_doubles(test.model.graph)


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


def outcome(case):
    name = case.split("/")[1]
    reasons = (f"Refused: {reason}" for reason, pattern in UNSUPPORTED.items() if re.fullmatch(pattern, name))
    return next(reasons, "Run, but with other random numbers" if re.fullmatch(RANDOM, name) else "Match")


def test_the_manual_has_the_outcomes_that_the_tests_above_demand():
    columns = [Counter(outcome(case) for case in CASES if case.startswith(f"{suite}/")) for suite in SUITES]
    columns.insert(1, Counter(outcome(f"node/{name}") for name, case in NODES.items() if case.is_plain))
    rows = [(name, *(column[name] for column in columns)) for name, _ in sum(columns, Counter()).most_common()]
    rows = [("", "Node tests", "On plain numeric tensors", "Models"), ("---",) * 4, *rows]
    rows.append(("In all", *(column.total() for column in columns)))
    table = "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)

    manual = ROOT / "docs/operators.md"
    current = re.sub(r"(?<=test_onnx_suite.py -->\n\n)(\|.*\n)*", table, manual.read_text())
    if os.environ.get("PUMICE_UPDATE_DOCS"):
        manual.write_text(current)
    assert table in manual.read_text()
