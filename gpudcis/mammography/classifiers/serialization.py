"""Fitted classifiers as bytes: NumPy arrays, or a Treelite checkpoint for the forest."""

import io

import numpy as np
from sklearn.ensemble import RandomForestClassifier

from gpudcis.kernels.device import CPU
from gpudcis.mammography.classifiers.forest import compute_max_features
from gpudcis.mammography.classifiers.model_tree import ModelTree, fit_model_trees
from gpudcis.mammography.classifiers.registry import (
    compute_gaussian_scores,
    compute_plane_scores,
    fit_gaussians,
    fit_planes,
    score_with_knn,
)
from gpudcis.mammography.dataset import Samples
from gpudcis.models.trees import TreeEnsemble


def fit_and_serialize(classifier: str, parameter: float, train: Samples, seed: int) -> bytes:
    """Fit the named `classifier` with `parameter` to the scaled samples `train`, and return its file content."""
    arrays: tuple[np.ndarray, ...]
    match classifier:
        case "forest":
            max_features = compute_max_features(train.values.shape[1])
            forest = RandomForestClassifier(
                int(parameter), criterion="entropy", max_features=max_features, random_state=seed
            )
            return TreeEnsemble.from_sklearn(forest.fit(train.values, train.malignant)).to_bytes()
        case "svm":
            arrays = (fit_planes(train, [parameter]),)
        case "lmt":
            arrays = fit_model_trees(train, [int(parameter)], seed)[0]
        case "knn":
            arrays = train.values, train.malignant
        case _:
            arrays = fit_gaussians(train)
    buffer = io.BytesIO()
    np.savez(buffer, *arrays)
    return buffer.getvalue()


def predict_from_serialized(classifier: str, parameter: float, content: bytes, queries: np.ndarray) -> np.ndarray:
    """Score the scaled `queries` with the output of `fit_and_serialize`, on the same scale as during tuning."""
    if classifier == "forest":
        return TreeEnsemble.from_bytes(content).predict_probabilities(CPU, queries)[:, 1].astype(float)
    arrays = list(np.load(io.BytesIO(content), allow_pickle=False).values())
    match classifier:
        case "svm":
            return compute_plane_scores(arrays[0], queries)[0]
        case "lmt":
            return _validate_tree(ModelTree(*arrays), queries.shape[1]).compute_log_odds(queries)
        case "knn":
            return score_with_knn(Samples(arrays[0], arrays[1], np.arange(len(arrays[1]))), queries, [parameter], 0)[0]
        case _:
            count, mean, variance = arrays
            return compute_gaussian_scores(count, mean, variance, queries)


def _validate_tree(tree: ModelTree, feature_count: int) -> ModelTree:
    """Reject invalid indices and cycles, which the compiled traversal does not check."""
    node_count = len(tree.model)
    if not (
        node_count
        and [array.shape for array in tree]
        == [(node_count,), (node_count,), (node_count,), (node_count, feature_count + 1)]
        and ((tree.child == 0) | ((tree.child > np.arange(node_count)) & (tree.child < node_count - 1))).all()
        and ((tree.feature >= 0) & (tree.feature < feature_count)).all()
    ):
        raise ValueError("the tree has invalid shapes or indices")
    return tree
