"""StableHLO text with no framework at hand: its forms, its faults, and models of several functions."""

import json
import re

import numpy as np
import pytest

import pumice
from small_models import command, model_bytes

X = np.array([[1, -2, 3], [4, 5, -6]], np.float32)
T = "tensor<2x3xf32>"


def main(body, result=T, arguments=f"%x: {T}"):
    return f"func.func @main({arguments}) -> ({result}) {{\n{body}\n}}\n"


def load(text, device="cpu", **options):
    return pumice.load(text if isinstance(text, bytes) else text.encode(), device, **options)


DOUBLE = main(f"  %0 = stablehlo.add %x, %x : {T}\n  return %0 : {T}")
TWO_FUNCTIONS = f"""
module @two {{
  func.func @scale(%x: {T}, %factor: {T}) -> {T} {{
    %0 = stablehlo.multiply %x, %factor : {T}
    return %0 : {T}
  }}
  func.func private @hidden(%x: {T}) -> {T} {{ return %x : {T} }}
  {DOUBLE}
}}"""


@pytest.mark.parametrize(
    "spelling",
    [
        DOUBLE.replace("\n", "\r\n").encode(),
        DOUBLE.encode("utf-8-sig"),
        f"// A comment: é\n\nmodule {{\n\t{DOUBLE} // another\n}} // with no line end".encode(),
        DOUBLE.replace("stablehlo.", "mhlo.").encode(),
    ],
)
def test_text_as_people_save_it_reads_the_same(spelling, tmp_path):
    (tmp_path / "model.txt").write_bytes(spelling)
    for source in (spelling, tmp_path / "model.txt"):
        np.testing.assert_array_equal(pumice.load(source, "cpu")(X), X * 2)


@pytest.mark.parametrize(
    ("elements", "type_", "expected"),
    [
        ("dense<[[1.5, -2e1], [0x7F800000, 3]]>", "2x2xf32", [[1.5, -20], [np.inf, 3]]),
        ('dense<"0x003C00C0">', "2xf16", [1, -2]),
        ('dense<"0x07000000">', "3xi32", [7, 7, 7]),
        ("dense<[-128, 255]>", "2xi8", [-128, -1]),
        ("dense<18446744073709551615>", "ui64", 2**64 - 1),
        ("dense<[true, false]>", "2xi1", [True, False]),
        ('dense<"0x0501">', "9xi1", [1, 0, 1, 0, 0, 0, 0, 0, 1]),
        ('dense<"0x010001">', "3xi1", [1, 0, 1]),
        ("dense<>", "0x3xf32", np.zeros((0, 3))),
        ("dense_resource<blob>", "2xi16", [1, 513]),
    ],
)
def test_constants(elements, type_, expected):
    tensor = f"tensor<{type_}>"
    text = main(f"%0 = stablehlo.constant {elements} : {tensor}\nreturn %0 : {tensor}", tensor, "")
    resources = '{-# dialect_resources: { builtin: { blob: "0x0200000001000102" } } #-}'
    np.testing.assert_array_equal(load(text + resources)(), expected)


