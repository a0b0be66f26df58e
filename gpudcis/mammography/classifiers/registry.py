"""The paper's five classifiers and their parameter grids."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from gpudcis.mammography.classifiers.forest import predict_tree_votes
from gpudcis.mammography.classifiers.model_tree import fit_model_trees
from gpudcis.mammography.classifiers.svm import fit_linear_svms
from gpudcis.mammography.dataset import Samples

# Scaled features span 0 to 1. Without a floor, a feature that is constant in one class would dominate the likelihood.
VARIANCE_FLOOR = 1e-3


def score_with_svm(train: Samples, queries: np.ndarray, costs: Sequence[float], seed: int) -> np.ndarray:
    return compute_plane_scores(fit_planes(train, costs), queries)


def fit_planes(train: Samples, costs: Sequence[float]) -> np.ndarray:
    """Fit one linear SVM for each of `costs`, scaled so that training scores have mean 0 and deviation 1.

    The common scale lets one calibration serve the fits of all folds.
    """
    planes = fit_linear_svms(train.values, train.malignant, np.array(costs, float))
    scores = compute_plane_scores(planes, train.values)
    planes[:, -1] -= scores.mean(axis=1)
    return planes / (scores.std(axis=1, keepdims=True) + 1e-3)


def compute_plane_scores(planes: np.ndarray, queries: np.ndarray) -> np.ndarray:
    # Rounding makes equal rows tie regardless of the BLAS summation order.
    """Return the [planes, queries] decision values."""
    return (planes[:, :-1] @ queries.T + planes[:, -1:]).round(9)


def score_with_forest(train: Samples, queries: np.ndarray, sizes: Sequence[float], seed: int) -> np.ndarray:
    tree_counts = np.array(sizes, int)
    votes = predict_tree_votes(train.values, train.malignant, queries, tree_counts.max(), seed)
    return votes.cumsum(axis=0)[tree_counts - 1] / tree_counts[:, None]


def score_with_model_tree(train: Samples, queries: np.ndarray, iterations: Sequence[float], seed: int) -> np.ndarray:
    return np.array(
        [tree.compute_log_odds(queries) for tree in fit_model_trees(train, list(map(int, iterations)), seed)]
    )


def score_with_knn(train: Samples, queries: np.ndarray, counts: Sequence[float], seed: int) -> np.ndarray:
    """Return inverse-distance weighted votes. Rows tied with the K-th neighbour, common in clinical data, also vote."""
    distance = cdist(queries, train.values).round(12)
    weight = 1 / (distance + 1e-3)
    radii = np.sort(distance, axis=1)[:, np.minimum(np.array(counts, int), len(train.values)) - 1]
    votes = (weight * (distance <= radius[:, None]) for radius in radii.T)
    return np.array([vote @ train.malignant / vote.sum(axis=1) for vote in votes]).round(12)


def score_with_naive_bayes(train: Samples, queries: np.ndarray, _: Sequence[float], seed: int) -> np.ndarray:
    return compute_gaussian_scores(*fit_gaussians(train), queries)[None]


def fit_gaussians(train: Samples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row counts, means and variances of the benign and the malignant class."""
    classes = train.values[~train.malignant], train.values[train.malignant]
    return (
        np.array([len(rows) for rows in classes]),
        np.array([rows.mean(axis=0) for rows in classes]),
        np.array([rows.var(axis=0) + VARIANCE_FLOOR for rows in classes]),
    )


def compute_gaussian_scores(
    count: np.ndarray, mean: np.ndarray, variance: np.ndarray, queries: np.ndarray
) -> np.ndarray:
    """Return the arcsinh of the log odds, which compresses their heavy tails for calibration."""
    likelihood = np.log(count) - ((queries[:, None] - mean) ** 2 / variance + np.log(variance)).sum(axis=2) / 2
    return np.arcsinh(likelihood[:, 1] - likelihood[:, 0])


class Classifier(NamedTuple):
    grid: tuple[float, ...]  # most regularized first, because ties select the first
    score_grid: Callable[[Samples, np.ndarray, Sequence[float], int], np.ndarray]
    """Maps (training samples, queries, parameters, seed) to [parameters, queries] scores; higher is more malignant."""


CLASSIFIERS = {
    "svm": Classifier((0.01, 0.1, 1, 10, 100, 1000), score_with_svm),
    "forest": Classifier((400, 350, 300, 250, 200, 150, 100, 50), score_with_forest),
    "lmt": Classifier((1, 3, 10, 30), score_with_model_tree),
    "knn": Classifier(tuple(range(20, 0, -1)), score_with_knn),
    "bayes": Classifier((0,), score_with_naive_bayes),
}
