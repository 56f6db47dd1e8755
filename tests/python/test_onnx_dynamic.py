"""Sizes and control flow that data decides, writing and sorting by index, and random numbers."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

import pumice
from graphs import reference
from test_onnx_operators import build, compare, random_inputs

pytestmark = pytest.mark.devices(
    "cpu", "vulkan", *(pytest.param(name, marks=pytest.mark.slow) for name in ("swiftshader", "opencl"))
)

MATRIX = "float[n,m] x"
COUNT = "p = Greater(x, half) q = Cast <to = 7> (p) k = ReduceSum <keepdims = 0> (q) ks = Unsqueeze(k, first)"
NUMBERS = {"half": 0.5, "first": [0], "zero": 0, "one": 1, "go": True}


def counting(body, **options):
    """`k` is the number of large elements, and `ks` is that as a vector."""
    return build(MATRIX, f"{COUNT} {body}", **NUMBERS, **options)


def loop(outputs, carried, body):
    return f"<body = b (int64 i, bool c, {carried}) => (bool more, {outputs}) {{ {body} }}>"


ONE_GRAPH = {
    **{
        f"scatter_elements_{how}": build(
            "float[n,m] x, int64[2,m] i, float[2,m] u", f'y = ScatterElements <reduction = "{how}"> (x, i, u)'
        )
        for how in ("none", "add", "mul", "min")
    },
    "scatter_part_of_the_rows": build(
        "float[n,m] x, int64[3,2] i, float[3,2] u", 'y = ScatterElements <axis = 1, reduction = "max"> (x, i, u)'
    ),
    "scatter_slices": build(
        "float[n,4,3] x, int64[m,2] i, float[m,3] u",
        'r = Relu(x) y = ScatterND <reduction = "add"> (r, i, u) y1 = Neg(r)',
    ),
    "scatter_a_product": build(
        "float[n,16] x, float[2,8] a", "u = MatMul(a, w) v = Relu(u) y = ScatterND(x, i, v)", w=(8, 16), i=[[3], [-5]]
    ),
    "scatter_a_softmax": build("float[n,m] x, float[1,m] a, int64[1,1] i", "u = Softmax(a) y = ScatterND(x, i, u)"),
    "running_sums": build(
        "float[n,m,3] x, int64[n,70] i", "y = CumSum <reverse = 1> (x, one) y1 = CumSum <exclusive = 1> (i, one)", one=1
    ),
    "top_of_equals": build(
        "int64[n,40] i, float[n,m] x", "y, y1 = TopK(i, k) y2, y3 = TopK <axis = 0> (x, j)", k=[33], j=[1]
    ),
    "determinants": build("float[m,4,4] x, float[m,m] z", "y = Det(x) y1 = Det(z)"),
    **{
        f"adaptive_roi_align_{mode}": build(
            "float[4,2,n,m] x, int64[3] i",
            f'y = RoiAlign <output_height = 2, output_width = 3, mode = "{mode}"> (x, r, i)',
            r=[[0.5, 1.0, 3.5, 4.0], [0.0, 0.0, 6.5, 9.0], [2.0, 2.0, 2.0, 2.0]],
        )
        for mode in ("avg", "max")
    },
    "max_roi_pool": build(
        "float[2,3,n,m] x",
        "y = MaxRoiPool <pooled_shape = [2, 3], spatial_scale = 0.5> (x, r)",
        r=[[1.0, 1.0, 2.0, 7.0, 9.0], [0.0, -4.0, 3.0, 30.0, 5.0]],
    ),
    "unpooling": build(
        "float[1,2,8,6] x, float[n] z",
        "p, i = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x) "
        "y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (p, i)",
    ),
    "weighted_grams": build(
        "int64[n,m] i",
        'y = TfIdfVectorizer <mode = "TFIDF", min_gram_length = 1, max_gram_length = 2, max_skip_count = 1, '
        "ngram_counts = [0, 2], ngram_indexes = [1, 0, 3, 2], pool_int64s = [1, 3, 0, 1, 2, 2], "
        "weights = [0.5, 0.5, 3.0, 3.0]> (i)",
    ),
    "loop_with_scan_outputs": build(
        MATRIX,
        "s = Shape(x) n = Gather(s, one) y, y1 = Loop(n, go, x) "
        + loop(
            "float[n,m] r, float[n] o", "float[n,m] v", "r = Sin(v) o = Gather <axis = 1> (r, i) more = Identity(c)"
        ),
        **NUMBERS,
    ),
    "scans_in_a_scan": build(
        MATRIX,
        "y, y1 = Scan <num_scan_inputs = 1, body = b (float s, float[m] e) => (float t, float[m] o) { t, o = Scan "
        "<num_scan_inputs = 1, body = c (float a, float d) => (float f, float g) { f = Add(a, d) g = Neg(f) }> (s, e) "
        "}> (half, x)",
        **NUMBERS,
    ),
}

DECIDED_BY_DATA = {
    "non_zero": build(MATRIX, "p = Greater(x, half) y = NonZero(p) t = Transpose(y) y1 = GatherND(x, t)", **NUMBERS),
    "nothing_is_found": build(
        MATRIX, "p = Greater(x, far) i = NonZero(p) t = Transpose(i) y = GatherND(x, t)", far=9.0
    ),
    "compress": build("float[n,m] x, bool[m] c", "y = Compress <axis = 1> (x, c) y1 = Compress(x, c)"),
    "unique": build("int64[n,m] i", "y, y1, y2, y3 = Unique(i) y4, y5, y6, y7 = Unique <sorted = 0> (i)"),
    "unique_rows": build("int64[n,2] i", "f = Cast <to = 1> (i) y, y1, y2, y3 = Unique <axis = 0, sorted = 0> (f)"),
    "suppression": build(
        "float[2,n,4] boxes, float[2,m,n] scores",
        "y = NonMaxSuppression(boxes, scores, most, overlap, least) "
        "a = Abs(boxes) y1 = NonMaxSuppression <center_point_box = 1> (a, scores, most, overlap)",
        most=[4],
        overlap=[0.1],
        least=[-0.5],
    ),
    "computed_sizes": counting(
        "f = Reshape(x, all) y, y1 = TopK(f, ks) y2 = Range(zero, k, one) y3 = Slice(f, first, ks) "
        "s = Concat <axis = 0> (three, ks) y4 = Expand(y3, s) t = Concat <axis = 0> (ks, all) y5 = Reshape(y4, t)",
        all=[-1],
        three=[3],
    ),
    "branches_of_two_ranks": counting(
        "odd = Mod(k, two) c = Equal(odd, one) y = If(c) <then_branch = t () => (int64[?,?] r) { r = NonZero(p) }, "
        "else_branch = e () => (int64[?] r) { r = Range(zero, k, one) }>",
        two=2,
    ),
    "loop_that_grows_until_data_says": counting(
        "row = Slice(x, first, ones) y, y1 = Loop(, go, row) "
        + loop(
            "float[?,m] r, float o",
            "float[?,m] v",
            "w = Cos(v) e = ReduceMax(w, first) r = Concat <axis = 0> (v, e) o = ReduceSum <keepdims = 0> (r) "
            "more = Less(i, k)",
        ),
        ones=[1],
    ),
    "loop_of_no_steps": counting(
        "never = Less(k, zero) y, y1 = Loop(k, never, x) "
        + loop("float[n,m] r, float[2] o", "float[n,m] v", "r = Neg(v) o = Identity(pair) more = Identity(c)"),
        pair=[1.0, 2.0],
    ),
    "list_of_ragged_parts": counting(
        "e = SequenceEmpty() f = Reshape(x, all) s = Loop(k, go, e) "
        + loop(
            "seq(float[?]) r",
            "seq(float[?]) v",
            "end = Unsqueeze(i, first) part = Slice(f, first, end) r = SequenceInsert(v, part) more = Identity(c)",
        )
        + " y = ConcatFromSequence <axis = -1> (s) y1 = SequenceLength(s)"
        + " t = SequenceErase(s, zero) y2 = SequenceAt(t, one)",
        all=[-1],
    ),
    "sequence_at_a_computed_place": counting(
        "s = SplitToSequence <keepdims = 0> (x) j = Mod(k, four) y = SequenceAt(s, j) "
        "t = SequenceMap(s) <body = b (float[m] v) => (float[?] o) { g = Greater(v, half) o = Compress(v, g) }> "
        "y1 = ConcatFromSequence <axis = 0> (t)",
        four=4,
    ),
    "selection_in_a_scan": build(
        MATRIX,
        "y = Scan <num_scan_inputs = 1, scan_input_axes = [1], body = b (float[n] e) => (float o) "
        "{ g = Greater(e, half) kept = Compress(e, g) o = ReduceSum <keepdims = 0> (kept) }> (x)",
        **NUMBERS,
    ),
    "selection_in_a_function": build(
        MATRIX,
        "a = local.above <least = 0.5> (x) y = local.above <least = 0.75> (a)",
        functions='<domain: "local", opset_import: ["": 20]> above <least> (p) => (q) { l = Constant '
        "<value_float: float = @least> () all = Constant <value_ints = [-1]> () f = Reshape(p, all) g = Greater(f, l) "
        "q = Compress(f, g) }",
    ),
}


def load(model, device, **options):
    return pumice.load(model.SerializeToString(), device, **options)


@pytest.mark.parametrize("name", ONE_GRAPH)
def test_one_compilation_serves_every_size(device, name):
    stats = compare(ONE_GRAPH[name], device).stats()
    assert (stats["specializations"], stats["cpu_fallbacks"]) == (1, [])


@pytest.mark.parametrize("name", DECIDED_BY_DATA)
def test_what_data_decides_is_read_back(device, name):
    stats = compare(DECIDED_BY_DATA[name], device).stats()
    assert stats["dispatches"] > 0
    assert stats["cpu_fallbacks"] == []


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", ["non_zero", "computed_sizes", "loop_that_grows_until_data_says", "suppression"])
def test_new_sizes_soon_compile_nothing(device, name):
    model = compare(DECIDED_BY_DATA[name], device)
    counts = []
    for size in range(20, 30):
        model.run(random_inputs(DECIDED_BY_DATA[name], {"n": size, "m": 9}))
        counts.append(model.stats()["specializations"])
    assert counts[2] == counts[-1]


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("name", ["non_zero", "nothing_is_found", "compress", "unique", "suppression"])
def test_sizes_that_data_decides_are_compiled_once_and_at_load(device, name):
    source = DECIDED_BY_DATA[name]
    model = load(source, device)
    assert model.stats()["specializations"] == 1
    for rows in (7, 1, 30, 2):
        feed = random_inputs(source, {"n": rows, "m": 3})
        for actual, expected in zip(model.run(feed).values(), reference(source.SerializeToString(), feed), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, strict=True)
    assert model.stats()["specializations"] == 1


@pytest.mark.devices("cpu")
def test_reads_that_do_not_depend_on_each_other_share_one_cut(device):
    body = "p = Greater(x, half) q = Not(p) a = Compress(x, p) b = Compress(x, q) y = Concat <axis = 0> (a, b)"
    model = load(build("float[n] x", body, **NUMBERS), device)
    assert model.run([0, 3, -1, 2])["y"].tolist() == [3, 2, 0, -1]
    assert model._dump().count("function ") == 2


@pytest.mark.parametrize("start", [3, 0, -2, 500])
def test_a_computed_size_may_break_what_the_graph_guessed(device, start):
    """The first call fits the guess that a start is neither negative nor past the end."""
    body = "s = ReduceSum(x) i = Cast <to = 7> (s) y = Slice(x, i, end)"
    model = load(build("float[n] x", body, end=[2**62]), device)
    for first in (1, start, 2):
        x = np.float32([first, *[1, -1] * 40])
        np.testing.assert_array_equal(model.run(x)["y"], x[first:], strict=True)


@pytest.mark.devices("cpu")
def test_sizes_that_are_computed_in_floats_soon_compile_nothing(device):
    body = (
        "s = Shape(x) f = Cast <to = 1> (s) h = Mul(f, half) c = Ceil(h) e = Cast <to = 7> (c) y = Slice(x, first, e)"
    )
    model = load(build("float[n] x", body, **NUMBERS), device)
    for size in range(1, 40):
        np.testing.assert_array_equal(model.run(np.arange(size))["y"], np.arange(-(-size // 2)))
    assert model.stats()["specializations"] == 5


@pytest.mark.devices("cpu")
def test_an_input_that_is_a_size_soon_compiles_nothing(device):
    model = load(build("int64 k", "y = Range(zero, k, one)", **NUMBERS), device)
    for count in range(30):
        np.testing.assert_array_equal(model.run(count)["y"], np.arange(count))
    assert model.stats()["specializations"] < 10


@pytest.mark.devices("cpu")
def test_a_branch_on_a_size_soon_compiles_nothing(device):
    branches = (
        "then_branch = t () => (float r) { r = Squeeze(x, first) }, else_branch = e () => (float[n] r) { r = Neg(x) }"
    )
    model = load(build("float[n] x", f"n = Size(x) c = Equal(n, one) y = If(c) <{branches}>", **NUMBERS), device)
    for size in range(2, 60):
        np.testing.assert_array_equal(model.run(np.arange(size))["y"], -np.arange(size))
    assert model.run([5])["y"].tolist() == 5
    assert model.stats()["specializations"] < 30


@pytest.mark.devices("cpu")
def test_quantised_weights_are_not_decoded_for_a_later_subgraph(device):
    body = "w = DequantizeLinear(q, half) p = Greater(s, half) rows = Compress <axis = 0> (x, p) y = MatMul(rows, w)"
    model = build("float[n,256] x, float[n] s", body, half=0.5, q=np.ones((256, 256), np.int8))
    assert compare(model, device).stats()["arena_bytes"] < 256 * 256 * np.float32().nbytes


EMPTY = ["non_zero", "compress", "unique", "unique_rows", "suppression", "running_sums", "selection_in_a_function"]


@pytest.mark.parametrize("name", EMPTY)
def test_inputs_may_be_empty_or_have_one_row(device, name):
    source = (ONE_GRAPH | DECIDED_BY_DATA)[name]
    model = load(source, device)
    for rows in (0, 1):
        feed = random_inputs(source, {"n": rows, "m": 3})
        for actual, expected in zip(model.run(feed).values(), reference(source.SerializeToString(), feed), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, strict=True)


def over_rows(head, body):
    """The body gives a row `r`, whose size it does not declare."""
    steps = f"<body = b (int64 i, bool c) => (bool more, float[?] r) {{ {body} more = Identity(c) }}>"
    return f"s = Shape(x) n = Gather(s, zero) some = Less(zero, n) y = Loop({head}) {steps}"


ROW_BY_ROW = {  # each of which gives x
    "gathered": over_rows("n, go", "r = Gather(x, i)"),
    "with no condition": over_rows('n, ""', "r = Gather(x, i)"),
    "with a computed condition": over_rows("n, some", "r = Gather(x, i)"),
    "sliced, which the host runs": over_rows(
        "n, go", "a = Unsqueeze(i, first) e = Add(a, one) t = Slice(x, a, e, first) r = Squeeze(t, first)"
    ),
    "scanned": "y = Scan <num_scan_inputs = 1, body = b (float[?] e) => (float[?] r) { r = Identity(e) }> (x)",
    "scanned on the host": "y = Scan <num_scan_inputs = 1, body = b (float[?] e) => (float[?] r) "
    "{ p = Equal(e, e) k = Compress(e, p) least = ReduceMin(k) r = Max(e, least) }> (x)",
}


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_a_loop_over_no_rows_gives_no_rows_of_the_right_size(device, name):
    source = build("float[n,4] x", ROW_BY_ROW[name], **NUMBERS)
    for counts in ((0, 3), (12, 0)):
        model = load(source, device)
        for rows in counts:
            x = np.arange(4 * rows, dtype=np.float32).reshape(rows, 4)
            np.testing.assert_array_equal(model.run(x)["y"], x, strict=True)


@pytest.mark.parametrize("fault", ["Gather(table, far)", "Gather(x, far)", "Gather(x, zero)", "Reshape(x, far)"])
@pytest.mark.parametrize(
    "course",
    [
        "If(taken) <then_branch = t () => (float r) { BODY }, else_branch = e () => (float r) { r = Identity(half) }>",
        "Loop(one, taken, half) " + loop("float r", "float v", "BODY more = Identity(c)"),
    ],
    ids=["branch", "loop"],
)
def test_a_body_raises_only_if_it_runs(device, course, fault):
    body = "y = " + course.replace("BODY", f"g = {fault} r = ReduceSum <keepdims = 0> (g)")
    model = load(build("float[n,4] x, bool taken", body, **NUMBERS, table=(3, 2), far=[7, 9]), device)
    x = np.zeros((0, 4), np.float32)
    assert model.run(x, False)["y"] == 0.5
    with pytest.raises(pumice.InputError):
        model.run(x, True)


@pytest.mark.devices("cpu")
def test_a_recurrent_layer_over_no_time_keeps_its_state(device):
    body = "y, y1 = GRU <hidden_size = 2> (x, w, r, , , h)"
    model = load(build("float[n,1,4] x, float[1,1,2] h", body, w=(1, 6, 4), r=(1, 6, 2)), device)
    outputs, state = model.run(np.zeros((0, 1, 4)), [[[1, 2]]]).values()
    assert (outputs.shape, state.tolist()) == ((0, 1, 1, 2), [[[1, 2]]])


@pytest.mark.devices("cpu")
def test_packed_attention_inputs_mean_what_separate_ones_do(device):
    attend = "com.microsoft.MultiHeadAttention <num_heads = 2>"
    parts = " ".join(f"{x}4 = Gather <axis = 3> (x, {x}i) {x} = Reshape({x}4, flat)" for x in "qkv")
    body = f"{parts} kv = Gather <axis = 3> (x, both) y = {attend} (q, k, v) y1 = {attend} (x) y2 = {attend} (q, kv)"
    model = build("float[2,5,2,3,4] x", body, qi=0, ki=1, vi=2, both=[1, 2], flat=[2, 5, 8])
    separate, *packed = load(model, device).run(random_inputs(model, {"n": 0})).values()
    np.testing.assert_allclose(packed, [separate, separate], atol=1e-6)


@pytest.mark.devices("cpu")
def test_a_profile_covers_every_subgraph(device):
    model = load(build("float[n] x", "p = Greater(x, half) kept = Compress(x, p) y = Sin(kept)", **NUMBERS), device)
    report = str(model.profile({"x": np.arange(9)}, runs=2))
    assert "Compress" in report
    assert "Sin" in report


def test_state_and_chosen_outputs_work_where_data_decides_sizes(device):
    body = "p = Greater(x, half) new = Compress(x, p) y = Concat <axis = 0> (seen, new) y1 = ReduceSum(y) y2 = Neg(x)"
    model = load(build("float[k] seen, float[n] x", body, **NUMBERS), device, state={"y": "seen"}, outputs=["y1"])
    assert [model.run(x)["y1"].item() for x in ([1, 0, 2], [0], [4, 8])] == [3, 3, 15]
    assert model.clone().state["seen"].numpy().tolist() == [1, 2, 4, 8]


def test_a_scatter_updates_state_in_place(device):
    model = load(
        build("float[4096,8] table, int64[1,1] i, float[1,8] u", "y = ScatterND(table, i, u)"),
        device,
        state={"y": "table"},
    )
    for row in (3, -1, 5):
        model.run([[row]], np.full((1, 8), row, np.float32))
    assert {row: values[0] for row, values in enumerate(model.state["table"].numpy()) if values.any()} == {
        3: 3,
        5: 5,
        4095: -1,
    }
    assert model.stats()["arena_bytes"] < 4096


@pytest.mark.parametrize("index", [3, -4, 2**40, -(2**31)])
def test_a_scatter_out_of_range_is_an_input_error(device, index):
    model = load(build("float[2,3] x, int64[2,k] i, float[2,k] u", "y = ScatterElements <axis = 1> (x, i, u)"), device)
    with pytest.raises(pumice.InputError, match="out of range"):
        model.run(np.zeros((2, 3)), [[0, index], [1, 2]], np.ones((2, 2)))


def test_long_rows_are_scanned_and_sorted(device):
    x = np.random.default_rng(0).integers(-1000, 1000, (2, 40000)).astype(np.float32)
    x[0, :3] = [np.inf, -0.0, -np.inf]
    body = "c = Clip(x, low, high) i = Cast <to = 6> (c) y = CumSum(i, one) y1, y2 = TopK <largest = 0> (x, k)"
    sums, _, order = load(build("float[2,n] x", body, one=1, k=[40000], low=-9.0, high=9.0), device).run(x).values()
    np.testing.assert_array_equal(sums, np.clip(x, -9, 9).astype(np.int32).cumsum(1))
    np.testing.assert_array_equal(order, np.argsort(x, kind="stable"))


@pytest.mark.parametrize(("length", "options"), [(4096, ""), (4410, "onesided = 1,"), (3000, "inverse = 1,")])
def test_long_fourier_transforms(device, length, options):
    model = build(f"float[2,{length},1] x", f"y = DFT <{options} axis = 1> (x)", 17)
    x = random_inputs(model, {"n": 0})["x"]
    expected = {"": np.fft.fft, "one": np.fft.rfft, "inv": np.fft.ifft}[options[:3]](x[..., 0].astype(np.float64))
    assert np.linalg.norm(load(model, device).run(x)["y"] @ [1, 1j] - expected) < 2e-6 * np.linalg.norm(expected)


DRAWS = 100_000
MOMENTS = {  # each with its mean and variance
    f"y = RandomUniform <shape = [{DRAWS}], low = -1.0, high = 3.0> ()": (1, 16 / 12),
    "y = RandomNormalLike <mean = 2.0, scale = 3.0> (x)": (2, 9),
    "y = Bernoulli(x)": (0.25, 0.25 * 0.75),
    "y = Dropout(x, half, go)": (0.25, 0.25**2),
    f"y = Multinomial <sample_size = {DRAWS}> (logits)": (2.5, 0.75),
}


@pytest.mark.parametrize("body", MOMENTS)
def test_random_numbers_have_their_distribution_and_are_independent(device, body):
    model = load(build("float[n] x", body, **NUMBERS, logits=[[-np.inf, 0.0, -np.inf, np.log(3)]]), device)
    mean, variance = MOMENTS[body]
    first, second = (model.run(np.full(DRAWS, 0.25))["y"].ravel().astype(np.float64) for _ in range(2))
    sigmas = 6 / np.sqrt(DRAWS)
    assert abs(first.mean() - mean) < sigmas * np.sqrt(variance)
    assert abs(first.var() / variance - 1) < 2 * sigmas
    assert abs(np.corrcoef(first, second)[0, 1]) < sigmas
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < sigmas


def test_a_seed_repeats_a_model_s_draws_but_no_draw_repeats_within_them(device):
    draw = "RandomUniform <shape = [4], seed = 7.0> ()"
    body = f"y = {draw} y1 = {draw} k, y2 = Loop(count, go, count) "
    model = build(
        "int64 count",
        body + loop("int64 r, float[4] o", "int64 v", f"r = Neg(v) o = {draw} more = Identity(c)"),
        go=True,
    )

    def two_calls(where):
        loaded = load(model, where)
        return np.concatenate([y.ravel() for _ in range(2) for y in loaded.run(3).values()])

    drawn = two_calls(device)
    np.testing.assert_array_equal(drawn, two_calls("cpu"))
    assert len(set(drawn)) == len(drawn) == 40


@pytest.mark.devices("cpu")
def test_sparse_constants_are_read(device):
    model = build("float[2,3] x", "s = Add(x, a) y = Mul(s, b)")
    for name, indices in {"a": [1, 5], "b": [[0, 1], [1, 0]]}.items():
        values = numpy_helper.from_array(np.float32([2, 3]), name)
        model.graph.sparse_initializer.append(
            helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
        )
    assert load(model, device).run(np.ones((2, 3)))["y"].tolist() == [[0, 6, 0], [3, 0, 0]]


@pytest.mark.devices("cpu")
def test_the_weights_of_grams_are_in_the_order_of_their_pool(device):
    """As the specification says. ONNX Runtime 1.24 takes them to be in the order of the output."""
    attributes = "min_gram_length = 1, max_gram_length = 1, max_skip_count = 0, ngram_counts = [0]"
    pool = "pool_int64s = [7, 8], ngram_indexes = [2, 0], weights = [0.5, 3.0]"
    model = build("int64[3] i", f'y = TfIdfVectorizer <mode = "TFIDF", {attributes}, {pool}> (i)')
    assert pumice.load(model.SerializeToString(), device).run([7, 8, 8])["y"].tolist() == [6, 0, 0.5]
