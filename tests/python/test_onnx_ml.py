"""The operators of ai.onnx.ml, beside ONNX Runtime."""

import json
import pickle

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import pumice
from small_models import command

SLOW_GPUS = [pytest.param(name, marks=pytest.mark.slow) for name in ("swiftshader", "opencl")]
pytestmark = pytest.mark.devices("cpu", pytest.param("vulkan", marks=pytest.mark.slow), *SLOW_GPUS)
always_on_a_gpu = pytest.mark.devices("cpu", "vulkan", *SLOW_GPUS)

FEATURES = 6
# Thresholds and features both come from these, so that every comparison meets its ties.
VALUES = [-np.inf, -2.5, -1, -0.0, 0.0, 1e-42, 0.5, 1, 3, np.inf]
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
NAMES = ["cat", "dög", 'a "bird"']


def ml(operator, inputs=("x",), outputs=("y",), **attributes):
    return helper.make_node(operator, inputs, outputs, domain="ai.onnx.ml", **attributes)


def model_of(*nodes, dtype="f", shape=("n", FEATURES), version=3, **constants):
    """The outputs are the names that start with y."""
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
    outputs = [helper.make_empty_tensor_value_info(name) for node in nodes for name in node.output if name[0] == "y"]
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", version)]
    graph = helper.make_graph(nodes, "g", [x], outputs, initializers)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def assert_same_as_reference(source, device, *feeds, atol=1e-5):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session, model = onnxruntime.InferenceSession(source, options), pumice.load(source, device)
    for feed in feeds:
        for (name, actual), expected in zip(model.run(feed).items(), session.run(None, feed), strict=True):
            assert type(actual) is type(expected), name
            if isinstance(expected, list):
                assert [row.keys() for row in actual] == [row.keys() for row in expected]
                keys = list(expected[0])
                tables = [np.array([[row[key] for key in keys] for row in rows]) for rows in (actual, expected)]
                np.testing.assert_allclose(*tables, rtol=1e-4, atol=atol, err_msg=name)
            elif expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=atol, err_msg=name, strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, err_msg=name, strict=True)
    return model


def awkward_rows(count=70, dtype="f"):
    return {"x": np.random.default_rng(count).choice([*VALUES, np.nan], (count, FEATURES)).astype(dtype)}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("f")


def numbers(count, seed=1):
    return normal(count, seed=seed).tolist()


def random_trees(votes, count, targets_of, least_weight=-1.0):
    """The attributes of the older ensembles. `targets_of` gives those that a tree's leaves vote for."""
    random = np.random.default_rng(count)
    nodes, weights = [], []

    def grow(tree, first, depth):
        row, number = {}, len(nodes) - first
        nodes.append(row)
        is_leaf = depth == 0 or random.random() < 0.2
        children = [0, 0] if is_leaf else [grow(tree, first, depth - 1) for _ in range(2)]
        row.update(treeids=tree, nodeids=number, truenodeids=children[0], falsenodeids=children[1])
        row.update(modes="LEAF" if is_leaf else str(random.choice(MODES)), values=float(random.choice(VALUES)))
        row.update(featureids=int(random.integers(FEATURES)), missing_value_tracks_true=int(random.integers(2)))
        for target in targets_of(tree) if is_leaf else ():
            weight = random.uniform(least_weight, 1) / count
            weights.append({"treeids": tree, "nodeids": number, "ids": target, "weights": weight})
        return number

    for tree in range(count):
        grow(tree, len(nodes), 5)
    tables = {"nodes": nodes, votes: weights}
    return {f"{stem}_{key}": [row[key] for row in rows] for stem, rows in tables.items() for key in rows[0]}


def regressor(count, targets, targets_of, **attributes):
    return ml("TreeEnsembleRegressor", n_targets=targets, **random_trees("target", count, targets_of), **attributes)


def classifier(count, targets_of, least_weight=-1.0, outputs=("y", "y1"), **attributes):
    trees = random_trees("class", count, targets_of, least_weight)
    return ml("TreeEnsembleClassifier", outputs=outputs, **trees, **attributes)


