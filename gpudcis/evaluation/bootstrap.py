"""Confidence intervals by resampling patients, since one patient's slides are not independent."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

BOOTSTRAP_DRAW_COUNT = 1000


def compute_bootstrap_interval(
    statistic: Callable[[np.ndarray], ArrayLike],
    patients: ArrayLike,
    *,
    draw_count: int = BOOTSTRAP_DRAW_COUNT,
    seed: int = 0,
) -> np.ndarray | None:
    """Return the 2.5th and 97.5th percentiles of `statistic` over draws of patients, along a new last axis.

    `patients` holds each sample's patient. `statistic` receives the number of times each sample was drawn, and
    returns a number or an array; a draw for which it returns NaN is skipped. Returns None if there are fewer than two
    patients or every draw is skipped.
    """
    names, patient_indices = np.unique(np.asarray(patients), return_inverse=True)
    patient_count = len(names)
    if patient_count < 2:
        return None
    rng = np.random.default_rng(seed)
    draws = (rng.integers(patient_count, size=patient_count) for _ in range(draw_count))
    values = np.array([statistic(np.bincount(draw, minlength=patient_count)[patient_indices]) for draw in draws], float)
    defined = values[~np.isnan(values.reshape(draw_count, -1)).any(axis=1)]
    return np.moveaxis(np.percentile(defined, [2.5, 97.5], axis=0), 0, -1) if len(defined) else None


def widen_degenerate_interval(interval: np.ndarray, trial_count: int) -> np.ndarray:
    """Replace a proportion's `interval` of [0, 0] or [1, 1] with the exact binomial one for `trial_count` trials.

    Resampling cannot show the uncertainty of a sample without errors. Any other interval is returned unchanged.
    """
    bound = 0.025 ** (1 / trial_count)
    if np.allclose(interval, 1, rtol=0, atol=1e-12):
        return np.array([bound, 1])
    return np.array([0, 1 - bound]) if not interval.any() else interval
