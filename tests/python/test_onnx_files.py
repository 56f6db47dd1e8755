"""ONNX files as people really have them: damaged, mistaken, unsorted, or with their weights elsewhere."""

import os
import zipfile

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.parser import parse_model

import pumice

X = np.arange(4, dtype=np.float32)
WEIGHTS = np.array([1, -2, 3, 0.5], np.float32)


def parse(text, opset=20):
    return parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {text}')


def load(model):
    return pumice.load(model.SerializeToString(), "cpu")


def weighted(tensor=None):
    model = parse("g (float[4] x) => (float[4] y) { y = Mul(x, w) }")
    model.graph.initializer.append(tensor or numpy_helper.from_array(WEIGHTS, "w"))
    return model


def save_with_external_data(path, **entries):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[4], data_location=TensorProto.EXTERNAL)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(weighted(tensor).SerializeToString())
    return path


def assert_multiplies_by_weights(path):
    np.testing.assert_array_equal(pumice.load(path, "cpu").run(X)["y"], X * WEIGHTS)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "PyTorch checkpoint"),
        (b'\x02\0\0\0\0\0\0\0{"a": 1}', "safetensors"),
        (b"<!DOCTYPE html><html></html>", "web page"),
        (b"some notes\n", "another format"),
        (numpy_helper.from_array(WEIGHTS).SerializeToString(), "not an ONNX model"),
    ],
)
def test_another_kind_of_file_is_named_for_what_it_is(tmp_path, contents, cause):
    (tmp_path / "mödel 1.onnx").write_bytes(contents)
    with pytest.raises(pumice.ModelError, match=f"mödel 1.onnx.*{cause}"):
        pumice.load(tmp_path / "mödel 1.onnx", "cpu")


