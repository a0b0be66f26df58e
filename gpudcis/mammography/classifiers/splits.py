"""The entropy-based split search that the forest and the model tree share."""

from typing import NamedTuple

import numpy as np
from numba import njit
from numba.cpython.unsafe.numbers import trailing_zeros
from scipy.special import xlogy


class SortedFeatures(NamedTuple):
    """A feature matrix presorted along every feature, so that tree nodes do not need to sort."""

    values: np.ndarray  # [features, rank]
    row: np.ndarray  # [features, rank]
    rank: np.ndarray  # [features, row]
    n_log_n: np.ndarray  # n ln n, indexed by n
    rank_bitmap: np.ndarray  # scratch space: one bit for each rank, all zero between searches


def sort_features(values: np.ndarray) -> SortedFeatures:
    """Presort the [rows, features] matrix `values`."""
    columns = np.ascontiguousarray(values.T)
    row = np.argsort(columns, axis=1, kind="stable")
    counts = np.arange(len(values) + 1.0)
    return SortedFeatures(
        np.take_along_axis(columns, row, axis=1),
        row.astype(np.uint32),
        np.argsort(row, axis=1).astype(np.uint32),
        xlogy(counts, counts),
        np.zeros(len(values) // 64 + 1, np.uint64),
    )


@njit(cache=True, inline="always")
def compute_entropy(n_log_n: np.ndarray, total: int, positive: int) -> float:
    """Return `total` times the class entropy, in nats, of `total` rows of which `positive` are positive."""
    return n_log_n[np.uint32(total)] - n_log_n[np.uint32(positive)] - n_log_n[np.uint32(total - positive)]


@njit(cache=True, inline="always")
def find_best_split(
    sorted_features: SortedFeatures,
    feature: int,
    rows: np.ndarray,
    weights: np.ndarray,
    positive_weights: np.ndarray,
    total: int,
    positive: int,
    min_leaf_weight: int,
) -> tuple[float, float, int, int]:
    """Find the threshold on `feature` that minimizes the weighted entropy of `rows`.

    `total` and `positive` are the sums of `weights` and `positive_weights` over `rows`. Returns the entropy (infinite
    if there is no valid split), the threshold, the weight at or below it, and the number of thresholds evaluated.
    """
    values, sorted_rows, ranks, n_log_n, rank_bitmap = sorted_features
    for row in rows:
        rank = ranks[feature, row]
        rank_bitmap[rank >> 6] |= np.uint64(1) << np.uint64(rank & 63)
    best_entropy, threshold, best_left_weight, candidate_count = np.inf, 0.0, 0, 0
    left_weight, left_positive_weight, previous = 0, 0, np.inf
    for word in range(len(rank_bitmap)):
        bits = rank_bitmap[word]
        rank_bitmap[word] = 0
        while bits:
            rank = np.uint32(word * 64 + np.int64(trailing_zeros(bits)))  # type: ignore[call-arg]
            bits &= bits - np.uint64(1)
            value = values[feature, rank]
            if value > previous and min_leaf_weight <= left_weight <= total - min_leaf_weight:
                candidate_count += 1
                entropy = compute_entropy(n_log_n, left_weight, left_positive_weight)
                entropy += compute_entropy(n_log_n, total - left_weight, positive - left_positive_weight)
                if entropy < best_entropy:
                    midpoint = (previous + value) / 2
                    best_entropy, threshold, best_left_weight = (
                        entropy,
                        midpoint if midpoint < value else previous,
                        left_weight,
                    )
            row = sorted_rows[feature, rank]
            left_weight += weights[row]
            left_positive_weight += positive_weights[row]
            previous = value
    return best_entropy, threshold, best_left_weight, candidate_count


@njit(cache=True)
def partition_rows(values: np.ndarray, rows: np.ndarray, feature: int, threshold: float) -> int:
    """Reorder `rows` in place so that those with `feature` <= `threshold` come first, and return their count."""
    left_count = 0
    for i in range(len(rows)):
        row = rows[i]
        rows[i] = rows[left_count]
        rows[left_count] = row
        left_count += values[row, feature] <= threshold
    return left_count
