"""Takes module files apart and puts them together, by docs/module-format.md alone, and runs them elsewhere."""

import ctypes
import json
import struct
import subprocess
import sys

import numpy as np

import pumice
from small_models import ROOT

MAGIC = b"\x89PUMICE\n"
HEADER = struct.Struct("<8sI4xQQQQ8x")


def checksum(data):
    function = ctypes.CDLL(ROOT / ".dev/libraries/lib/libxxhash.so").XXH3_64bits
    function.restype = ctypes.c_uint64
    return function(bytes(data), ctypes.c_size_t(len(data)))


class Parts:
    def __init__(self, file):
        magic, self.version, size, manifest_bytes, data_offset, body_checksum = HEADER.unpack_from(file)
        assert (magic, size, body_checksum) == (MAGIC, len(file), checksum(file[64:]))
        self.manifest = json.loads(file[64 : 64 + manifest_bytes])
        self.data_offset = data_offset
        self.data = bytearray(file[data_offset:])

    def section(self, extent):
        return bytes(self.data[extent["offset"] :][: extent["bytes"]])

    def cases(self):
        return [case for function in self.manifest["functions"] for case in function.get("cases", [])]

    def graphs(self):
        return [json.loads(self.section(case["graph"])) for case in self.cases()]

    def replace_graph(self, case, graph):
        text = json.dumps(graph).encode()
        self.data += bytes(-len(self.data) % 64)
        case["graph"] = {"offset": len(self.data), "bytes": len(text)}
        self.data += text

    def sealed(self):
        manifest = json.dumps(self.manifest).encode()
        front = manifest + bytes(-(64 + len(manifest)) % 4096)
        body = front + self.data
        header = HEADER.pack(MAGIC, self.version, 64 + len(body), len(manifest), 64 + len(front), checksum(body))
        return header + struct.pack("<Q", checksum(header)) + body


def objects_in(value):
    """Every JSON object inside a value, the outer ones first."""
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(item)


def nodes_in(graphs):
    return [entry for entry in objects_in(graphs) if "op" in entry and "types" in entry]


def without_frameworks(path, calls):
    """Loads a module as `model` in a process that can import no framework, and gives the value of an expression."""
    script = f"""if True:
        import json, sys
        sys.modules.update(dict.fromkeys(["onnx", "onnxruntime", "torch", "tensorflow", "keras", "jax"]))
        import numpy as np, pumice
        model = pumice.load(sys.argv[1], "cpu")
        print(json.dumps({calls}, default=lambda array: np.asarray(array).tolist()))"""
    return json.loads(subprocess.check_output([sys.executable, "-c", script, path]))


def is_stored_as_graphs(path):
    return all("onnx" not in function for function in Parts(path.read_bytes()).manifest["functions"])


def outcome(model, feed):
    """A call's results, or None if the model refuses it."""
    try:
        return dict(model.run(feed))
    except pumice.InputError:
        return None


def assert_serves(module, feed, expected):
    """Floats may differ in their last digits, since a source may order its sums in another way for exact sizes."""
    shapes = {name: array.shape for name, array in feed.items()}
    try:
        results = module.run(feed)
    except pumice.InputError as error:
        raise AssertionError(f"the module refuses a call: {error}") from error
    for name, wanted in expected.items():
        result, message = results[name], f"{name} for {shapes}"
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape), message
        if wanted.dtype in (np.float32, np.float64):
            np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-5, err_msg=message)
        else:
            np.testing.assert_array_equal(
                *(x if x.dtype.kind in "biu" else np.float32(x) for x in (result, wanted)), message
            )
