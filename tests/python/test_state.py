"""State that stays on the device, and the options of `load` that go with it: `outputs` and `max_dims`."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

import pumice
from graphs import draw


def parse(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model.SerializeToString()


COUNTER = parse(
    "g (float[2] x, float[2] total) => (float[2] y, float[2] next) {y = Mul(total, x) next = Add(total, x)}"
)
CACHE = parse(
    """g (float[batch,2,length,3] x, float[batch,2,past,3] past_0, float[batch,2,past,3] past_1)
         => (float[batch,2,1,3] y, float[batch,2,?,3] present_0, float[batch,2,?,3] present_1) {
      present_0 = Concat<axis=2>(past_0, x)
      negated = Neg(x)
      present_1 = Concat<axis=2>(past_1, negated)
      product = Mul(present_0, present_1)
      y = ReduceSum(product, axes)
    }""",
    axes=[2],
)
CACHE_STATE = {"present_*": "past_*"}


def window(shape, axis):
    """Keeps the last 5 frames of a stream, and returns them doubled."""
    kept, fed = (",".join(size if i == axis else str(n) for i, n in enumerate(shape)) for size in ("5", "frames"))
    return parse(
        f"""g (float[{fed}] x, float[{kept}] old) => (float[{kept}] y, float[{kept}] new) {{
          all = Concat<axis={axis}>(old, x)
          new = Slice(all, first, last, axes)
          y = Add(new, new)
        }}""",
        first=[-5],
        last=[2**62],
        axes=[axis],
    )


def frames(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def test_state_leaves_the_interface_and_starts_as_zeros(device):
    model = pumice.load(COUNTER, device, state={"next": "total"})
    assert ([i.name for i in model.inputs], [o.name for o in model.outputs], [*model.state]) == (
        ["x"],
        ["y"],
        ["total"],
    )
    assert model.state["total"].numpy().tolist() == [0, 0]
    assert [model.run([1, 2])["y"].tolist() for _ in range(3)] == [[0, 0], [1, 4], [2, 8]]


def test_a_read_is_a_snapshot_and_a_write_is_seen(device):
    model = pumice.load(COUNTER, device, state={"next": "total"})
    model([1, 2])
    snapshot = model.state["total"]
    model.state["total"] = [10, 20]
    assert model([1, 1]).numpy().tolist() == [10, 20]
    assert (snapshot.numpy().tolist(), model.state["total"].numpy().tolist()) == ([1, 2], [11, 21])
    del model.state["total"]
    assert model([1, 1]).numpy().tolist() == [0, 0]
    with pytest.raises(pumice.InputError, match=r"f32\[3\].*f32\[2\]"):
        model.state["total"] = [1, 2, 3]
    with pytest.raises(pumice.InputError, match="no state named"):
        model.state["sum"] = [1, 2]


def test_states_may_swap(device):
    text = "g (float[1] a, float[1] b) => (float[1] next_a, float[1] next_b) {next_a = Identity(b) next_b = Add(a, b)}"
    model = pumice.load(parse(text), device, state={"next_*": "*"})
    model.state["b"] = [1]
    for _ in range(10):
        assert model() == ()
    assert model.state["a"].numpy().tolist() == [55]


@pytest.mark.parametrize("wait", [True, False])
def test_a_cache_grows_in_place(device, wait):
    model, stream = pumice.load(CACHE, device, state=CACHE_STATE), frames(2, 2, 600, 3)
    ends, seen = [7, *range(8, 40), 250, *range(251, 270), 600], {}
    for start, end in zip([0, *ends], ends, strict=False):
        x = stream[:, :, start:end]
        y = model.run(x)["y"] if wait else model(x)
        np.testing.assert_array_equal(y, -np.square(stream[:, :, :end]).sum(2, keepdims=True))
        seen[end] = model.stats()
    np.testing.assert_array_equal(model.state["past_1"], -stream)
    assert seen[9] == seen[39]  # nothing was compiled or recorded
    assert seen[258] == seen[269]
    assert seen[39]["dispatches"] == 3  # two that append, and the sum
    model.profile([x], runs=1)
    np.testing.assert_array_equal(model.state["past_0"], stream)


def test_a_new_sequence_reuses_what_the_last_one_set_up(device):
    model, stats = pumice.load(CACHE, device, state=CACHE_STATE), []
    for seed in range(2):
        model.reset_state()
        stream = frames(1, 2, 6, 3, seed=seed)
        for start, end in ((0, 4), (4, 5), (5, 6)):
            model.run(stream[:, :, start:end])
        np.testing.assert_array_equal(model.state["past_0"], stream)
        stats.append(model.stats())
    assert stats[0] == stats[1]


@pytest.mark.parametrize(("shape", "axis"), [((0, 4), 0), ((2, 0, 3), 1), ((3, 0), 1), ((4100, 0), 1)])
def test_a_window_slides_over_a_stream(device, shape, axis):
    model = pumice.load(window(shape, axis), device, state={"new": "old"})
    kept = np.zeros([size or 5 for size in shape], np.float32)
    for step, count in enumerate([1, 2, 9, *[60] * 9, *[1] * 5]):
        x = frames(*(size or count for size in shape), seed=step)
        kept = np.concatenate([kept, x], axis).take(range(-5, 0), axis)
        np.testing.assert_array_equal(model(x), 2 * kept)
        if step == 5:
            recordings = model.stats()["recordings"]
    assert model.stats()["recordings"] <= recordings + 3
    np.testing.assert_array_equal(model.state["old"], kept)


def test_a_state_that_grows_in_another_way_is_copied(device):
    text = "g (float[1] x, float[n] old) => (float[?] new) {twice = Add(old, old) new = Concat<axis=0>(x, twice)}"
    model = pumice.load(parse(text), device, state={"new": "old"})
    for _ in range(7):
        model([1])
    assert model.state["old"].numpy().tolist() == [1, 2, 4, 8, 16, 32, 64]


def test_an_empty_output_empties_its_state(device):
    model = pumice.load(
        parse("g (float[n] x, float[m] old) => (float[n] new) {new = Neg(x)}"), device, state={"new": "old"}
    )
    for x, expected in (([], []), ([1, 2], [-1, -2]), ([], []), ([3], [-3])):
        model.run(x)
        assert model.state["old"].numpy().tolist() == expected


@pytest.mark.devices("cpu", "vulkan")
def test_a_queue_that_is_drained_gives_nothing_twice(device):
    graph = """g (float[n] x, int64[1] taken, float[m] old) => (float[?] y, float[?] new) {
        zero = Constant<value = int64[1] {0}>()
        end = Constant<value = int64[1] {99}>()
        all = Concat<axis = 0>(old, x)
        y = Slice(all, zero, taken)
        new = Slice(all, taken, end)
    }"""
    model = pumice.load(parse(graph), device, state={"new": "old"})
    calls = [([1, 2, 3], 2), ([4], 2), ([5, 6], 1), ([7], 2)]
    assert [model.run(x, [taken])["y"].tolist() for x, taken in calls] == [[1, 2], [3, 4], [5], [6, 7]]


@pytest.mark.devices("cpu", "vulkan")
def test_an_empty_placeholder_leaves_its_state(device):
    graph = """g (float[batch, n] x, bool cached, float[batch, m] old) => (float[?, ?] new) {
        new = If(cached) <
            then_branch = keep () => (float[0, 1] none) { none = Constant<value = float[0, 1] {}>() },
            else_branch = fill () => (float[batch, n] fresh) { fresh = Neg(x) }>
    }"""
    model = pumice.load(parse(graph), device, state={"new": "old"})
    for x, cached in (([[1, 2]], False), ([[3]], True), ([[4]], True)):
        model.run(x, cached)
        assert model.state["old"].numpy().tolist() == [[-1, -2]]


def test_clones_go_their_own_ways_at_once(device):
    model, start = pumice.load(CACHE, device, state=CACHE_STATE), frames(1, 2, 3, 3)
    model.run(start)
    model.run(start[:, :, :1])
    compiled = model.stats()["kernels_compiled"]

    def continue_with(seed):
        clone, rest = model.clone(), frames(1, 2, 20, 3, seed=seed)
        for i in range(20):
            clone(rest[:, :, i : i + 1])
        np.testing.assert_array_equal(clone.state["past_0"], np.concatenate([start, start[:, :, :1], rest], 2))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(continue_with, range(4)))
    assert model.state["past_0"].shape == (1, 2, 4, 3)
    assert model.stats()["kernels_compiled"] == compiled


def test_calls_on_one_model_take_turns(device):
    model = pumice.load(COUNTER, device, state={"next": "total"})
    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda _: int(model.run([1, 1])["y"][0]), range(100)))
    assert sorted(seen) == list(range(100))


def looking_up(update):
    text = f"g (int64[1] i, float[n] old) => (float[?] new) {{x = Gather(table, i) new = {update}}}"
    return parse(text, table=np.array([5, 6], np.float32))


def test_a_failed_call_leaves_a_cache_as_it_was(device):
    model = pumice.load(looking_up("Concat<axis=0>(old, x)"), device, state={"new": "old"})
    model.run([0])
    with pytest.raises(pumice.InputError, match="out of range"):
        model.run([2])
    model.run([1])
    assert model.state["old"].numpy().tolist() == [5, 6]


@pytest.mark.parametrize("wait", [True, False])
def test_a_failed_call_that_overwrote_state_stops_later_ones_until_a_reset(device, wait):
    model = pumice.load(looking_up("Add(old, x)"), device, dims={"n": 1}, state={"new": "old"})
    with pytest.raises(pumice.InputError, match="out of range"):
        model.run([2]) if wait else (model([2]), model.state["old"].wait())
    for use in (lambda: model.run([0]), lambda: model.state["old"], model.clone):
        with pytest.raises(pumice.Error, match=r"until it is reset.*out of range"):
            use()
    model.reset_state()
    model.run([1])
    assert model.state["old"].numpy().tolist() == [6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"absent_*": "past_*"}}, r'"absent_\*" matches no output'),
        ({"state": {"present_*": "history_*"}}, '"history_0", but the model has no such input'),
        ({"state": {"present_*": "past_0"}}, r"both hold one \*"),
        ({"state": {"present_0": "past_0", "present_1": "past_0"}}, "feeds both"),
        ({"state": ["present_0"]}, "is a list"),
        ({"state": CACHE_STATE, "outputs": ["present_0"]}, "is state"),
        ({"outputs": ["z"]}, 'no output named "z"'),
        ({"outputs": ["y", "y"]}, "twice"),
        ({"outputs": []}, "no output is asked for"),
        ({"outputs": "y"}, "takes names"),
        ({"max_dims": {"width": 3}}, 'no dimension named "width"'),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(pumice.InputError, match=message):
        pumice.load(CACHE, "cpu", **options)


def test_state_keeps_its_type():
    text = "g (float[1] old) => (int32[1] new) {new = Cast<to=6>(old)}"
    with pytest.raises(pumice.InputError, match=r'"new" is i32\[1\], and so cannot be the state "old"'):
        pumice.load(parse(text), "cpu", state={"new": "old"})


TWO_HEADS = parse(
    "g (float[batch,length,64] x) => (float[?,?,?] y, float[?,?,?] z) {y = MatMul(x, w) z = Softmax(x)}",
    **draw({"w": (64, 64)}, 0),
)


def test_dropped_outputs_take_their_work_with_them(device):
    x = frames(1, 2, 64)
    both, one = pumice.load(TWO_HEADS, device, outputs=["z", "y"]), pumice.load(TWO_HEADS, device, outputs=["z"])
    assert list(both.run(x)) == ["z", "y"]
    np.testing.assert_array_equal(one(x), both.run(x)["z"])
    assert (one.stats()["dispatches"], one.stats()["weight_bytes"]) == (1, 0)


def test_max_dims_leaves_nothing_to_do_for_sizes_up_to_them(device):
    device = pumice.get_device(device, cache=False)
    model, plain = pumice.load(TWO_HEADS, device, max_dims={"batch": 3, "length": 40}), pumice.load(TWO_HEADS, "cpu")
    before = model.stats()
    for batch, length in [(1, 1), (1, 2), (2, 1), (3, 31), (2, 33), (1, 40), (3, 40), (4, 41)]:
        assert all(model.stats()[key] == before[key] for key in ("kernels_compiled", "recordings"))
        x = frames(batch, length, 64)
        np.testing.assert_allclose(model.run(x)["y"], plain.run(x)["y"], atol=1e-4)


def test_what_max_dims_prepared_outlasts_any_number_of_larger_sizes():
    negate = parse("negate (float[rows, columns] x) => (float[rows, columns] y) { y = Neg(x) }")
    model, sizes = pumice.load(negate, "cpu", max_dims={"rows": 1, "columns": 1}), (2, 3, 4, 6, 8, 12, 16, 24, 32)
    for rows in sizes:
        for columns in sizes:
            model.run(np.ones((rows, columns), np.float32))
    before = model.stats()["recordings"]
    assert model.run(np.ones((1, 1), np.float32))["y"] == -1
    assert model.stats()["recordings"] == before


def test_max_dims_prepares_a_cache_from_its_first_call(device):
    model = pumice.load(CACHE, device, state=CACHE_STATE, max_dims={"length": 8, "past": 300})
    before, stream = model.stats(), frames(1, 2, 305, 3)
    for start in range(0, 305, 5):
        model.run(stream[:, :, start : start + 5])
    np.testing.assert_array_equal(model.state["past_0"], stream)
    assert all(model.stats()[key] == before[key] for key in ("kernels_compiled", "recordings"))


@pytest.mark.parametrize("size", ["head_size", "?"])
def test_an_open_size_that_the_operators_fix_does_not_start_at_zero(size, tmp_path):
    source = parse(
        f"""g (float[batch,length,3] x, float[batch,past,{size}] old, float[{size}] sum)
             => (float[batch,total,3] y, float[batch,total,{size}] new, float[{size}] next) {{
          new = Concat<axis=1>(old, x)
          y = Neg(new)
          next = MatMul(sum, w)
        }}""",
        w=np.eye(3, dtype=np.float32),
    )
    model = pumice.load(source, "cpu", state={"new": "old", "next": "sum"})
    model.save(tmp_path / "model.pumice")
    x = frames(2, 5, 3)
    for each in (model, pumice.load(tmp_path / "model.pumice", "cpu")):
        each.run({"x": x[:, :4]})
        np.testing.assert_array_equal(each.run({"x": x[:, 4:]})["y"], -x)
        assert each.state["sum"].shape == (3,)


HEAD = "g (float[batch,length,3] x) => (float[batch,length,4] y, float[batch,length,3] z) {{ z = Neg(x) {} }}"
HEADS = {
    "a graph": HEAD.format("y = MatMul(x, w)"),
    "a script": HEAD.format("""s = SequenceConstruct(x) one = Constant<value_int=1>() yes = Constant<value=bool{1}>()
        t = Loop(one, yes, s) <body = b (int64 i, bool c, seq(float) u) => (bool d, seq(float) v) {
          d = Identity(c) v = SequenceInsert(u, x) }>
        h = SequenceAt(t, one) y = MatMul(h, w)"""),
}


@pytest.mark.parametrize("form", HEADS)
def test_an_output_may_be_cut_to_its_last_position(form, tmp_path):
    x, w = frames(2, 5, 3), frames(3, 4)
    model = pumice.load(parse(HEADS[form], w=w), "cpu", outputs=["z", "y[:, -1]"])
    assert [(output.name, output.shape) for output in model.outputs][1] == ("y", ("batch", 4))
    model.save(tmp_path / "model.pumice")
    for each in (model, pumice.load(tmp_path / "model.pumice", "cpu"), pickle.loads(pickle.dumps(model))):
        results = each.run({"x": x})
        np.testing.assert_array_equal(results["y"], (x @ w)[:, -1])
        np.testing.assert_array_equal(results["z"], -x)
    if form == "a graph":
        assert re.search(r"matmul\(.*: f32\[s0,4\]", model._dump())
    with pytest.raises(pumice.InputError, match="no last position"):
        pumice.load(COUNTER, "cpu", outputs=["y[:, -1]"])
