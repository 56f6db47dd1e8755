"""The builder as the front ends in Python see it."""

import numpy as np
import pytest

import pumice
from pumice import _graph, _native
from pumice._native import DType


def model_of(build, inputs, starts_exact=False, size_inputs=()):
    source = _graph.make_source(inputs, [("y", DType.f32, None)], build, starts_exact, size_inputs)
    model = _native.assemble([(b"main", source, "")], [], [], _native.get_device("cpu", True), _native.Precision.model)

    def call(*values):
        (result,) = model.start([(name.encode(), dtype, x) for (name, dtype, _), x in zip(inputs, values, strict=True)])
        y = np.empty(result.shape, np.float32)
        result.copy_to(y)
        return y.tolist()

    return call


VECTOR = [("x", DType.f32, ["n"])]


def ones(count):
    return np.ones(count, np.float32)


def test_a_value_that_outlives_its_build_is_refused():
    kept = []
    _graph.rehearse(lambda builder: kept.extend([builder, builder.iota(3)]))
    builder, value = kept
    for use in (
        lambda: value.shape,
        lambda: value + 1,
        lambda: builder.iota(2),
        lambda: _graph.concat([value], 0),
        lambda: _graph.rehearse(lambda other: other.iota(3) + value),
    ):
        with pytest.raises(TypeError):
            use()


def test_a_size_that_is_needed_as_a_number_is_compiled_for():
    call = model_of(lambda _, inputs: [inputs[0] * 2 ** int(inputs[0].shape[0])], VECTOR)
    assert [call(ones(count)) for count in (1, 3, 1)] == [[2], [8, 8, 8], [2]]


def test_a_value_that_is_needed_as_a_number_is_compiled_for():
    def build(builder, inputs):
        return [builder.full([round(builder.require_constant(inputs[0])[0])], 1, DType.f32)]

    call = model_of(build, [("x", DType.f32, [1])])
    assert [call(ones(1) * count) for count in (2, 1)] == [[1, 1], [1]]


def test_a_number_that_only_a_run_can_tell_is_unsupported():
    def build(builder, inputs):
        return [inputs[0] * builder.require_constant(inputs[0].sum([0]))[0]]

    with pytest.raises(pumice.UnsupportedError, match="depends on data"):
        model_of(build, [("x", DType.f32, [1000])])(ones(1000))


def test_a_model_error_from_python_is_tried_again_with_exact_sizes():
    def build(_, inputs):
        if not isinstance(inputs[0].shape[0], int) or inputs[0].shape[0] > 2:
            raise pumice.ModelError("too long")
        return inputs

    call = model_of(build, [("x", DType.f32, None)])
    assert call(ones(2)) == [1, 1]
    with pytest.raises(pumice.InputError, match="too long"):
        call(ones(3))


def test_any_other_exception_passes_through():
    with pytest.raises(ZeroDivisionError):
        model_of(lambda *_: 1 // 0, VECTOR)


def test_a_long_input_of_sizes_is_compiled_for_twice():
    builds = []

    def build(builder, inputs):
        builds.append(sizes := builder.require_sizes(inputs[0]))
        return [builder.full([sizes[-1] - sizes[0]], 1, DType.f32)]

    call = model_of(build, [("sizes", DType.i64, [50_000])], True, ["sizes"])
    for size in (2, 2, 3, 5):
        assert call(np.repeat(np.array([size, 2 * size], np.int64), 25_000)) == [1] * size
    assert len(builds) == 2