ENSEMBLES = {
    "groups of trees": regressor(131, 1, lambda _: [0], base_values=[0.25]),
    "a target for each tree": regressor(7, 3, lambda tree: [tree % 3], aggregate_function="AVERAGE"),
    "wide leaves": regressor(3, 19, lambda _: range(19), post_transform="SOFTMAX"),
    "the least of some targets": regressor(3, 4, lambda tree: [tree, 2] if tree < 2 else [0], aggregate_function="MIN"),
    "the greatest": regressor(5, 2, lambda _: [0, 1], aggregate_function="MAX", post_transform="LOGISTIC"),
    "one margin": classifier(5, lambda _: [0], classlabels_int64s=[4, 9], post_transform="LOGISTIC", base_values=[0.1]),
    "one probability": classifier(5, lambda _: [0], 0.0, classlabels_strings=NAMES[:2]),
    "three classes": classifier(6, lambda tree: [tree % 3], classlabels_strings=NAMES, post_transform="SOFTMAX_ZERO"),
}


@pytest.mark.parametrize("name", ENSEMBLES)
def test_trees_take_every_comparison_as_onnx_runtime_does(device, name):
    assert_same_as_reference(model_of(ENSEMBLES[name]), device, awkward_rows(), awkward_rows(1))


@always_on_a_gpu
def test_equal_counts_of_votes_tie(device):
    count = 150
    trees = random_trees("class", count, lambda _: [0])
    trees["class_ids"] = np.random.default_rng(0).integers(3, size=len(trees["class_ids"])).tolist()
    trees["class_weights"] = [1 / count] * len(trees["class_ids"])
    source = model_of(ml("TreeEnsembleClassifier", outputs=("y", "y1"), classlabels_int64s=[0, 1, 2], **trees))
    assert_same_as_reference(source, device, awkward_rows(300))


@pytest.mark.parametrize("dtype", ["d", "q"])
def test_trees_take_other_features(device, dtype):
    feed = awkward_rows(dtype="d") if dtype == "d" else {"x": np.arange(-15, 15).reshape(-1, FEATURES) % 5 - 2}
    assert_same_as_reference(model_of(ENSEMBLES["one margin"], dtype=dtype), device, feed)


def set_tree(dtype, **changes):
    """Two trees share a node, and test a few of many features."""
    tensors = {
        "nodes_modes": np.array([6, 6, 1], np.uint8),
        "nodes_splits": np.array([0, 0, 1 + 1e-9], dtype),
        "membership_values": np.array([3, -1, 0.5, 0, 7, np.nan, 1, np.nan], dtype),
        "leaf_weights": np.array([1, 20, 300, 4000], dtype),
    }
    attributes = {
        **{name: numpy_helper.from_array(value) for name, value in tensors.items()},
        **{"nodes_truenodeids": [2, 2, 2], "nodes_trueleafs": [0, 0, 1], "nodes_falsenodeids": [0, 1, 3]},
        **{"nodes_falseleafs": [1, 1, 1], "nodes_featureids": [40, 2, 17], "leaf_targetids": [0, 1, 1, 0]},
        **{"nodes_missing_value_tracks_true": [1, 0, 0], "tree_roots": [0, 1], "n_targets": 2},
    }
    return model_of(ml("TreeEnsemble", **attributes | changes), dtype=dtype, shape=("n", "m"), version=5)


