import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import check_estimator

from gpudcis.mammography.classifiers.estimator import LogisticModelTree
from gpudcis.mammography.classifiers.registry import CLASSIFIERS, VARIANCE_FLOOR
from gpudcis.mammography.classifiers.serialization import fit_and_serialize, predict_from_serialized
from gpudcis.mammography.classifiers.svm import fit_linear_svms
from gpudcis.mammography.dataset import Samples


def make_linear_problem(count=100, width=5, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.random((count, width))
    malignant = 8 * (values[:, 0] - values[:, 1]) + rng.logistic(size=count) > 0
    return Samples(values, malignant, np.arange(count)), rng.random((60, width))


def compute_svm_objective(plane, samples, cost):
    margin = (samples.values @ plane[:-1] + plane[-1]) * np.where(samples.malignant, 1, -1)
    return plane[:-1] @ plane[:-1] / 2 + cost * np.maximum(1 - margin, 0).sum()


@pytest.mark.parametrize("shape", ["tall", "wide", "tied"])
def test_svm_is_at_least_as_optimal_as_libsvm(shape):
    samples, _ = make_linear_problem(50, 80 if shape == "wide" else 5)
    if shape == "tied":
        samples = samples._replace(values=samples.values.round()[:, [0, 0, 1, 2]])
    costs = np.array(CLASSIFIERS["svm"].grid, float)
    for plane, cost in zip(fit_linear_svms(samples.values, samples.malignant, costs), costs, strict=True):
        oracle = SVC(kernel="linear", C=cost, tol=1e-6).fit(samples.values, samples.malignant)
        oracle_objective = compute_svm_objective(np.append(oracle.coef_, oracle.intercept_), samples, cost)
        assert compute_svm_objective(plane, samples, cost) <= oracle_objective * (1 + 1e-5)
        assert plane[:-1] == pytest.approx(oracle.coef_[0], abs=0.02 * max(1, abs(plane).max()))


def test_forest_matches_scikit_learn():
    samples, queries = make_linear_problem()
    oracle = RandomForestClassifier(300, criterion="entropy", max_features=3, random_state=0)
    expected = oracle.fit(samples.values, samples.malignant).predict_proba(queries)[:, 1]
    large, small = CLASSIFIERS["forest"].score_grid(samples, queries, [3000, 50], 1)
    assert abs(large - expected).mean() < 0.025
    assert np.array_equal(small, CLASSIFIERS["forest"].score_grid(samples, queries, [50], 1)[0])


def test_neighbours_and_bayes_match_scikit_learn():
    samples, queries = make_linear_problem()
    for count, actual in zip((1, 7), CLASSIFIERS["knn"].score_grid(samples, queries, (1, 7), 0), strict=True):
        oracle = KNeighborsClassifier(count, weights="distance").fit(samples.values, samples.malignant)
        assert actual == pytest.approx(oracle.predict_proba(queries)[:, 1], abs=0.005)
    oracle = GaussianNB(var_smoothing=VARIANCE_FLOOR / samples.values.var(axis=0).max())
    expected = np.diff(oracle.fit(samples.values, samples.malignant).predict_log_proba(queries))[:, 0]
    assert np.sinh(CLASSIFIERS["bayes"].score_grid(samples, queries, [0], 0)[0]) == pytest.approx(expected)


def test_model_tree_passes_the_estimator_checks():
    results = check_estimator(LogisticModelTree(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 40


def test_model_tree_is_pruned_to_logistic_regression_on_linear_data():
    samples, queries = make_linear_problem(400, 3)
    tree = LogisticModelTree(60, random_state=0).fit(samples.values, samples.malignant)
    oracle = LogisticRegression(alpha=0).fit(samples.values, samples.malignant)
    assert tree.tree_.child[0] == 0
    assert tree.predict_proba(queries) == pytest.approx(oracle.predict_proba(queries), abs=0.01)


def test_model_tree_splits_on_nonlinear_data():
    values = np.random.default_rng(0).random((800, 3))
    labels = np.where(values[:, 0] < 0.5, values[:, 1] > 0.7, values[:, 1] < 0.8)
    tree = LogisticModelTree(random_state=0).fit(values[:400], labels[:400])
    assert tree.score(values[400:], labels[400:]) > 0.95
    assert LogisticRegression().fit(values[:400], labels[:400]).score(values[400:], labels[400:]) < 0.8


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_serialized_classifier_matches_tuning_scores(name):
    samples, queries = make_linear_problem()
    parameter = CLASSIFIERS[name].grid[-1]
    actual = predict_from_serialized(name, parameter, fit_and_serialize(name, parameter, samples, 3), queries)
    (expected,) = CLASSIFIERS[name].score_grid(samples, queries, [parameter], 3)
    assert abs(actual - expected).mean() < (0.08 if name == "forest" else 1e-9)
    assert roc_auc_score(queries[:, 0] > queries[:, 1], actual) > 0.7


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_constant_features_give_constant_finite_score(name):
    samples = Samples(np.zeros((30, 2)), np.arange(30) % 3 == 0, np.arange(30))
    scores = CLASSIFIERS[name].score_grid(samples, np.zeros((4, 2)), CLASSIFIERS[name].grid, 0)
    assert np.isfinite(scores).all()
    assert not np.ptp(scores, axis=1).any()
