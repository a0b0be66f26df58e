"""A learned correction to the region scores of a base model."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

_BATCH_ROW_COUNT = 2048
_MIN_PROBABILITY = 1e-6


@dataclass(frozen=True)
class Adaptation:
    """A sum of Gaussian kernels, centred on m labelled regions, that is added to the log odds of both scores.

    The correction tends to zero with distance from those regions, so other tissue keeps the base model's scores. The
    regions are stored with their labels, so that a later adaptation can be fitted to them and to new ones together.
    """

    features: np.ndarray
    """[m, F]: the regions' features, in the bundle's column order."""
    labels: np.ndarray
    """[m]: `benign`, `dcis` or `invasive`."""
    weights: np.ndarray
    """[m] sample weights."""
    slide_digests: np.ndarray
    """[m]: the content digest of each region's slide."""
    base_scores: np.ndarray
    """[m, 2]: the regions' scores without the adaptation."""
    mean: np.ndarray
    scale: np.ndarray
    """[F] each: the kernel is exp(-|a - b|²) of features standardized with these."""
    coefficients: np.ndarray
    """[m, 2]: each kernel's contribution to the DCIS and to the invasive log odds."""

    def correct_scores(self, features: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return the adapted [n, 2] probabilities, given [n, F] `features` and the base model's `scores`."""
        log_odds = compute_log_odds(scores)
        for start in range(0, len(features), _BATCH_ROW_COUNT):
            batch = slice(start, start + _BATCH_ROW_COUNT)
            log_odds[batch] += compute_kernel(features[batch], self.features, self.mean, self.scale) @ self.coefficients
        return expit(log_odds)


def compute_log_odds(probabilities: np.ndarray) -> np.ndarray:
    """Return the finite log odds of `probabilities`."""
    return logit(np.clip(probabilities, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY))


def compute_kernel(first: np.ndarray, second: np.ndarray, mean: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the [n, m] Gaussian kernel between two feature matrices. A missing value counts as `mean`."""
    first, second = (np.nan_to_num((features - mean) / scale).astype(np.float64) for features in (first, second))
    return np.exp(2 * first @ second.T - (first**2).sum(axis=1)[:, None] - (second**2).sum(axis=1))
