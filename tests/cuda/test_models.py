"""The tree kernels and cuML against scikit-learn."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from threadpoolctl import threadpool_limits

from gpudcis.kernels.device import CPU
from gpudcis.models.classifiers import PairwiseClassifier
from gpudcis.models.trees import TreeEnsemble
from gpudcis.training import estimators

RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(1500, 6)).astype(np.float32)
LABELS = np.digitize(FEATURES[:, 0] + FEATURES[:, 1] * FEATURES[:, 2] / 2, (-0.5, 0.5))
WEIGHTS = RANDOM.uniform(0.05, 0.3, len(FEATURES))
needs_real_gpu = pytest.mark.parametrize("gpu", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


@pytest.fixture(scope="module", params=["forest", "boosting"])
def tree_case(request):
    """Train on even multiples of 1/14 and predict on all, so that many values are one ulp from a threshold."""
    training_features = np.rint(2 * FEATURES) / 7 + 3
    if request.param == "forest":
        model = RandomForestClassifier(40, random_state=0)
    else:
        model = HistGradientBoostingClassifier(max_iter=10)
    features = np.rint(4 * FEATURES) / 14 + 3
    features = np.concatenate([features, np.nextafter(features, 99), np.nextafter(features, -99)])
    if request.param == "boosting":  # Treelite does not import where a forest sends missing values.
        training_features[::11, 0] = features[::13, :2] = np.nan
    with threadpool_limits(1):
        model.fit(training_features, LABELS if request.param == "forest" else LABELS > 0)
        return TreeEnsemble.from_sklearn(model).to_bytes(), features, model.predict_proba(features)


def test_tree_predictions_match_sklearn_on_worker_stream(gpu, tree_case):
    serialised, features, expected = tree_case
    with gpu.use_worker_stream():
        actual = gpu.to_host(TreeEnsemble.from_bytes(serialised).predict_probabilities(gpu, gpu.xp.asarray(features)))
    np.testing.assert_allclose(actual, expected.astype(np.float32), atol=2e-7, strict=True)


def test_cpu_tree_predictions_match_sklearn(tree_case):
    serialised, features, expected = tree_case
    actual = TreeEnsemble.from_bytes(serialised).predict_probabilities(CPU, features)
    np.testing.assert_allclose(actual, expected.astype(np.float32), atol=2e-7, strict=True)


def test_cuml_accepts_arguments_and_keeps_cupy_allocator(monkeypatch):
    class FitCalledError(Exception):
        pass

    def fit(*_, **__):
        raise FitCalledError

    cupy = pytest.importorskip("cupy")
    device, allocator = SimpleNamespace(cuda=True, xp=cupy), cupy.cuda.get_allocator()
    cuml = estimators._import_cuml(device)
    assert cupy.cuda.get_allocator() == allocator
    for estimator in (cuml.ensemble.RandomForestClassifier, cuml.linear_model.LogisticRegression, cuml.svm.SVC):
        monkeypatch.setattr(estimator, "fit", fit)
    with pytest.raises(FitCalledError):
        estimators.fit_forest(device, FEATURES, LABELS, 0, 1, 20)
    for fit_estimator in (estimators.fit_logistic, estimators.fit_svm):
        with pytest.raises(FitCalledError):
            fit_estimator(device, FEATURES, LABELS > 0, WEIGHTS, 1.0)


@needs_real_gpu
def test_cuml_forest_predicts_on_both_devices(gpu):
    trees = TreeEnsemble.from_bytes(estimators.fit_forest(gpu, FEATURES, LABELS, 0, 1, 20).to_bytes())
    probabilities = trees.predict_probabilities(CPU, FEATURES)
    assert (probabilities.argmax(axis=1) == LABELS).mean() > 0.85
    np.testing.assert_allclose(
        gpu.to_host(trees.predict_probabilities(gpu, gpu.xp.asarray(FEATURES))), probabilities, atol=1e-5
    )


@needs_real_gpu
def test_cuml_logistic_regression_and_svm_match_sklearn(gpu):
    def fit_and_compute_margins(device):
        arrays = {
            "columns": np.arange(6),
            "centre": 0,
            "scale": 1,
            "low": -9,
            "high": 9,
            "svm_projection": np.eye(6) / 4,
        }
        arrays |= estimators.fit_logistic(device, FEATURES, LABELS > 0, WEIGHTS, 0.1)
        arrays |= estimators.fit_svm(device, FEATURES / 4, LABELS > 0, WEIGHTS, 3.0)
        return PairwiseClassifier(arrays).compute_margins(CPU, FEATURES)

    expected = fit_and_compute_margins(CPU)
    for name, actual in fit_and_compute_margins(gpu).items():
        np.testing.assert_allclose(actual, expected[name], atol=0.15)