# Operators that neither framework emits, or not in these forms.
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            f"""%0 = stablehlo.tuple %x, %x : tuple<{T}, {T}>
            %1 = stablehlo.get_tuple_element %0[1] : (tuple<{T}, {T}>) -> {T}
            %y = stablehlo.composite "my.twice" %1 {{decomposition = @twice, version = 1 : i32}} : ({T}) -> {T}""",
            X * 2,
        ),
        (
            f"""%y = "stablehlo.map"(%x, %x) ({{ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
              %0 = stablehlo.multiply %a, %b : tensor<f32>
              stablehlo.return %0 : tensor<f32>
            }}) {{dimensions = array<i64: 0, 1>}} : ({T}, {T}) -> {T}""",
            X * X,
        ),
        (
            f"""%y = "stablehlo.sort"(%x) ({{ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
              %0 = stablehlo.subtract %a, %b : tensor<f32>
              %1 = stablehlo.constant dense<0.0> : tensor<f32>
              %2 = stablehlo.compare GT, %0, %1 : (tensor<f32>, tensor<f32>) -> tensor<i1>
              stablehlo.return %2 : tensor<i1>
            }}) : ({T}) -> {T}""",
            -np.sort(-X),
        ),
        (
            f"""%0 = stablehlo.constant dense<[10.0, 20.0]> : tensor<2xf32>
            %y = chlo.broadcast_add %x, %0 {{broadcast_dimensions = array<i64: 0>}} : ({T}, tensor<2xf32>) -> {T}""",
            X + np.array([[10], [20]]),
        ),
        (
            f"""%0 = stablehlo.constant dense<[1.0, 2.0, 4.0]> : tensor<3xf32>
            %y = "stablehlo.batch_norm_inference"(%x, %0, %0, %0, %0) {{epsilon = 0.5 : f32, feature_index = 1 : i64}}
              : ({T}, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>, tensor<3xf32>) -> {T}""",
            (X - (c := np.array([1, 2, 4]))) / np.sqrt(c + 0.5) * c + c,
        ),
    ],
)
def test_rare_operators(body, expected):
    text = main(f"{body}\nreturn %y : {T}") + DOUBLE.replace("@main", "private @twice")
    np.testing.assert_allclose(load(text)(X), expected, 1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%x, %x", "%x, %z", 'line 2, column 26: expected a value that has been defined, but found "%z"'),
        ("%x, %x :", "%x, %x ;", "line 2, column 29: expected an operand"),
        (f"%x : {T}", "%x : tensor<2x3xflot>", "line 2, column 42: expected an element type"),
        (
            f"%x : {T}",
            "%x : tensor<3x2xf32>",
            r"line 2, column 3: stablehlo.add: f32\[3,2\] is declared for the result",
        ),
        ("%0 = stablehlo.add", "%x = stablehlo.add", 'line 2, column 3: the value "%x" is defined twice'),
        ("add %x, %x", "add %x", "line 2, column 3: stablehlo.add: there are 1 operands"),
        (
            "add %x, %x",
            "transpose %x, dims = [1, 1]",
            r"line 2, column 3: stablehlo.transpose: permutation is \[1, 1\]",
        ),
        ("add %x, %x", "constant dense<[[1.0, 2.0], [3.0]]>", "line 2, column 43: expected 3 items for axis 1"),
        ("add %x, %x", 'constant dense<"0x00">', r"line 2, column 33: 1 bytes are not the elements of f32\[2,3\]"),
        ("add %x, %x", "constant dense_resource<__elided__>", "line 2, column 3: .* left out of the text"),
        ("stablehlo.add %x, %x", "call @absent(%x)", 'line 2, column 3: func.call: there is no function "absent"'),
        (f"  return %0 : {T}\n", "", "line 3, column 1: the region ends without a return"),
        ("\n}\n", "", 'line 3, column 30: expected "}", but the text ends'),
    ],
)
def test_malformed_text_gives_its_line_and_column(old, new, message):
    text = DOUBLE.replace(old, new)
    if "declared" in message:
        text = text.replace(f"%0 : {T}", "%0 : tensor<3x2xf32>").replace(f"({T})", "(tensor<3x2xf32>)")
    with pytest.raises(pumice.ModelError, match=message):
        load(text)


def test_every_truncation_is_an_error_with_a_place():
    text = TWO_FUNCTIONS.strip()
    for length in range(len("module"), len(text)):
        with pytest.raises((pumice.ModelError, pumice.UnsupportedError), match=r"line \d+, column \d+"):
            load(text[:length])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ML\xefR\x0dStableHLO_v1.0.0\x00", r"bytecode.*as_text\(\)"),
        (DOUBLE.encode("utf-16"), "UTF-16"),
        (b"", "line 1"),
    ],
)
def test_what_is_not_utf8_text_says_so(content, message, tmp_path):
    (tmp_path / "model.mlir").write_bytes(content)
    with pytest.raises(pumice.ModelError, match=message):
        pumice.load(tmp_path / "model.mlir", "cpu")


def test_all_unsupported_operators_are_named_at_once():
    body = f"""%0 = stablehlo.custom_call @lapack_sgeqrf(%x) : ({T}) -> {T}
    %1 = "stablehlo.collective_permute"(%0) : ({T}) -> {T}
    return %1 : {T}"""
    with pytest.raises(
        pumice.UnsupportedError, match=r"collective_permute \(line 3.*custom call @lapack_sgeqrf \(line 2"
    ):
        load(main(body))


def doubling_calls(depth):
    call = "%{0} = call @f{1}(%{2}) : ({3}) -> {3}\n"
    bodies = [
        call.format("a", i + 1, "x", T) + call.format("b", i + 1, "a", T) + f"return %b : {T}" for i in range(depth)
    ]
    return "".join(main(body).replace("@main", f"@f{i}") for i, body in enumerate([*bodies, f"return %x : {T}"]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("module {" * 100_000, "nests more than 64"),
        ("module attributes {a = " + "[" * 100_000, "nests more than 64"),
        (main("", arguments="%x: " + "tuple<" * 100_000), "nests more than 64"),
        (main('"stablehlo.case"(%x) ({' * 100_000), "nests more than 64"),
        (main(f"%0 = call @main(%x) : ({T}) -> {T}\nreturn %0 : {T}"), "nest more than 64"),
        (main("", arguments="%x: tensor<65536x65536xf32>"), "more than 2147483647 elements"),
        pytest.param(doubling_calls(50), "over 1000000 operations", marks=pytest.mark.slow),
    ],
    ids=["modules", "lists", "tuples", "regions", "recursion", "elements", "calls"],
)
def test_text_past_a_limit_is_refused(text, message):
    with pytest.raises((pumice.ModelError, pumice.UnsupportedError), match=message):
        load(text)


def test_public_functions_are_the_models(device):
    model = load(TWO_FUNCTIONS, device)
    assert list(model.functions) == ["main", "scale"]
    np.testing.assert_array_equal(model(X), X * 2)
    np.testing.assert_array_equal(model.functions["scale"](X, factor=X), X * X)
    np.testing.assert_array_equal(model.scale(X, -X), -X * X)
    with pytest.raises(AttributeError, match="hidden"):
        model.hidden(X)


