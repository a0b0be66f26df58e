"""Comparison of the results of two devices on identical pixels."""

from typing import NamedTuple

import numpy as np

from gpudcis.result import Result

FEATURE_TOLERANCE, SCORE_TOLERANCE = 1e-4, 0.01
_MIN_FEATURE_MAGNITUDE = 1e-3
"""The minimum denominator of a relative error; smaller features are dominated by rounding."""


class ParityResult(NamedTuple):
    """The maximum relative feature error and the maximum absolute score error between two results."""

    same_regions: bool
    """The tissue maps and the outlines are identical. If not, the errors are infinite."""
    feature_error: float
    score_error: float

    @property
    def is_within_tolerance(self) -> bool:
        """Whether the errors are within FEATURE_TOLERANCE and SCORE_TOLERANCE."""
        return self.feature_error <= FEATURE_TOLERANCE and self.score_error <= SCORE_TOLERANCE


def compare_results(expected: Result, actual: Result) -> ParityResult:
    """Compare the tissue maps, outlines, region features and scores of `expected` and `actual`."""
    if not (expected.pictures and actual.pictures and np.array_equal(expected.pictures.tissue, actual.pictures.tissue)):
        return ParityResult(False, np.inf, np.inf)
    (outlines, scores, features), (actual_outlines, actual_scores, actual_features) = map(
        _sort_by_outline, (expected, actual)
    )
    if outlines != actual_outlines:
        return ParityResult(False, np.inf, np.inf)
    return ParityResult(
        True, compute_relative_error(features, actual_features), float(np.abs(scores - actual_scores).max(initial=0))
    )


def compute_relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the maximum relative error of `actual`; infinite if a value is NaN in only one of the arrays."""
    errors = np.abs(actual - expected) / np.maximum(np.abs(expected), _MIN_FEATURE_MAGNITUDE)
    return float(np.nan_to_num(errors[~(np.isnan(expected) & np.isnan(actual))], nan=np.inf).max(initial=0))


def _sort_by_outline(result: Result) -> tuple[list[bytes], np.ndarray, np.ndarray]:
    """Return outlines, scores and features in outline order, because near ties can swap in score order."""
    regions = result.regions
    order = sorted(range(len(regions)), key=lambda i: regions[i].outline.wkb)
    scores = np.array([(regions[i].score, regions[i].invasive_score) for i in order])
    features = np.array([values[order] for values in result.features.values()])
    return [regions[i].outline.wkb for i in order], scores, features
