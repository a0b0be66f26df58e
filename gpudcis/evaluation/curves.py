"""ROC and FROC curves with sample weights. Scores are sorted once, so that each bootstrap draw takes linear time."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from gpudcis.evaluation.bootstrap import BOOTSTRAP_DRAW_COUNT, compute_bootstrap_interval

UNDETECTED_SCORE = -np.inf
"""The score of a target that no region overlaps, which no threshold detects."""


class RocCurve:
    """The ROC curve of `scores` against boolean `labels`. Raises `ValueError` if a score is NaN."""

    def __init__(self, labels: ArrayLike, scores: ArrayLike) -> None:
        scores = np.asarray(scores, dtype=float)
        if np.isnan(scores).any():
            raise ValueError("`scores` contains NaN")
        self._labels = np.asarray(labels, dtype=bool)
        self._ranks = np.unique(-scores, return_inverse=True)[1]

    def compute_points(self, weights: ArrayLike = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return the false and true positive rates: (0, 0), then one for each distinct score. NaN without a class."""
        false_positives, true_positives = (
            np.bincount(self._ranks + 1, mask * np.asarray(weights), minlength=2).cumsum()
            for mask in (~self._labels, self._labels)
        )
        with np.errstate(invalid="ignore"):
            return false_positives / false_positives[-1], true_positives / true_positives[-1]

    def compute_auc(self, weights: ArrayLike = 1) -> float:
        """Return the area under the curve."""
        false_positive_rates, true_positive_rates = self.compute_points(weights)
        return float(np.trapezoid(true_positive_rates, false_positive_rates))


def compute_roc_auc(labels: ArrayLike, scores: ArrayLike) -> float:
    """Return the probability that a positive outscores a negative, ties counting half; NaN without both classes."""
    return RocCurve(labels, scores).compute_auc()


def compute_auc_interval(
    labels: ArrayLike, scores: ArrayLike, patients: ArrayLike, *, draw_count: int = BOOTSTRAP_DRAW_COUNT, seed: int = 0
) -> tuple[float, float] | None:
    """Return the 95% interval of the ROC AUC over `patients`; None with one patient or one class."""
    curve = RocCurve(labels, scores)
    interval = compute_bootstrap_interval(curve.compute_auc, patients, draw_count=draw_count, seed=seed)
    return None if interval is None else (float(interval[0]), float(interval[1]))


class _SortedScores:
    """The scores of several slides in descending order, each with the index of its slide."""

    def __init__(self, scores_by_slide: Sequence[ArrayLike]) -> None:
        arrays = [np.asarray(scores, dtype=float) for scores in scores_by_slide]
        values = np.concatenate([np.empty(0), *arrays])
        order = np.argsort(-values, kind="stable")
        self.values = values[order]
        self._slide_indices = np.repeat(np.arange(len(arrays)), [len(scores) for scores in arrays])[order]

    def accumulate_weights(self, slide_weights: np.ndarray) -> np.ndarray:
        """Return the total weight of the first 0, 1, 2, ... scores."""
        return np.concatenate([[0], slide_weights[self._slide_indices].cumsum()])


class FrocCurve:
    """Sensitivity against false positives per slide. Each argument has one item per slide.

    Only the regions of negative slides are false positives, since other slides may hold lesions without an outline.
    """

    def __init__(
        self, target_scores: Sequence[ArrayLike], region_scores: Sequence[ArrayLike], is_negative: Sequence[bool]
    ) -> None:
        self._targets = _SortedScores(target_scores)
        self._false_positives = _SortedScores(
            [scores if negative else [] for scores, negative in zip(region_scores, is_negative, strict=True)]
        )
        self._is_negative = np.asarray(is_negative, dtype=bool)

    def compute_sensitivities(self, rates: ArrayLike, weights: ArrayLike = 1) -> np.ndarray:
        """Return the best sensitivity within each of `rates` false positives per slide; NaN where undefined."""
        weights = np.broadcast_to(weights, self._is_negative.shape)
        detected, negative_count = self._targets.accumulate_weights(weights), weights[self._is_negative].sum()
        if not detected[-1] or not negative_count:
            return np.full(np.shape(rates), np.nan)
        false_positives = self._false_positives.accumulate_weights(weights)
        allowed_counts = np.searchsorted(false_positives, np.multiply(rates, negative_count), "right") - 1
        cutoffs = np.append(self._false_positives.values, UNDETECTED_SCORE)[allowed_counts]
        return detected[np.searchsorted(-self._targets.values, -cutoffs, "left")] / detected[-1]

    def compute_points(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each threshold at which sensitivity rises, its false positives per slide, and its sensitivity."""
        targets = self._targets.values
        thresholds = np.unique(targets[targets > UNDETECTED_SCORE])[::-1] if self._is_negative.any() else np.empty(0)
        false_positives, detected = (
            np.searchsorted(-scores, -thresholds, "right") for scores in (self._false_positives.values, targets)
        )
        return thresholds, false_positives / self._is_negative.sum(), detected / len(targets)