def test_options_choose_a_function_and_its_state():
    model = load(TWO_FUNCTIONS, function="scale", state={"result0": "x"})
    assert list(model.functions) == ["scale"]
    model.state["x"] = X
    model(X), model(X)
    np.testing.assert_array_equal(model.state["x"], X**3)
    with pytest.raises(pumice.InputError, match='no function named "hidden"; it has "main", "scale"'):
        load(TWO_FUNCTIONS, function="hidden")


def test_inputs_can_be_fixed_as_weights(device):
    weight = X.copy()
    model = load(TWO_FUNCTIONS, device, function="scale", weights={"x": weight})
    weight[...] = 0
    assert [info.name for info in model.inputs] == ["factor"]
    np.testing.assert_array_equal(model(X + 1), X * (X + 1))
    for weights, message in [({"y": X}, '"y" is no input'), ({"x": X[0]}, "number of axes differs")]:
        with pytest.raises(pumice.InputError, match=message):
            load(TWO_FUNCTIONS, device, weights=weights)


def test_the_command_runs_a_function_with_weights(tmp_path):
    (tmp_path / "model.mlir").write_text(TWO_FUNCTIONS)
    np.save(tmp_path / "x.npy", X)
    np.savez(tmp_path / "weights.npz", factor=X + 1)
    words = ["model.mlir", "--device", "cpu", "--json"]
    chosen = ["--function", "scale", "--weights", "weights.npz"]
    for options, expected in [([], X * 2), (chosen, X * (X + 1))]:
        report = json.loads(command("run", *words, *options, "--input", "x.npy", cwd=tmp_path))
        assert report["outputs"][0]["values"] == expected.tolist()
    assert json.loads(command("inspect", *words, cwd=tmp_path))["functions"] == ["main", "scale"]


def test_a_large_file_of_constants_reads(tmp_path):
    values = np.arange(1 << 20, dtype=np.int32)
    tensor = f"tensor<{values.size}xi32>"
    lines = [f'%0 = stablehlo.constant dense<"0x{values.tobytes().hex()}"> : {tensor}']
    lines += [f"%1 = stablehlo.constant dense<{values.tolist()}> : {tensor}", f"%2 = stablehlo.add %0, %1 : {tensor}"]
    (tmp_path / "large.mlir").write_text(main("\n".join([*lines, f"return %2 : {tensor}"]), tensor, ""))
    np.testing.assert_array_equal(pumice.load(tmp_path / "large.mlir", "cpu")(), values * 2)


def test_the_writer_refuses_a_small_type():
    model = load(model_bytes("g (float[2] x) => (float8e4m3fn[2] y) { y = Cast <to = 17> (x) }"))
    with pytest.raises(pumice.UnsupportedError, match="f8e4m3fn cannot be written"):
        model._mlir()


def test_names_stay_text_through_the_writer():
    name = 'a "b" \\ \n é}'
    escaped = re.sub(r'["\\\n]', lambda letter: f"\\{ord(letter[0]):02X}", name)
    model = load(DOUBLE.replace(f"%x: {T}", f'%x: {T} {{pumice.name = "{escaped}"}}'))
    assert [info.name for info in load(model._mlir()).inputs] == [name]


@pytest.mark.parametrize(
    ("form", "expected"),
    [("e5m0", [[np.inf, 4, -np.inf], [np.inf, 1, 0]]), ("e5m1", [[np.nan, 3, -np.inf], [np.nan, 1, 0]])],
)
def test_a_format_with_no_mantissa_has_no_nan(form, expected):
    text = main(f"  %0 = stablehlo.reduce_precision %x, format = {form} : {T}\n  return %0 : {T}")
    np.testing.assert_array_equal(load(text)(np.float32([[np.nan, 3.1, -1e6], [-np.nan, 1, 0]])), expected)


@pytest.mark.parametrize(("attributes", "step"), [("", 1), ("attributes {is_reverse = true}", -1)])
def test_a_scan_carries_values_along_an_axis(attributes, step):
    row = "tensor<2xf32>"
    body = f"""
      %start = stablehlo.constant dense<1.0> : {row}
      %0:2 = chlo.scan(%x) inits (%start) dimension=1 {attributes} {{
      ^bb0(%input: {row}, %carry: {row}):
        %sum = stablehlo.add %input, %carry : {row}
        %output = stablehlo.multiply %sum, %weights : {row}
        stablehlo.return %output, %sum : {row}, {row}
      }} : ({T}, {row}) -> ({T}, {row})
      return %0#0, %0#1 : {T}, {row}"""
    outputs, last = load(main(body, f"{T}, {row}", f"%x: {T}, %weights: {row}"))(X, X[:, 0].copy())
    np.testing.assert_array_equal(outputs, (1 + X[:, ::step].cumsum(1)[:, ::step]) * X[:, :1])
    np.testing.assert_array_equal(last, 1 + X.sum(1))
