"""Classical models, fitted to seeded data and converted with their converters' defaults."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

FEATURES = 20
_SCIKIT: dict[str, tuple[str, dict[str, Any]]] = {
    "logistic": ("linear_model.LogisticRegression", {}),
    "random_forest": ("ensemble.RandomForestClassifier", {"n_estimators": 20}),
    "gradient_boosting": ("ensemble.GradientBoostingClassifier", {"n_estimators": 20}),
    "svc": ("svm.SVC", {"probability": True}),
    "mlp": ("neural_network.MLPClassifier", {"max_iter": 20}),
    "knn": ("neighbors.KNeighborsClassifier", {}),
    "naive_bayes": ("naive_bayes.GaussianNB", {}),
    "kmeans": ("cluster.KMeans", {"n_clusters": 3}),
}


def rows(count: int, seed: int) -> Any:
    return np.random.default_rng(seed).standard_normal((count, FEATURES), np.float32)


def converted(name: str, count: int = 500, classes: int = 3, **options: Any) -> Any:
    x = rows(count, 0)
    score = x[:, 0] * x[:, 1] + np.sin(3 * x[:, 2]) + x[:, 3:].sum(1) / 4 + rows(count, 1)[:, 0] / 2
    y = np.digitize(score, np.quantile(score, np.arange(1, classes) / classes))
    np.random.seed(0)
    if name in _SCIKIT:
        module, kind = _SCIKIT[name][0].split(".")
        model = getattr(import_module(f"sklearn.{module}"), kind)(**_SCIKIT[name][1])
        scaler = import_module("sklearn.preprocessing").StandardScaler()
        pipeline = import_module("sklearn.pipeline").make_pipeline(scaler, model).fit(x, y)
        return import_module("skl2onnx").to_onnx(pipeline, x[:1])
    kind = {"xgboost": "XGBClassifier", "lightgbm": "LGBMClassifier"}[name]
    model = getattr(import_module(name), kind)(n_jobs=1, verbosity=0, **options).fit(x, y)
    types = [("X", import_module("onnxmltools.convert.common.data_types").FloatTensorType([None, FEATURES]))]
    return getattr(import_module("onnxmltools"), f"convert_{name}")(model, initial_types=types)


def export_classical(name: str, path: Path) -> list[dict[str, Any]]:
    path.write_bytes(converted(name).SerializeToString())
    return [{"X": rows(count, count)} for count in (1, 300)]
