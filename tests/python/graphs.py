"""Small graphs in ONNX's text syntax, run through Pumice and through an independent reference."""

import ctypes
import mmap
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.parser
import onnxruntime

import pumice

# Bounds on the relative L2 error of one small graph.
TOLERANCES = {None: 2e-6, "f16": 1.5e-3}


@dataclass
class Graph:
    """`body` assigns `y`, and perhaps `y2`. Inputs and weights are arrays, or shapes to fill with random floats."""

    body: str
    inputs: dict
    weights: dict = field(default_factory=dict)

    def model(self, sizes=None):
        """A size in an input's shape may be a name, which `sizes` gives a value, or else the model leaves open."""
        outputs = ["y", "y2"] if "y2" in self.body else ["y"]
        graph = onnx.parser.parse_graph(f"graph () => () {{ {self.body} }}")
        graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in outputs)
        for name, given in self.inputs.items():
            is_shape = isinstance(given, tuple)
            dtype = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(np.float32) if is_shape else given.dtype)
            shape = [(sizes or {}).get(size, size) for size in given] if is_shape else given.shape
            graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, shape))
        graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in draw(self.weights, 1).items())
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=10)
        return onnx.shape_inference.infer_shapes(model).SerializeToString()

    def feed(self, **sizes):
        return draw(self.inputs, 2, sizes)


def draw(tensors, seed, sizes=None):
    random = np.random.default_rng(seed)

    def filled(given):
        if isinstance(given, tuple):
            return random.standard_normal([(sizes or {}).get(size, size) for size in given], np.float32)
        return np.asarray(given, np.float32 if isinstance(given, float) else None)

    return {name: filled(given) for name, given in tensors.items()}


def fenced(array):
    """A copy that kills the process if it is written, or read past its end."""
    pages = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), np.uint8)
    copy = memory[pages - array.nbytes : pages].view(array.dtype).reshape(array.shape)
    copy[...] = array
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    assert protect(memory.ctypes.data, pages, mmap.PROT_READ) == 0
    assert protect(memory.ctypes.data + pages, mmap.PAGESIZE, 0) == 0
    return copy


def reference(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(None, feed)


def assert_matches(results, expected, precision=None):
    for result, wanted in zip(results.values(), expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            assert np.linalg.norm(result - wanted) <= TOLERANCES[precision] * np.linalg.norm(wanted)
        else:
            np.testing.assert_array_equal(result, wanted)


def check(graph, device, precision=None, **sizes):
    """Runs the graph on the device alone, and returns the model's statistics."""
    model, feed = pumice.load(graph.model(), device=device, precision=precision), graph.feed(**sizes)
    results = model.run({name: fenced(array) for name, array in feed.items()})  # the CPU reads inputs where they lie
    assert_matches(results, reference(graph.model(), feed), precision)
    assert model.stats()["cpu_fallbacks"] == []
    return model.stats()


def is_emulated(uri):
    """Whether it is a software GPU, which is slow to build kernels."""
    return pumice.get_device(uri).info["type"] == "software"


def with_options(uri, options):
    place = uri if "://" in uri else f"{uri}://"
    return f"{place}{'&' if '?' in uri else '?'}{options}" if options else uri
