"""Models of scikit-learn, XGBoost and LightGBM through their usual converters, beside ONNX Runtime on one thread.

It needs the package set `classical`.
"""

from __future__ import annotations

import argparse
import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.operators import compare_times

_FEATURES = 20
_TRAINING_ROWS = 1500


@dataclass(frozen=True)
class Recipe:
    estimator: str
    """Its class, with the module."""
    classes: int = 0
    """0 for a regressor."""
    arguments: dict[str, Any] = field(default_factory=dict)
    steps: tuple[str, ...] = ()
    """The transformers before it in a pipeline."""
    has_text_labels: bool = False
    has_gaps: bool = False
    """Some features are NaN."""


_SVC = "sklearn.svm.SVC"
RECIPES = {
    "tree": Recipe("sklearn.tree.DecisionTreeClassifier", 3, has_text_labels=True),
    "random forest": Recipe("sklearn.ensemble.RandomForestClassifier", 2),
    "random forest, 10 classes": Recipe("sklearn.ensemble.RandomForestClassifier", 10, has_text_labels=True),
    "random forest regressor": Recipe("sklearn.ensemble.RandomForestRegressor", arguments={"n_estimators": 40}),
    "gradient boosting": Recipe("sklearn.ensemble.GradientBoostingClassifier", 2, {"n_estimators": 50}),
    "logistic regression": Recipe("sklearn.linear_model.LogisticRegression", 4, has_text_labels=True),
    "scaled logistic regression": Recipe(
        "sklearn.linear_model.LogisticRegression",
        2,
        steps=("sklearn.impute.SimpleImputer", "sklearn.preprocessing.StandardScaler"),
        has_gaps=True,
    ),
    "ridge": Recipe("sklearn.linear_model.Ridge"),
    "linear SVM": Recipe("sklearn.svm.LinearSVC", 3),
    "SVM": Recipe(_SVC, 2),
    "SVM with probabilities": Recipe(_SVC, 4, {"probability": True}, has_text_labels=True),
    "polynomial SVM": Recipe(_SVC, 3, {"kernel": "poly"}),
    "SVM regressor": Recipe("sklearn.svm.SVR"),
    "perceptron network": Recipe("sklearn.neural_network.MLPClassifier", 3, {"max_iter": 20}, has_text_labels=True),
    "XGBoost": Recipe("xgboost.XGBClassifier", 2, has_gaps=True),
    "XGBoost, 5 classes": Recipe("xgboost.XGBClassifier", 5, {"n_estimators": 40}),
    "XGBoost regressor": Recipe("xgboost.XGBRegressor"),
    "LightGBM": Recipe("lightgbm.LGBMClassifier", 2, {"verbose": -1}, has_text_labels=True, has_gaps=True),
    "LightGBM, 5 classes": Recipe("lightgbm.LGBMClassifier", 5, {"n_estimators": 40, "verbose": -1}),
    "LightGBM regressor": Recipe("lightgbm.LGBMRegressor", arguments={"verbose": -1}),
}


def _named(path: str) -> Callable[..., Any]:
    module, _, name = path.rpartition(".")
    found: Callable[..., Any] = getattr(importlib.import_module(module), name)
    return found


def features_for(recipe: Recipe, rows: int, seed: int = 1) -> NDArray[np.float32]:
    random = np.random.default_rng(seed)
    features = random.standard_normal((rows, _FEATURES), np.float32)
    if recipe.has_gaps:
        features[random.random(features.shape) < 0.05] = np.nan
    return features


def train_and_convert(recipe: Recipe) -> bytes:
    """The ONNX file, whose input is "x"."""
    features = features_for(recipe, _TRAINING_ROWS, seed=0)
    random = np.random.default_rng(2)
    scores = np.tanh(np.nan_to_num(features) @ random.standard_normal((_FEATURES, 8)) / 3)
    scores = scores @ random.standard_normal((8, max(recipe.classes, 1)))
    targets = scores.argmax(axis=1) if recipe.classes else scores[:, 0]
    if recipe.has_text_labels:
        targets = np.array([f"class {index}" for index in targets])

    estimator = _named(recipe.estimator)(**recipe.arguments)
    single = {"n_jobs": 1, "random_state": 0}
    estimator.set_params(**{key: value for key, value in single.items() if key in estimator.get_params()})
    if recipe.steps:
        estimator = _named("sklearn.pipeline.make_pipeline")(*(_named(step)() for step in recipe.steps), estimator)
    library = recipe.estimator.partition(".")[0]
    convert = _named("skl2onnx.convert_sklearn" if library == "sklearn" else f"onnxmltools.convert_{library}")
    types = "skl2onnx.common.data_types" if library == "sklearn" else "onnxmltools.convert.common.data_types"
    with warnings.catch_warnings(action="ignore"):
        estimator.fit(features, targets)
        declared = [("x", _named(f"{types}.FloatTensorType")([None, _FEATURES]))]
        options = {"target_opset": {"": 20, "ai.onnx.ml": 3}} if library == "sklearn" else {}
        model = convert(estimator, initial_types=declared, **options)
    return bytes(model.SerializeToString())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.classical", description=__doc__)
    parser.add_argument("--only", choices=RECIPES, nargs="+", default=list(RECIPES))
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 100, 10_000], help="default: %(default)s")
    arguments = parser.parse_args()
    for name in arguments.only:
        model = train_and_convert(RECIPES[name])
        for rows in arguments.rows:
            print(compare_times(f"{name}, {rows} rows", model, {"x": features_for(RECIPES[name], rows)}), flush=True)


if __name__ == "__main__":
    main()