def test_a_zip_archive_is_named_as_one(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("data.pkl", "")
    with pytest.raises(pumice.ModelError, match=r"model\.pt.*zip archive"):
        pumice.load(tmp_path / "model.pt", "cpu")


@pytest.mark.parametrize(("make", "cause"), [(str, "No such file"), (os.mkdir, "folder"), (os.mkfifo, "not a regular")])
def test_a_path_that_is_no_file_is_refused(tmp_path, make, cause):
    make(tmp_path / "model")
    with pytest.raises(pumice.ModelError, match=f"{tmp_path.name}/model.*{cause}"):
        pumice.load(tmp_path / "model", "cpu")


def test_a_model_that_is_cut_anywhere_is_refused():
    model = weighted()
    del model.opset_import[1]
    whole = model.SerializeToString()
    for length in range(len(whole)):
        with pytest.raises(pumice.ModelError):
            pumice.load(whole[:length], "cpu")


def test_a_damaged_byte_gives_a_model_or_an_error():
    whole = parse("""g (float[1,2,4,4] x) => (float[?,?] y) <float[1,2,1,1] w = {1, 2}, int64[2] shape = {2, -1}> {
        c = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, w)
        p = MaxPool <kernel_shape = [2, 2]> (c)
        r = Reshape(p, shape)
        y = Softmax <axis = 1> (r)
    }""").SerializeToString()
    refused = 0
    for position in range(len(whole)):
        for byte in (0, 3, 0x7F, 0xFF):
            try:
                pumice.load(whole[:position] + bytes([byte]) + whole[position + 1 :], "cpu")
            except (pumice.ModelError, pumice.UnsupportedError):
                refused += 1
    assert refused > len(whole)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y) y = Relu(a)", r'node "\w" \(\w+\): it is part of a cycle'),
        ("y = Add(x, missing)", r'node "y" \(Add\): nothing defines the value "missing"'),
        ("y = Relu(x) y = Abs(x)", r'node "y" \(Abs\): its output "y" is defined twice'),
        ("a = Relu(x)", 'nothing defines the value "y"'),
        ("y = Shape(x)", r'the output "y" is declared as f32, but is i64\[2\]'),
        ("y = Add(x)", r"\(Add\): input 1 is missing"),
        ("y = Relu(x, x)", r"\(Relu\): there are 2 inputs, but the most is 1"),
        ("a, y = Relu(x)", r"\(Relu\): output 1 is used"),
        ("y = Softmax <axis = 2> (x)", r"\(Softmax\): f32\[2,3\] has no axis 2"),
        ('y = Softmax <axis = "last"> (x)', 'the attribute "axis" must be an integer'),
        ("y = Softmax <axes = 0> (x)", r'\(Softmax\): the operator has no attribute "axes"; it has axis$'),
        ("y = Relu <alpha = 0.1> (x)", 'no attribute "alpha"; it has none'),
        ("y = Softmax <axis = 0, axis = 1> (x)", 'the attribute "axis" is given twice'),
        ("i = Cast <to = 7> (x) y = HardSigmoid(i)", r"\(HardSigmoid\): input 0 is i64\[2,3\], but must hold floats"),
        ("y = And(x, x)", "input 0 is .*, but must hold booleans"),
        ("y = Gather(x, x)", "input 1 is .*, but must hold integers"),
        ("b = Equal(x, x) y = Add(b, b)", "input 0 is .*, but must hold numbers"),
        ("y = Concat(x, x)", 'the attribute "axis" is missing'),
        ("y = MatMul(x, x)", r"\(MatMul\): f32\[2,3\] cannot be multiplied by f32\[2,3\]"),
        ("y = Transpose <perm = [0, 0]> (x)", "axis 0 is named twice"),
        ("y = ReduceSum <axes = [0]> (x)", '"axes" is an attribute before opset 13'),
        ("s = Constant <value_ints = [4, -1]> () y = Reshape(x, s)", r"f32\[2,3\] cannot be reshaped to \[4,-1\]"),
        ("i = Constant <value_int = 2> () y = Gather(x, i)", "index 2 is out of range"),
        ("i = Cast <to = 7> (x) y = Add(x, i)", "element types must match"),
        ('y = Einsum <equation = "ijk"> (x)', r'the term "ijk" does not suit f32\[2,3\]'),
        ("y = MaxPool <kernel_shape = [2]> (x)", "a window of 1 axes cannot slide"),
        ("s = Constant <value_ints = [1000000]> () f = ConstantOfShape(s) y = Resize(x, , f)", "too long for sizes"),
        (f"n = Constant <value_int = {2**62}> () y = DFT(x, n)", f"the length of the transform is {2**62}"),
        (
            f"b = Constant <value_int = {2**62}> () n = Constant <value_int = -2> () "
            "f = Constant <value_float = 1.0> () y = MelWeightMatrix(b, n, b, f, f)",
            "the length of the transform is -2",
        ),
    ],
)
def test_an_invalid_graph_is_refused_by_its_node(body, message):
    with pytest.raises(pumice.ModelError, match=message):
        load(parse(f"g (float[2,3] x) => (float[?,?] y) {{ {body} }}"))


def test_every_attribute_and_input_type_that_onnx_allows_gets_past_the_check_of_names_and_kinds():
    for schema in onnx.defs.get_all_schemas_with_history():
        allowed = {constraint.type_param_str: constraint.allowed_type_strs for constraint in schema.type_constraints}
        for wanted in ("tensor(float)", "tensor(int32)", "tensor(bool)") if schema.domain == "" else ():
            choices = [allowed.get(port.type_str, [port.type_str]) for port in schema.inputs]
            types = [wanted if wanted in choice else min(choice, key=len) for choice in choices]
            if not all(name.startswith("tensor") for name in types):
                continue
            ports = ", ".join(f"{name[7:-1]}[2] x{i}" for i, name in enumerate(types))
            model = parse(f"g ({ports}) => (float y) {{}}", max(schema.since_version, 6))
            inputs = [port.name for port in model.graph.input]
            model.graph.node.append(helper.make_node(schema.name, inputs, ["y"], **dict.fromkeys(schema.attributes, 1)))
            try:
                load(model)
            except (pumice.ModelError, pumice.UnsupportedError) as error:
                assert "has no attribute" not in str(error) and "but must hold" not in str(error)


