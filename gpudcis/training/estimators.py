"""Fitting with cuML on a GPU and scikit-learn on the CPU. Each function returns NumPy arrays or a `TreeEnsemble`.

`features` is a host array [n, F]; `labels` and `weights` are [n].
"""

from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

from gpudcis.kernels.device import Device
from gpudcis.models.trees import TreeEnsemble

MAX_TREE_DEPTH, MAX_SAMPLES_PER_TREE = 16, 24_000
MIN_LEAF_SAMPLE_COUNT, MIN_LEAF_FRACTION = 5, 1 / 2000
"""Depth and leaf size bound the bundle's size and the inference time. A limit on the leaf count would not mean the
same to both libraries: cuML grows a tree breadth-first, and scikit-learn best-first."""


def fit_forest(
    device: Device, features: np.ndarray, labels: np.ndarray, seed: int, thread_count: int, tree_count: int
) -> TreeEnsemble:
    """Fit a random forest to `labels`, which are consecutive class indices from 0."""
    tree_sample_count = min(MAX_SAMPLES_PER_TREE, len(features))
    parameters = {
        "n_estimators": tree_count,
        "max_depth": MAX_TREE_DEPTH,
        "max_features": "sqrt",
        "min_samples_leaf": max(MIN_LEAF_SAMPLE_COUNT, round(MIN_LEAF_FRACTION * tree_sample_count)),
        "max_samples": tree_sample_count / len(features),
        "random_state": seed,
    }
    if device.cuda:
        forest = _import_cuml(device).ensemble.RandomForestClassifier(**parameters)
        return TreeEnsemble(forest.fit(features, labels.astype(np.int32)).as_treelite())
    forest = RandomForestClassifier(n_jobs=thread_count, **parameters)
    return TreeEnsemble.from_sklearn(forest.fit(features, labels))


def fit_logistic(
    device: Device, features: np.ndarray, labels: np.ndarray, weights: np.ndarray, cost: float, name: str = "logistic"
) -> dict[str, np.ndarray]:
    """Fit a logistic model to boolean `labels`, with an L2 penalty if `name` is `ridge` and an L1 penalty otherwise.

    `cost` is the inverse of the penalty's strength.
    """
    is_ridge = name == "ridge"
    if device.cuda:
        # cuML scales its penalty by the mean loss, so `cost` has the same meaning only if the weights average 1.
        cost, weights = float(cost * weights.mean()), weights / weights.mean()
        model = _import_cuml(device).linear_model.LogisticRegression(
            penalty="l2" if is_ridge else "l1", C=cost, output_type="numpy"
        )
    else:
        model = LogisticRegression(alpha=1 / cost, l1_ratio=0 if is_ridge else 1, tol=1e-3)
    model.fit(features, labels.astype(np.int32), sample_weight=weights)
    return {f"{name}_weights": np.ravel(model.coef_), f"{name}_bias": np.ravel(model.intercept_)}


def fit_svm(
    device: Device, features: np.ndarray, labels: np.ndarray, weights: np.ndarray, cost: float
) -> dict[str, np.ndarray]:
    """Fit an SVM with an RBF kernel of gamma 1 to boolean `labels`; `cost` is scikit-learn's C."""
    if device.cuda:
        model = _import_cuml(device).svm.SVC(C=cost, gamma=1.0, output_type="numpy")
    else:
        model = SVC(C=cost, gamma=1.0)
    model.fit(features, labels.astype(np.int32), sample_weight=weights)
    return {
        "svm_vectors": np.asarray(model.support_vectors_, np.float32),
        "svm_weights": np.ravel(model.dual_coef_),
        "svm_bias": np.ravel(model.intercept_),
    }


def fit_boosting(features: np.ndarray, labels: np.ndarray, weights: np.ndarray, depth: int, seed: int) -> TreeEnsemble:
    """Fit gradient-boosted trees of at most `depth` levels. Always on the CPU: cuML has no boosting estimator."""
    model = HistGradientBoostingClassifier(
        max_iter=150,
        learning_rate=0.07,
        max_depth=depth,
        max_features=0.2,
        max_bins=32,
        l2_regularization=10,
        early_stopping=False,
        random_state=seed,
    )
    return TreeEnsemble.from_sklearn(model.fit(features, labels, sample_weight=weights))


def _import_cuml(device: Device) -> Any:
    """Import cuML and restore CuPy's memory pool, which the import replaces with a slower allocator."""
    import cuml

    device.xp.cuda.set_allocator(device.xp.get_default_memory_pool().malloc)
    return cuml