@pytest.mark.parametrize("dtype", ["f", "d"])
@always_on_a_gpu
def test_trees_test_membership(device, dtype):
    x = np.random.default_rng(0).choice([*VALUES, np.nan], (200, 50)).astype(dtype)
    passes = [np.isin(x[:, 40], [3, -1, 0.5, 0]) | np.isnan(x[:, 40]), x[:, 2] == 1]
    shared = np.where(x[:, 17:18] < np.array(1 + 1e-9, dtype), [0, 300], [4000, 0])
    expected = np.where(passes[0][:, None], shared, [1, 0]) + np.where(passes[1][:, None], shared, [0, 20])
    model = pumice.load(set_tree(dtype), device)
    np.testing.assert_array_equal(model.run(x)["y"], expected)
    assert model.run(x[:0])["y"].shape == (0, 2)
    with pytest.raises(pumice.Error, match="feature 40"):
        model.run(x[:, :40])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"nodes_trueleafs": [0, 0, 0]}, "a tree has a cycle"),
        ({"nodes_falsenodeids": [0, 1, 4]}, "there is no leaf 4"),
        ({"leaf_targetids": [0, 1, 2, 0]}, "target 2"),
        ({"nodes_featureids": [0, 1]}, '"nodes_featureids" has 2 entries'),
        ({"nodes_featureids": [0, 1, -1]}, "feature -1"),
        ({"tree_roots": [3]}, "there is no node 3"),
    ],
)
def test_damaged_trees_are_refused(changes, cause):
    with pytest.raises(pumice.ModelError, match=cause):
        pumice.load(set_tree("f", **changes), "cpu")


def machine(classes, kernel="RBF", gamma=0.2, has_probabilities=False, **attributes):
    vectors, pairs = 3 * classes, classes * (classes - 1) // 2
    if has_probabilities:
        attributes |= {"prob_a": numbers(pairs, 4), "prob_b": numbers(pairs, 5)}
    attributes |= {"classlabels_ints": [7 * index for index in range(classes)], "vectors_per_class": [3] * classes}
    attributes |= {"support_vectors": numbers(vectors * FEATURES), "coefficients": numbers(vectors * (classes - 1), 2)}
    attributes |= {"kernel_type": kernel, "kernel_params": [gamma, 0.5, 3.0], "rho": numbers(pairs, 3)}
    return ml("SVMClassifier", outputs=("y", "y1"), **attributes)


def linear(scores, **attributes):
    weights = {"coefficients": numbers(scores * FEATURES), "intercepts": numbers(scores, 2)}
    return ml("LinearClassifier", outputs=attributes.pop("outputs", ("y", "y1")), **weights, **attributes)


SUPPORT = {"n_supports": 4, "support_vectors": numbers(4 * FEATURES), "coefficients": numbers(4), "rho": [0.1]}
ON_FEATURES = {
    "linear classes": linear(3, classlabels_strings=NAMES, post_transform="SOFTMAX"),
    "one linear score": linear(1, classlabels_ints=[5, 2]),
    "linear targets": ml("LinearRegressor", targets=2, coefficients=numbers(2 * FEATURES), intercepts=[1.0, 2.0]),
    "probit": ml("LinearRegressor", coefficients=[0.02] * FEATURES, intercepts=[0.7], post_transform="PROBIT"),
    "machine of two": machine(2, "POLY"),
    "machine of four": machine(4, "SIGMOID"),
    "probabilities of three": machine(3, has_probabilities=True),
    "support vectors": ml("SVMRegressor", kernel_type="RBF", kernel_params=[9.0, 0.0, 0.0], **SUPPORT),
    "one class": ml("SVMRegressor", kernel_type="LINEAR", kernel_params=[0.0] * 3, one_class=1, **SUPPORT),
    "scaler": ml("Scaler", offset=numbers(FEATURES), scale=numbers(FEATURES, 2)),
    "binarizer": ml("Binarizer", threshold=0.3),
    "vectorizer": ml("FeatureVectorizer", ("x", "x"), inputdimensions=[2, 9]),
    **{f"norm {norm}": ml("Normalizer", norm=norm) for norm in ("MAX", "L1", "L2")},
}


@pytest.mark.parametrize("name", ON_FEATURES)
def test_models_and_transformers_of_features(device, name):
    rows = np.concatenate([normal(40, FEATURES), np.zeros((1, FEATURES), "f"), normal(4, FEATURES, seed=1) + 0.05])
    assert_same_as_reference(model_of(ON_FEATURES[name]), device, {"x": rows})


@pytest.mark.devices("cpu")
def test_the_probabilities_of_many_classes(device):
    assert_same_as_reference(model_of(machine(18, has_probabilities=True)), device, {"x": normal(9, FEATURES)})


