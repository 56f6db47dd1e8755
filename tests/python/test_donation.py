"""Arrays that their caller gives up to a call, whose results may take their memory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pumice
from graphs import Graph, with_options
from small_models import ARITHMETIC, A, B, model_bytes

pytestmark = pytest.mark.devices("cpu", "vulkan")

SQUARE = (24, 24)
ROWS = np.array([[3], [1], [20]])
# Each `y` can take the memory of `a`, and each `y2` that of `b`.
UPDATES = {
    "elementwise": "y = Add(a, b) y2 = Mul(b, c)",
    "each from both old values": "y = Sub(a, b) y2 = Add(b, a)",
    "unchanged": "y = Identity(a) y2 = Neg(b)",
    "in an epilogue, before another reader": "g = MatMul(c, c) y = Sub(a, g) h = MatMul(g, a) y2 = Sub(b, h)",
    "by a row's total": "s = ReduceSum(c, last) y = Mul(a, s) y2 = Softmax(b)",
    "transposed": "t = Transpose(a) y = Add(a, t) y2 = Transpose(b)",
    "by a matmul": "y = MatMul(a, c) y2 = MatMul(c, b)",
    "scattered": 'u = GatherND(c, rows) y = ScatterND(a, rows, u) y2 = ScatterND<reduction="add">(b, rows, u)',
    "from nothing that is donated": "s = ReduceMax(a) t = ReduceMax(b) y = Mul(c, s) y2 = Add(c, t)",
}


def address_of(array):
    return np.asarray(array, copy=False).ctypes.data


def load_update(body, device):
    graph = Graph(body, {"a": SQUARE, "b": SQUARE, "c": SQUARE, "rows": ROWS}, {"last": [1]})
    return pumice.load(graph.model(), device), graph.feed()


def run_with_donation(model, feed, names):
    """Checks the results against those of a plain call. Gives them, and the addresses of the arrays on the CPU."""
    arrays = {name: pumice.asarray(feed[name], model.device) for name in names}
    addresses = [address_of(array) for array in arrays.values()] if model.device.info["type"] == "cpu" else None
    results = model(feed | {name: pumice.donate(array) for name, array in arrays.items()})
    assert all(array.is_donated for array in arrays.values())
    for result, wanted in zip(results, model.run(feed).values(), strict=True):
        assert_allclose(result, wanted, rtol=1e-5, atol=1e-5 * np.abs(wanted).max())
    return results, addresses


@pytest.mark.parametrize("update", UPDATES)
def test_results_take_the_memory_of_donated_inputs(update, device):
    results, addresses = run_with_donation(*load_update(UPDATES[update], device), "ab")
    if addresses:
        assert list(map(address_of, results)) == addresses


@pytest.mark.devices("vulkan")
@pytest.mark.parametrize("options", ["checked=1", "max_binding_bytes=1024", "max_bindings=4"])
def test_donation_works_on_weak_devices_and_in_the_checked_mode(options, device):
    run_with_donation(*load_update(UPDATES["each from both old values"], with_options(device, options)), "ab")


@pytest.mark.parametrize(("update", "dispatches"), [("elementwise", 2), ("unchanged", 1)])
def test_an_update_in_place_needs_no_copy(update, dispatches):
    model, feed = load_update(UPDATES[update], "cpu")
    model(feed | {name: pumice.donate(pumice.asarray(feed[name], "cpu")) for name in "ab"})
    assert model.stats()["dispatches"] == dispatches


@pytest.mark.devices("opencl")
def test_an_update_in_place_on_opencl(device):
    run_with_donation(*load_update("y = Add(a, b) y2 = Add(c, b)", device), "ab")


def test_a_scatter_into_a_donated_array_touches_only_its_updates():
    graph = Graph("y = ScatterND(a, rows, u)", {"a": (4096, 24), "rows": ROWS, "u": (3, 24)})
    model, feed = pumice.load(graph.model(), "cpu"), graph.feed()
    y = model(feed | {"a": pumice.donate(pumice.asarray(feed["a"], "cpu"))})
    assert model.stats()["arena_bytes"] < 4096
    assert_array_equal(y, model.run(feed)["y"])


def random_update(random):
    """Three results of three square inputs, all of one type, so that any input may become any result."""
    forms = [
        *["{new} = Add({x}, {y})", "{new} = Mul({x}, {y})", "{new} = Tanh({x})", "{new} = Identity({x})"] * 2,
        "{new} = Transpose({x})",
        "{new} = MatMul({x}, {y})",
        "{new} = Softmax({x})",
        "{new} = CumSum({x}, one)",
        "{new}s = ReduceMean({x}, last) {new} = Sub({y}, {new}s)",
        "{new}u = GatherND({x}, rows) {new} = ScatterND({y}, rows, {new}u)",
        '{new}u = GatherND({x}, rows) {new} = ScatterND<reduction="add">({y}, rows, {new}u)',
        "{new}p, {new}q = Split<num_outputs=2>({x}) {new}r = Neg({new}q) {new} = Concat<axis=0>({new}p, {new}r)",
        "{new}p, {new}q = Split<num_outputs=2>({x}) {new} = Concat<axis=0>({new}q, {new}p)",
        "{new} = If(yes) <then_branch = t () => (float[24,24] {new}t) {{ {new}t = Neg({x}) }},"
        " else_branch = e () => (float[24,24] {new}e) {{ {new}e = Abs({y}) }}>",
        "{new} = Loop(turns, yes, {x}) <body = l (int64 {new}i, bool {new}c, float[24,24] {new}v)"
        " => (bool {new}d, float[24,24] {new}w) {{ {new}d = Identity({new}c) {new}w = Add({new}v, {y}) }}>",
    ]
    values, lines = ["a", "b", "c"], []
    for number in range(random.integers(3, 9)):
        lines.append(random.choice(forms).format(new=f"v{number}", x=random.choice(values), y=random.choice(values)))
        values.append(f"v{number}")
    lines += [f"y{number} = Identity({value})" for number, value in enumerate(random.choice(values[-5:], 3))]
    return model_bytes(f"""
        update (float[24,24] a, float[24,24] b, float[24,24] c, int64[3,1] rows, bool yes, int64 turns)
            => (float[24,24] y0, float[24,24] y1, float[24,24] y2) <int64[1] last = {{1}}, int64 one = {{1}}> {{
            {" ".join(lines)}
        }}""")


def check_random_updates(seeds, device):
    for seed in seeds:
        random = np.random.default_rng(seed)
        feed = {name: random.standard_normal(SQUARE, np.float32) for name in "abc"}
        feed |= {"rows": ROWS, "yes": seed % 3 > 0, "turns": 2}
        run_with_donation(pumice.load(random_update(random), device), feed, "abc" if seed % 4 else "ca")


def test_random_updates_give_what_they_do_without_donation():
    check_random_updates(range(100), "cpu")


@pytest.mark.slow
@pytest.mark.devices("vulkan", "opencl")
def test_random_updates_on_a_gpu(device):
    check_random_updates(range(40), device)


def test_a_donated_array_is_refused_and_its_memory_is_freed(device):
    device = pumice.get_device(device, cache=False)
    model = pumice.load(Graph("y = ReduceSum(x)", {"x": (1024,)}).model(), device)
    x = pumice.asarray(np.ones(1024, np.float32), device)
    assert not x.is_donated
    assert model.run(pumice.donate(x))["y"] == 1024
    assert (x.is_donated, x.shape, x.dtype) == (True, (1024,), np.float32)
    assert device.memory_stats()["live_bytes"] < 4096
    with pytest.raises(pumice.InputError, match='input "x" was donated to an earlier call'):
        model(x)
    for use in (x.numpy, x.wait, lambda: x[0], lambda: pumice.asarray(x, "cpu://?threads=2")):
        with pytest.raises(pumice.InputError, match=r"f32\[1024\]\) was donated"):
            use()


def test_a_call_that_is_refused_takes_nothing():
    model, a = pumice.load(ARITHMETIC, "cpu"), pumice.asarray(A, "cpu")
    with pytest.raises(pumice.InputError, match="missing"):
        model(pumice.donate(a))
    assert_array_equal(a, A)
    with pytest.raises(pumice.InputError, match="only an Array"):
        pumice.donate(A)


@pytest.mark.parametrize("both", [False, True])
def test_an_array_that_is_passed_twice_is_read_as_it_was(both, device):
    model, feed = load_update("y = Neg(a) y2 = MatMul(y, b)", device)
    x = pumice.asarray(feed["a"], device)
    results = model(feed | {"a": pumice.donate(x), "b": pumice.donate(x) if both else x})
    assert_allclose(results[1], -feed["a"] @ feed["a"], atol=1e-4)


def test_memory_that_numpy_or_dlpack_sees_never_changes():
    model = pumice.load(ARITHMETIC, "cpu")
    for export in (np.asarray, np.from_dlpack):
        a = pumice.asarray(A, "cpu")
        seen = export(a, copy=False)
        assert_array_equal(model(pumice.donate(a), B), [A / B, A - B])
        assert_array_equal(seen, A)


def test_state_and_the_arrays_that_share_its_memory_leave_each_other_alone(device):
    counter = model_bytes("count (float[2, 3] x, float[2, 3] total) => (float[2, 3] next) { next = Add(total, x) }")
    model, other = pumice.load(counter, device, state={"next": "total"}), pumice.load(ARITHMETIC, device)
    model.state["total"] = written = pumice.asarray(A, device)
    other(pumice.donate(written), B)
    model(A)
    other(pumice.donate(model.state["total"]), B)
    snapshot = model.state["total"]
    model(pumice.donate(model.state["total"]))
    assert_array_equal([snapshot, model.state["total"]], [2 * A, 4 * A])


def test_an_input_that_sizes_are_read_from_may_be_donated(device):
    graph = Graph("n = NonZero(x) f = Cast<to=1>(n) s = ReduceSum<keepdims=0>(f) y = Add(x, s)", {"x": ("n",)})
    model, x = pumice.load(graph.model(), device), np.array([0, 5, 0, 7], np.float32)
    assert_array_equal(model(pumice.donate(pumice.asarray(x, device))), x + 4)
