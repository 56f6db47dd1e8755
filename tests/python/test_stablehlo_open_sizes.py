"""StableHLO text with `?` dimensions, with no framework at hand."""

import numpy as np
import pytest

import pumice

V = "tensor<?xf32>"
LIST = "tensor<1xi32>"
# %n and %list are the length of %x.
PRELUDE = f"""
  %n = stablehlo.get_dimension_size %x, dim = 0 : ({V}) -> tensor<i32>
  %list = stablehlo.reshape %n : (tensor<i32>) -> {LIST}
  %zeros = stablehlo.constant dense<0> : {LIST}
  %ones = stablehlo.constant dense<1> : {LIST}
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
"""
ADD = """func.func private @add(%a: tensor<f32>, %b: tensor<f32>) -> tensor<f32> {
  %0 = stablehlo.add %a, %b : tensor<f32>
  return %0 : tensor<f32>
}"""


def load(body, device="cpu", arguments=f"%x: {V}"):
    return pumice.load(
        f"func.func @main({arguments}) -> {V} {{{PRELUDE}{body}\nreturn %y : {V}\n}}{ADD}".encode(), device
    )


CASES = {
    "iota": (
        f"""%0 = stablehlo.dynamic_iota %list, dim = 0 : ({LIST}) -> {V}
        %y = stablehlo.multiply %x, %0 : {V}""",
        lambda x: x * np.arange(len(x)),
    ),
    "running_total": (
        f"""%0 = stablehlo.subtract %list, %ones : {LIST}
        %1 = stablehlo.concatenate %0, %zeros, dim = 0 : ({LIST}, {LIST}) -> tensor<2xi32>
        %2 = stablehlo.reshape %1 : (tensor<2xi32>) -> tensor<1x2xi32>
        %y = stablehlo.custom_call @stablehlo.dynamic_reduce_window(%x, %zero, %list, %ones, %ones, %ones, %2)
          {{called_computations = [@add]}}
          : ({V}, tensor<f32>, {LIST}, {LIST}, {LIST}, {LIST}, tensor<1x2xi32>) -> {V}""",
        np.cumsum,
    ),
    "pad": (
        f"""%0 = stablehlo.negate %ones : {LIST}
        %y = stablehlo.dynamic_pad %x, %zero, %0, %list, %zeros : ({V}, tensor<f32>, {LIST}, {LIST}, {LIST}) -> {V}""",
        lambda x: np.pad(x, (0, len(x)))[1:],
    ),
    "length_from_data": (
        f"""%0 = stablehlo.constant dense<0> : tensor<i32>
        %1 = stablehlo.dynamic_broadcast_in_dim %zero, %list, dims = [] : (tensor<f32>, {LIST}) -> {V}
        %2 = stablehlo.compare GT, %x, %1 : ({V}, {V}) -> tensor<?xi1>
        %3 = stablehlo.convert %2 : (tensor<?xi1>) -> tensor<?xi32>
        %4 = stablehlo.reduce(%3 init: %0) applies stablehlo.add across dimensions = [0]
          : (tensor<?xi32>, tensor<i32>) -> tensor<i32>
        %5 = stablehlo.reshape %4 : (tensor<i32>) -> {LIST}
        %y = stablehlo.real_dynamic_slice %x, %zeros, %5, %ones : ({V}, {LIST}, {LIST}, {LIST}) -> {V}""",
        lambda x: x[: (x > 0).sum()],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_one_compilation_and_one_module_serve_every_size(device, name, tmp_path):
    body, expected = CASES[name]
    model = load(body, device)
    model.save(tmp_path / "m.pumice")
    saved = pumice.load(tmp_path / "m.pumice", "cpu")
    for length in (5, 1, 70):
        x = np.arange(length, dtype=np.float32) % 4 - 1
        for each in (model, saved):
            np.testing.assert_array_equal(each(x), expected(x))
    assert model.stats()["specializations"] == 1


def test_an_input_may_be_empty(tmp_path):
    model = load(CASES["iota"][0])
    model.save(tmp_path / "m.pumice")
    for each in (model, pumice.load(tmp_path / "m.pumice", "cpu")):
        assert each(np.zeros(0, np.float32)).shape == (0,)


def region(operation, result="f32"):
    return f"""{{ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
      %c = stablehlo.{operation} %a, %b : (tensor<f32>, tensor<f32>) -> tensor<{result}>
      stablehlo.return %c : tensor<{result}> }}"""


def summed(name, start, padding, size):
    return f"""%{name} = "stablehlo.reduce_window"(%x, %{start}) ({region("add")})
      {{window_dimensions = array<i64: {size}>, window_strides = array<i64: 2>,
      padding = dense<[{list(padding)}]> : tensor<1x2xi64>}} : ({V}, tensor<f32>) -> {V}"""


def convolved(padding, size):
    image, weights = "tensor<1x?x1xf32>", f"tensor<{size}x1x1xf32>"
    return f"""%0 = stablehlo.concatenate %ones, %list, %ones, dim = 0 : ({LIST}, {LIST}, {LIST}) -> tensor<3xi32>
    %1 = stablehlo.dynamic_reshape %x, %0 : ({V}, tensor<3xi32>) -> {image}
    %w = stablehlo.constant dense<1.0> : {weights}
    %2 = stablehlo.convolution(%1, %w) dim_numbers = [b, 0, f]x[0, i, o]->[b, 0, f],
      window = {{stride = [2], pad = [{list(padding)}]}} {{batch_group_count = 1 : i64, feature_group_count = 1 : i64}}
      : ({image}, {weights}) -> {image}
    %y = stablehlo.reduce(%2 init: %zero) applies stablehlo.add across dimensions = [0, 2]
      : ({image}, tensor<f32>) -> {V}"""


def windows_of(x, padding, size):
    padded = [x[i] if 0 <= i < len(x) else 0 for i in range(-padding[0], len(x) + padding[1])]
    return [padded[start : start + size] for start in range(0, len(padded) - size + 1, 2)]


@pytest.mark.parametrize(("padding", "size"), [((0, 0), 5), ((1, 1), 4), ((0, 0), 1), ((-3, 4), 2), ((-1, -1), 2)])
@pytest.mark.parametrize("kind", ["convolution", "pool", "gathered"])
def test_a_module_serves_an_axis_that_is_too_short_for_its_window(kind, padding, size, tmp_path):
    bodies = {
        "convolution": convolved(padding, size),
        "pool": summed("y", "zero", padding, size),
        # No pool starts from a value that is computed.
        "gathered": f"""%0 = stablehlo.reduce(%x init: %zero) applies stablehlo.multiply across dimensions = [0]
          : ({V}, tensor<f32>) -> tensor<f32> {summed("y", "0", padding, size)}""",
    }
    model = load(bodies[kind])
    model.save(tmp_path / "m.pumice")
    saved = pumice.load(tmp_path / "m.pumice", "cpu")
    for length in (9, *range(7)):
        x = np.arange(1, length + 1, dtype=np.float32)
        for each in (model, saved):
            assert each(x).numpy().tolist() == [sum(window) for window in windows_of(x, padding, size)], length
        if length == 9:
            assert saved.stats() == model.stats()


def test_a_module_serves_the_gradient_of_a_pool_that_has_no_windows(tmp_path):
    model = load(f"""{summed("0", "zero", (0, 0), 3)}
    %y = "stablehlo.select_and_scatter"(%x, %0, %zero) ({region("compare GE,", "i1")}, {region("add")})
      {{window_dimensions = array<i64: 3>, window_strides = array<i64: 2>}} : ({V}, {V}, tensor<f32>) -> {V}""")
    model.save(tmp_path / "m.pumice")
    for each in (model, pumice.load(tmp_path / "m.pumice", "cpu")):
        for x, expected in [([1, 3, 2], [0, 6, 0]), ([1, 3], [0, 0]), ([1], [0]), ([], [])]:
            assert each(np.array(x, np.float32)).numpy().tolist() == expected


def test_an_assertion_refuses_sizes_with_its_own_message():
    body = f"""%m = stablehlo.get_dimension_size %other, dim = 0 : ({V}) -> tensor<i32>
    %0 = stablehlo.compare EQ, %m, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.custom_call @shape_assertion(%0, %m, %n) {{error_message = "{{0}} is not {{1}}"}}
      : (tensor<i1>, tensor<i32>, tensor<i32>) -> ()
    %y = stablehlo.negate %x : {V}"""
    model = load(body, arguments=f"%x: {V}, %other: {V}")
    assert model([1, 2], [3, 4]).numpy().tolist() == [-1, -2]
    with pytest.raises(pumice.InputError, match="3 is not 2"):
        model([1, 2], [3, 4, 5])


def test_an_open_size_of_one_broadcasts():
    body = f"%y = stablehlo.dynamic_broadcast_in_dim %other, %list, dims = [0] : ({V}, {LIST}) -> {V}"
    model = load(body, arguments=f"%x: {V}, %other: {V}")
    assert model([0, 0], [3, 4]).numpy().tolist() == [3, 4]
    assert model([0, 0], [3]).numpy().tolist() == [3, 3]
    with pytest.raises(pumice.InputError, match="cannot be broadcast"):
        model([0, 0], [3, 4, 5])


def test_an_input_may_give_padding_of_either_sign():
    body = f"""%y = stablehlo.dynamic_pad %x, %zero, %low, %zeros, %zeros
      : ({V}, tensor<f32>, {LIST}, {LIST}, {LIST}) -> {V}"""
    model = load(body, arguments=f"%x: {V}, %low: {LIST}")
    x = np.arange(1, 6, dtype=np.float32)
    for low in (2, -1, 0, 3, -2, 1, -5, 4, -3):
        np.testing.assert_array_equal(model(x, [low]), np.pad(x, (max(low, 0), 0))[max(-low, 0) :])


def test_a_function_is_not_taken_for_floor_division_by_its_name():
    body = f"""%two = stablehlo.constant dense<2> : tensor<i32>
    %0 = call @floor_divide(%n, %two) : (tensor<i32>, tensor<i32>) -> tensor<i32>
    %1 = stablehlo.reshape %0 : (tensor<i32>) -> {LIST}
    %y = stablehlo.dynamic_iota %1, dim = 0 : ({LIST}) -> {V}
    return %y : {V} }}
    func.func private @floor_divide(%a: tensor<i32>, %b: tensor<i32>) -> tensor<i32> {{
    %0 = stablehlo.add %a, %b : tensor<i32>
    return %0 : tensor<i32> }}"""
    model = pumice.load(f"func.func @main(%x: {V}) -> {V} {{{PRELUDE}{body}".encode(), "cpu")
    assert model([0, 0, 0]).shape == (5,)
