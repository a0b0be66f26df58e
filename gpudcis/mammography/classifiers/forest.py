"""Random forest predictions, computed without storing the trees.

The benchmark grows millions of trees on about a hundred rows each, where scikit-learn's setup cost dominates. Here the
query rows descend each tree as it grows, and branches that no query reaches are not grown.
"""

import numpy as np
from numba import njit

from gpudcis.mammography.classifiers.splits import SortedFeatures, find_best_split, partition_rows, sort_features


def compute_max_features(feature_count: int) -> int:
    """Return the number of features to try at each node: floor(log2(`feature_count`)) + 1."""
    return feature_count.bit_length()


def predict_tree_votes(
    values: np.ndarray, positive: np.ndarray, queries: np.ndarray, tree_count: int, seed: int
) -> np.ndarray:
    """Return [trees, queries]: the fraction of `positive` rows of `values` in the leaf that each query reaches."""
    votes = np.empty((tree_count, len(queries)))
    sorted_features = sort_features(values)
    _grow_and_vote(
        sorted_features, values, positive.astype(np.int64), queries, compute_max_features(values.shape[1]), seed, votes
    )
    return votes


@njit(cache=True)
def _draw_integer(state: int, limit: int) -> tuple[int, int]:
    """Return the next state of Knuth's 64-bit linear congruential generator, and an integer in [0, `limit`)."""
    state = int(np.int64(np.uint64(state) * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)))
    return state, (((state >> 32) & 0xFFFFFFFF) * limit) >> 32


@njit(cache=True)
def _grow_and_vote(
    sorted_features: SortedFeatures,
    values: np.ndarray,
    labels: np.ndarray,
    queries: np.ndarray,
    max_features: int,
    state: int,
    votes: np.ndarray,
) -> None:
    row_count, feature_count = values.shape
    features = np.arange(feature_count)
    query_indices = np.arange(len(queries)).astype(np.uint32)
    rows = np.empty(row_count, np.uint32)
    weights, positive_weights = np.empty(row_count, np.int64), np.empty(row_count, np.int64)
    for tree in range(len(votes)):
        weights[:] = 0
        for _ in range(row_count):
            state, row = _draw_integer(state, row_count)
            weights[row] += 1
        in_bag_count = 0
        for row in range(row_count):
            positive_weights[row] = weights[row] * labels[row]
            rows[in_bag_count] = row
            in_bag_count += weights[row] > 0
        pending = [(0, in_bag_count, 0, len(query_indices))]
        while pending:
            start, stop, query_start, query_stop = pending.pop()
            node_rows = rows[start:stop]
            total, positive = 0, 0
            for row in node_rows:
                total += weights[row]
                positive += positive_weights[row]
            best_entropy, best_feature, threshold = np.inf, -1, 0.0
            for i in range(feature_count if 0 < positive < total else 0):
                if i >= max_features and best_feature >= 0:
                    break
                state, offset = _draw_integer(state, feature_count - i)
                features[i], features[i + offset] = features[i + offset], features[i]
                entropy, candidate_threshold, _, _ = find_best_split(
                    sorted_features, features[i], node_rows, weights, positive_weights, total, positive, 1
                )
                if entropy < best_entropy:
                    best_entropy, best_feature, threshold = entropy, features[i], candidate_threshold
            if best_feature < 0:
                for query in query_indices[query_start:query_stop]:
                    votes[tree, query] = positive / total
                continue
            middle = start + partition_rows(values, node_rows, best_feature, threshold)
            query_middle = query_start + partition_rows(
                queries, query_indices[query_start:query_stop], best_feature, threshold
            )
            if query_middle > query_start:
                pending.append((start, middle, query_start, query_middle))
            if query_middle < query_stop:
                pending.append((middle, stop, query_middle, query_stop))