def test_all_unsupported_operators_are_listed_at_once():
    model = parse("""
        g (float[2] x, bool c) => (float[2] y) {
            a = Alpha(x)
            b = local.outer(a)
            unused = Unneeded(x)
            y = If(c) <then_branch = t () => (float[2] r) { r = vendor.Beta(b) },
                       else_branch = e () => (float[2] r) { r = Alpha(b) }>
        }
        <domain: "local", opset_import: ["": 20]> outer (p) => (q) { q = Gamma(p) }""")
    with pytest.raises(pumice.UnsupportedError, match=r"unsupported operators: Alpha, Gamma, vendor\.Beta$"):
        load(model)


@pytest.mark.parametrize("opset", [0, 30])
def test_an_opset_whose_meaning_is_unknown_is_refused(opset):
    with pytest.raises(pumice.UnsupportedError, match=f"opset {opset}, but only 1 to 29"):
        load(parse("g (float[2] x) => (float[2] y) { y = Selu(x) }", opset))


def chain_of_functions(count, body):
    header = '<domain: "local", opset_import: ["": 20, "local": 1]>'
    functions = "".join(f"{header} f{i} (p) => (q) {{ {body.format(f'local.f{i + 1}')} }}" for i in range(count))
    last = f"{header} f{count} (p) => (q) {{ q = Relu(p) }}"
    return parse(f"g (float[2] x) => (float[2] y) {{ y = local.f0(x) }} {functions} {last}")


@pytest.mark.parametrize(
    ("count", "body", "error", "message"),
    [
        (1, "q = local.f0(p)", pumice.ModelError, "calls itself"),
        (100, "q = {0}(p)", pumice.UnsupportedError, "more than 64 deep"),
        (50, "a = {0}(p) q = {0}(a)", pumice.UnsupportedError, "over 2000000 nodes"),
    ],
)
def test_functions_that_expand_without_bound_are_refused(count, body, error, message):
    with pytest.raises(error, match=message):
        load(chain_of_functions(count, body))


def nested_branches(depth):
    body = f"v{depth} = Neg(x)"
    for level in reversed(range(depth)):
        taken = f"then_branch = t () => (float[4] v{level + 1}) {{ {body} }}"
        body = f"v{level} = If(c) <{taken}, else_branch = e () => (float[4] other) {{ other = Identity(x) }}>"
    return parse(f"g (float[4] x, bool c) => (float[4] v0) {{ {body} }}")


def test_graphs_nest_up_to_the_stated_limit():
    model = load(nested_branches(30))
    np.testing.assert_array_equal([model.run(X, True)["v0"], model.run(X, False)["v0"]], [-X, X])
    deeper = nested_branches(30)
    innermost = deeper.graph
    while innermost.node[0].attribute:
        innermost = innermost.node[0].attribute[0].g
    innermost.node[0].attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g.CopyFrom(nested_branches(5).graph)
    with pytest.raises(pumice.UnsupportedError, match="more than 30 deep"):
        load(deeper)


def test_a_long_chain_of_nodes_may_come_in_any_order():
    count = 5001
    nodes = [helper.make_node("Identity" if i else "Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(count))]
    model = parse(f"g (float[4] v0) => (float[4] v{count}) {{}}")
    model.graph.node.extend(nodes)
    np.testing.assert_array_equal(load(model).run(X)[f"v{count}"], -X)


def test_an_initializer_that_is_listed_as_an_input_is_not_one():
    model = weighted()
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [4]))
    assert [info.name for info in load(model).inputs] == ["x"]