def test_lookups(device):
    source = model_of(
        ml("Imputer", outputs=["y"], imputed_value_floats=numbers(FEATURES), replaced_value_float=np.nan),
        ml("LabelEncoder", outputs=["y1"], keys_floats=[3.0, np.nan, -1.0, 0.0, 0.5], values_int64s=[2, 0, 1, 9, 5]),
        ml("OneHotEncoder", ["y1"], ["y2"], cats_int64s=[5, 0, 2]),
        ml("CategoryMapper", ["y1"], ["y3"], cats_int64s=[2, 0, 1], cats_strings=NAMES, default_string="?"),
        ml("LabelEncoder", ["y3"], ["y4"], keys_strings=["?", "cat"], values_floats=[0.5, 2.0], default_float=7.0),
        ml("ArrayFeatureExtractor", ["y1", "columns"], ["y5"]),
        version=4,
        columns=[4, 1],
    )
    assert_same_as_reference(source, device, awkward_rows(20))


def test_an_unknown_category_can_fail_the_run(device):
    model = pumice.load(model_of(ml("OneHotEncoder", cats_int64s=[5, 2], zeros=0), dtype="q", shape=["n"]), device)
    assert model.run([2, 5])["y"].tolist() == [[0, 1], [1, 0]]
    with pytest.raises(pumice.InputError, match='node "y"'):
        model.run([2, 3])


LABELLED = model_of(
    linear(3, classlabels_ints=[0, 1, 2], post_transform="SOFTMAX", outputs=("best", "scores")),
    ml("ArrayFeatureExtractor", ["names", "best"], ["row"]),
    helper.make_node("Reshape", ["row", "flat"], ["name"]),
    helper.make_node("Cast", ["name"], ["y"], to=TensorProto.STRING),
    ml("ZipMap", ["scores"], ["y1"], classlabels_strings=NAMES),
    ml("ZipMap", ["scores"], ["y2"], classlabels_int64s=[-4, 2**40, 0]),
    names=np.array(NAMES, object),
    flat=[-1],
)


@always_on_a_gpu
def test_text_and_maps_are_outputs(device):
    rows = normal(5, FEATURES)
    model = assert_same_as_reference(LABELLED, device, {"x": rows})
    assert model.outputs[1].labels == pumice.Labels("columns", tuple(NAMES))
    on_device = [info.labels.apply(array) for info, array in zip(model.outputs, model(rows), strict=True)]
    np.testing.assert_equal(on_device, list(model.run(rows).values()))


def test_a_saved_model_keeps_its_labels(tmp_path):
    model, rows = pumice.load(LABELLED, "cpu"), normal(2, FEATURES)
    model.save(tmp_path / "m.pumice")
    for copy in (pumice.load(tmp_path / "m.pumice", "cpu"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_equal(copy.run(rows), model.run(rows))
    assert list(pumice.load(tmp_path / "m.pumice", "cpu", outputs=["y2"]).run(rows)["y2"][0]) == [-4, 2**40, 0]

    np.save(tmp_path / "x.npy", rows)
    run = ("run", tmp_path / "m.pumice", "--device", "cpu", "--input", tmp_path / "x.npy")
    names, maps, _ = json.loads(command(*run, "--json"))["outputs"]
    assert [names["labels"][index] for index in names["values"]] == model.run(rows)["y"].tolist()
    assert maps["column_labels"] == NAMES
    assert "dög" in command(*run)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (helper.make_node("Cast", ["label"], ["y"], to=TensorProto.INT64), "STRING"),
        (ml("LabelEncoder", ["label"], keys_int64s=[0], values_int64s=[1]), "STRING"),
        (helper.make_node("Relu", ["maps"], ["y"]), "maps that are not outputs"),
    ],
)
def test_the_numbers_that_stand_for_labels_never_show(node, cause):
    nodes = [
        linear(3, classlabels_strings=NAMES, outputs=("label", "scores")),
        ml("ZipMap", ["scores"], ["maps"], classlabels_strings=NAMES),
    ]
    with pytest.raises(pumice.UnsupportedError, match=cause):
        pumice.load(model_of(*nodes, node), "cpu")
