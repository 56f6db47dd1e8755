"""Models of scikit-learn, XGBoost and LightGBM, through their usual converters.

They need the package set `classical`.
"""

import functools
import warnings

import numpy as np
import pytest

from bench.classical import RECIPES, Recipe, features_for, train_and_convert
from test_onnx_ml import assert_same_as_reference

skl2onnx = pytest.importorskip("skl2onnx")
pytestmark = [pytest.mark.slow, pytest.mark.devices("cpu", "vulkan")]

MODELS = RECIPES | {
    "AdaBoost": Recipe("sklearn.ensemble.AdaBoostClassifier", 3, {"n_estimators": 5}, has_text_labels=True),
    "bagging": Recipe("sklearn.ensemble.BaggingClassifier", 3, {"n_estimators": 3}, has_text_labels=True),
    "isolation forest": Recipe("sklearn.ensemble.IsolationForest", arguments={"n_estimators": 3}),
    "naive Bayes": Recipe("sklearn.naive_bayes.GaussianNB", 3, has_text_labels=True),
    "nearest neighbours": Recipe("sklearn.neighbors.KNeighborsClassifier", 3),
    "one-class SVM": Recipe("sklearn.svm.OneClassSVM"),
    "SGD": Recipe("sklearn.linear_model.SGDClassifier", 2, {"loss": "log_loss"}, has_text_labels=True),
    "binary SVM with probabilities": Recipe("sklearn.svm.SVC", 2, {"probability": True, "kernel": "sigmoid"}),
    "narrow SVM": Recipe("sklearn.svm.SVR", arguments={"gamma": 1.5}),
    "normalised PCA": Recipe(
        "sklearn.linear_model.RidgeClassifier",
        3,
        steps=("sklearn.preprocessing.Normalizer", "sklearn.decomposition.PCA"),
    ),
    "Poisson LightGBM": Recipe("lightgbm.LGBMRegressor", 3, {"objective": "poisson", "verbose": -1}),
    "logistic XGBoost regressor": Recipe("xgboost.XGBRegressor", 2, {"objective": "reg:logistic"}),
}


@functools.cache
def converted(name):
    return train_and_convert(MODELS[name])


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_gives_what_onnx_runtime_does(device, name):
    feeds = [{"x": features_for(MODELS[name], rows)} for rows in (300, 1)]
    assert_same_as_reference(converted(name), device, *feeds, atol=1e-4)


def test_columns_with_their_own_transformers(device):
    from sklearn import compose, ensemble, pipeline, preprocessing

    random = np.random.default_rng(0)
    rows = np.concatenate([random.standard_normal((200, 3)), random.integers(0, 4, (200, 2))], axis=1).astype("f")
    columns = compose.make_column_transformer(
        (preprocessing.RobustScaler(), [0, 1]),
        (preprocessing.KBinsDiscretizer(3, encode="onehot-dense", strategy="uniform"), [2]),
        (preprocessing.OneHotEncoder(sparse_output=False), [3]),
        (preprocessing.OrdinalEncoder(), [4]),
    )
    model = pipeline.make_pipeline(columns, ensemble.ExtraTreesClassifier(5, random_state=0))
    with warnings.catch_warnings(action="ignore"):
        source = skl2onnx.to_onnx(model.fit(rows, rows[:, 0] > rows[:, 3] - 1), rows[:1]).SerializeToString()
    assert_same_as_reference(source, device, {"X": rows})