def test_declared_dimensions_are_reported():
    model = parse("g (float[batch,3,?,5] x) => (float[batch,3,?,?] y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_value = -1
    assert load(model).inputs[0].shape == ("batch", 3, None, None)


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "f2", "f4", "f8"]
)
def test_a_tensor_may_be_in_the_typed_fields(dtype):
    values = np.array([0, 1, -2, 100]).astype(dtype)
    code = helper.np_dtype_to_tensor_dtype(values.dtype)
    model = parse("g () => (float[4] w) {}")
    model.graph.output[0].type.tensor_type.elem_type = code
    model.graph.initializer.append(helper.make_tensor("w", code, [4], values.tolist()))
    np.testing.assert_array_equal(load(model).run()["w"], values, strict=True)


@pytest.mark.parametrize(
    ("dims", "message"), [([5], "takes 20 bytes, but has 16"), ([-4], "negative"), ([2**62, 4], "64")]
)
def test_a_tensor_whose_data_does_not_fit_its_shape_is_refused(dims, message):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims, raw_data=WEIGHTS.tobytes())
    with pytest.raises(pumice.ModelError, match=f'tensor "w": .*{message}'):
        load(weighted(tensor))


def test_external_data_loads_as_the_onnx_package_saves_it(tmp_path):
    onnx.save(weighted(), tmp_path / "m.onnx", save_as_external_data=True, location="wéights 1.bin", size_threshold=0)
    assert_multiplies_by_weights(tmp_path / "m.onnx")


def test_external_data_may_be_unaligned_and_in_a_subfolder(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/w.bin").write_bytes(b"odd" + WEIGHTS.tobytes() + b"more")
    save_with_external_data(tmp_path / "m.onnx", location="./data/w.bin", offset=3)
    monkeypatch.chdir(tmp_path)
    assert_multiplies_by_weights("m.onnx")


def test_a_hugging_face_cache_loads(tmp_path):
    save_with_external_data(tmp_path / "blobs/1a2b", location="model.onnx_data")
    (tmp_path / "blobs/3c4d").write_bytes(WEIGHTS.tobytes())
    snapshot = tmp_path / "snapshots/main/onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/1a2b")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/3c4d")
    assert_multiplies_by_weights(snapshot / "model.onnx")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../outside.bin"}, "outside the model's folder"),
        ({"location": "sub/../../outside.bin"}, "outside the model's folder"),
        ({"location": "{}/outside.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "link that leaves the model's folder"),
        ({"location": "up/outside.bin"}, "link that leaves the model's folder"),
        ({"location": "absent.bin"}, r"absent\.bin.*No such file"),
        ({"location": "w.bin", "offset": 4}, "has only 16 bytes"),
        ({"location": "w.bin", "offset": 2**64 - 4}, "has only 16 bytes"),
        ({"location": "w.bin", "length": 8}, "takes 16 bytes, but has 8"),
        ({"location": "w.bin", "offset": -1}, "not a count of bytes"),
        ({"location": ""}, "no location"),
    ],
)
def test_bad_external_data_is_refused(tmp_path, entries, message):
    folder = tmp_path / "model"
    path = save_with_external_data(folder / "m.onnx", **{**entries, "location": entries["location"].format(tmp_path)})
    for file in (tmp_path / "outside.bin", folder / "w.bin"):
        file.write_bytes(WEIGHTS.tobytes())
    (folder / "link.bin").symlink_to("../outside.bin")
    (folder / "up").symlink_to("..")
    with pytest.raises(pumice.ModelError, match=f'tensor "w": .*{message}'):
        pumice.load(path, "cpu")


def test_external_data_needs_the_models_path(tmp_path):
    path = save_with_external_data(tmp_path / "m.onnx", location="w.bin")
    with pytest.raises(pumice.ModelError, match="must be loaded by its path"):
        pumice.load(path.read_bytes(), "cpu")
