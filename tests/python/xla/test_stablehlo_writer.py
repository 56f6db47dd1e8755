"""What the writer emits is valid for jaxlib, gives the same results under XLA, and reads back in."""

import jax
import numpy as np
import onnx.parser
import pytest
from jax.extend import backend
from jax.extend.mlir import ir
from jax.interpreters import mlir

import pumice
import pumice.jax
from jax_cases import CASES, floats, integers, transformer, transformer_loss, transformer_parameters
from small_models import ARITHMETIC, DIGITS, SEVEN, A, B


def under_xla(text, inputs):
    with mlir.make_ir_context():
        assert ir.Module.parse(text).operation.verify()
    cpu = backend.get_backend("cpu")
    executable = cpu.compile_and_load(text, cpu.devices()[:1])
    with jax.enable_x64():
        return executable.execute([jax.numpy.asarray(x) for x in inputs])


def assert_written_faithfully(model, inputs, tolerance=2e-5):
    inputs = [np.asarray(x, info.dtype) for x, info in zip(inputs, model.inputs, strict=True)]
    text = model._mlir([x.shape for x in inputs])
    expected = model.run(*inputs)
    read_back = pumice.load(text.encode(), "cpu").run(*inputs)
    assert list(read_back) == list(expected)
    for name, *others in zip(expected, read_back.values(), under_xla(text, inputs), strict=True):
        for other in others:
            np.testing.assert_allclose(
                np.asarray(other), expected[name], tolerance, tolerance, err_msg=name, strict=True
            )
    return text


def compiled(function, *arguments):
    jitted = pumice.jax.jit(function, "cpu")
    jitted(*arguments)
    return jitted.models[0], jax.tree.leaves(arguments)


@pytest.mark.parametrize("name", [name for name in CASES if name != "complex_movement"])
def test_every_primitive(name):
    function, *arguments = CASES[name]
    if name == "searches":  # run this way, XLA's maximum drops the NaNs that the specification keeps
        arguments = [np.nan_to_num(arguments[0])]
    assert_written_faithfully(*compiled(function, *arguments))


def test_inference_keeps_its_attention():
    text = assert_written_faithfully(
        *compiled(transformer, transformer_parameters(), integers(2, 9, low=0, high=30)), 1e-4
    )
    assert pumice.load(text.encode(), "cpu")._dump().count("= attention") == 2


def test_attention_with_bounds_shared_heads_a_cap_and_sinks():
    source = """<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>
        g (float[2,3,32] q, float[2,3,16] k, float[2,2,9,8] past, int32[2] last, float[4] sinks) => (float[2,3,32] y) {
          total = Constant <value = int32 {9}> ()
          y, keys, values = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, local_window_size = 4, softcap = 2.0>
            (q, k, k, past, past, last, total, , , , , sinks)
        }"""
    model = pumice.load(onnx.parser.parse_model(source).SerializeToString(), "cpu")
    assert_written_faithfully(model, [floats(2, 3, 32), floats(2, 3, 16), floats(2, 2, 9, 8), [8, 4], floats(4)])


def test_a_training_step():
    def step(parameters, tokens):
        loss, gradients = jax.value_and_grad(transformer_loss)(parameters, tokens)
        return loss, jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, parameters, gradients)

    assert_written_faithfully(*compiled(step, transformer_parameters(), integers(2, 9, low=0, high=30)), 1e-4)


def test_onnx_models():
    assert_written_faithfully(pumice.load(DIGITS, "cpu"), [np.load(SEVEN)])
    assert_written_faithfully(pumice.load(ARITHMETIC, "cpu"), [A, B])


def test_16_bit_floats():
    x = floats(1, 6, 2, 8).astype(np.float16)
    assert_written_faithfully(*compiled(lambda x: jax.nn.gelu(jax.nn.softmax(x @ x.mT) @ x).sum(1), x), 1e-2)


def test_open_sizes_are_refused():
    with pytest.raises(pumice.UnsupportedError, match=r'fixed shapes, but "a" is f32\[rows,3\]'):
        pumice.load(ARITHMETIC, "cpu")._mlir()
