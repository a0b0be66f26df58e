"""Logistic model trees for two classes (Landwehr, Hall and Frank, Machine Learning 59, 2005).

C4.5 grows the tree. At each node LogitBoost adds simple regressions to the parent's logistic model. CART's
cross-validated cost-complexity pruning then reduces the tree, often to its root.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit

from gpudcis.mammography.classifiers.logitboost import run_logitboost
from gpudcis.mammography.classifiers.splits import (
    SortedFeatures,
    compute_entropy,
    find_best_split,
    partition_rows,
    sort_features,
)
from gpudcis.mammography.dataset import Samples, assign_patient_folds

MIN_ROWS_TO_SPLIT = 15
MIN_ROWS_TO_BOOST = 5
PRUNING_FOLDS = 5


class ModelTree(NamedTuple):
    """A tree as arrays indexed by node. Node 0 is the root, and children follow their parent."""

    child: np.ndarray  # the left child (values <= threshold); the right child is the next node; 0 at a leaf
    feature: np.ndarray
    threshold: np.ndarray
    model: np.ndarray  # [nodes, features + 1]: the log odds' coefficients and intercept

    def compute_log_odds(self, values: np.ndarray) -> np.ndarray:
        """Return the log odds of the positive class for each row of `values`."""
        return _predict_log_odds(*self, values)

    def prune(self, alpha_limits: np.ndarray, alpha: float) -> "ModelTree":
        """Return the subtree for the complexity parameter `alpha`."""
        return ModelTree(np.where(alpha_limits > alpha, self.child, 0), *self[1:])


def fit_model_trees(samples: Samples, iterations: Sequence[int], seed: int) -> list[ModelTree]:
    """Return one pruned tree for each number of LogitBoost `iterations` per node. The trees share their splits."""
    sorted_features = sort_features(samples.values)
    trees = _grow_trees(sorted_features, samples, np.ones(len(samples.values), bool), iterations)
    # Each subtree of the pruning sequence is represented by the geometric mean of the alphas for which it is optimal.
    breakpoints = [np.unique(np.append(alpha_limits, 0)) for _, alpha_limits in trees]
    alphas = [np.append(np.sqrt(values[:-1] * values[1:]), np.inf) for values in breakpoints]
    errors = [np.zeros(len(alpha), np.int64) for alpha in alphas]
    prunable = [i for i, alpha in enumerate(alphas) if len(alpha) > 1]
    if prunable:
        folds = assign_patient_folds(samples, PRUNING_FOLDS, np.random.default_rng(seed))
        for fold in np.unique(folds):
            validation = samples.select_rows(folds == fold)
            fold_trees = _grow_trees(sorted_features, samples, folds != fold, [iterations[i] for i in prunable])
            for i, (tree, alpha_limits) in zip(prunable, fold_trees, strict=True):
                for j, alpha in enumerate(alphas[i]):
                    errors[i][j] += np.count_nonzero(
                        (tree.prune(alpha_limits, alpha).compute_log_odds(validation.values) > 0)
                        != validation.malignant
                    )
    # Break ties in favour of the smallest subtree.
    return [
        tree.prune(alpha_limits, alpha[::-1][error[::-1].argmin()])
        for (tree, alpha_limits), alpha, error in zip(trees, alphas, errors, strict=True)
    ]


def _grow_trees(
    sorted_features: SortedFeatures, samples: Samples, row_mask: np.ndarray, iterations: Sequence[int]
) -> list[tuple[ModelTree, np.ndarray]]:
    """Return unpruned trees, each with the complexity parameter at which each of its nodes becomes a leaf."""
    labels = samples.malignant.astype(np.int64)
    rows = np.flatnonzero(row_mask).astype(np.uint32)
    max_node_count = len(rows) + 1
    child, feature, threshold = (
        np.zeros(max_node_count, np.int64),
        np.zeros(max_node_count, np.int64),
        np.zeros(max_node_count),
    )
    spans = np.zeros((max_node_count, 2), np.int64)
    node_count = _split_nodes(sorted_features, samples.values, labels, rows, child, feature, threshold, spans)
    trees = []
    for iteration_count in iterations:
        model = np.zeros((node_count, samples.values.shape[1] + 1))
        errors = _fit_nodes(samples.values, labels, rows, child, spans, iteration_count, model)
        tree = ModelTree(child[:node_count], feature[:node_count], threshold[:node_count], model)
        trees.append((tree, _compute_alpha_limits(tree.child, errors) / max(len(rows), 1)))
    return trees


@njit(cache=True)
def _split_nodes(
    sorted_features: SortedFeatures,
    values: np.ndarray,
    labels: np.ndarray,
    rows: np.ndarray,
    child: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    spans: np.ndarray,
) -> int:
    """Grow a C4.5 tree into the output arrays and return its node count; `spans` are ranges of the reordered `rows`."""
    feature_count = values.shape[1]
    weight = np.ones(len(labels), np.int64)
    gain, ratio, best_thresholds = np.empty(feature_count), np.empty(feature_count), np.empty(feature_count)
    spans[0, 1] = len(rows)
    node, node_count = -1, 1
    while node + 1 < node_count:
        node += 1
        start, stop = spans[node, 0], spans[node, 1]
        node_rows, total, positive = rows[start:stop], stop - start, 0
        for row in node_rows:
            positive += labels[row]
        if total < MIN_ROWS_TO_SPLIT or positive == 0 or positive == total:
            continue
        min_leaf_size = min(max(total // 20, 2), 25)
        gain_sum, positive_gain_count = 0.0, 0
        for column in range(feature_count):
            entropy, best_thresholds[column], left_count, candidate_count = find_best_split(
                sorted_features, column, node_rows, weight, labels, total, positive, min_leaf_size
            )
            # Release 8 of C4.5 penalizes a feature by its number of candidate thresholds.
            gain[column] = (
                compute_entropy(sorted_features.n_log_n, total, positive) - entropy - np.log(max(candidate_count, 1))
            )
            if gain[column] > 1e-9:
                ratio[column] = gain[column] / compute_entropy(sorted_features.n_log_n, total, left_count)
                gain_sum += gain[column]
                positive_gain_count += 1
        best = -1
        for column in range(feature_count if positive_gain_count else 0):
            if gain[column] >= 0.999 * gain_sum / positive_gain_count and (best < 0 or ratio[column] > ratio[best]):
                best = column
        if best >= 0:
            middle = start + partition_rows(values, node_rows, best, best_thresholds[best])
            child[node], feature[node], threshold[node] = node_count, best, best_thresholds[best]
            spans[node_count, 0], spans[node_count, 1], spans[node_count + 1, 0], spans[node_count + 1, 1] = (
                start,
                middle,
                middle,
                stop,
            )
            node_count += 2
    return node_count


@njit(cache=True)
def _fit_nodes(
    values: np.ndarray,
    labels: np.ndarray,
    rows: np.ndarray,
    child: np.ndarray,
    spans: np.ndarray,
    iterations: int,
    model: np.ndarray,
) -> np.ndarray:
    """Write each node's logistic model to `model`, and return each node's misclassified count."""
    errors = np.empty(len(model))
    for node in range(len(model)):
        node_rows = rows[spans[node, 0] : spans[node, 1]]
        node_iterations = iterations if node == 0 or len(node_rows) >= MIN_ROWS_TO_BOOST else 0
        errors[node] = run_logitboost(values, labels, node_rows, model[node], node_iterations)
        for column in range(model.shape[1] if child[node] else 0):
            model[child[node], column] = model[child[node] + 1, column] = model[node, column]
    return errors


@njit(cache=True)
def _compute_alpha_limits(child: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Weakest-link pruning: repeatedly collapse the branch that saves the fewest errors per additional leaf."""
    node_count = len(child)
    alpha_limits, subtree_errors, leaf_counts = np.zeros(node_count), np.empty(node_count), np.empty(node_count)
    active_child, is_pruned = child.copy(), np.zeros(node_count, np.bool_)
    alpha = 0.0
    while active_child[0]:
        weakest_node, min_saving = 0, np.inf
        for node in range(node_count - 1, -1, -1):
            subtree_errors[node], leaf_counts[node] = errors[node], 1
            left_child = active_child[node]
            if left_child:
                subtree_errors[node], leaf_counts[node] = (
                    subtree_errors[left_child] + subtree_errors[left_child + 1],
                    leaf_counts[left_child] + leaf_counts[left_child + 1],
                )
                saving = (errors[node] - subtree_errors[node]) / (leaf_counts[node] - 1)
                if saving <= min_saving:
                    weakest_node, min_saving = node, saving
        alpha = max(alpha, min_saving)
        is_pruned[weakest_node] = True
        for node in range(weakest_node, node_count):
            if is_pruned[node] and active_child[node]:
                is_pruned[active_child[node]] = is_pruned[active_child[node] + 1] = True
                alpha_limits[node], active_child[node] = alpha, 0
    return alpha_limits


@njit(cache=True)
def _predict_log_odds(
    child: np.ndarray, feature: np.ndarray, threshold: np.ndarray, model: np.ndarray, values: np.ndarray
) -> np.ndarray:
    log_odds = np.empty(len(values))
    for row in range(len(values)):
        node = 0
        while child[node]:
            node = child[node] + (values[row, feature[node]] > threshold[node])
        log_odds[row] = model[node, -1]
        for column in range(values.shape[1]):
            log_odds[row] += model[node, column] * values[row, column]
    return log_odds
