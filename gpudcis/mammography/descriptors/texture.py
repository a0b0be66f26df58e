"""Statistics of neighbouring grey levels, at the image's own resolution, averaged over four directions."""

import numpy as np
from scipy.special import entr

from gpudcis.kernels.cooccurrence import compute_cooccurrence
from gpudcis.kernels.device import CPU
from gpudcis.kernels.haralick import HARALICK_NAMES, compute_haralick_on_host
from gpudcis.mammography.descriptors.preprocessing import Measures, quantize_patch

LEVELS = 32
DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))


def compute_haralick_features(patch: np.ndarray, distance: int) -> Measures:
    """Return the Haralick statistics of pixel pairs `distance` pixels apart."""
    return dict(
        zip(HARALICK_NAMES, compute_haralick_on_host(np, _count_pairs(patch, distance)).mean(axis=0), strict=True)
    )


def compute_gray_differences(patch: np.ndarray, distance: int) -> Measures:
    """Return Weszka's statistics of the absolute difference between pixels `distance` pixels apart."""
    step = np.arange(LEVELS)
    difference = abs(step[:, None] - step).ravel()
    probabilities = np.array(
        [np.bincount(difference, pairs.ravel()) / pairs.sum() for pairs in _count_pairs(patch, distance)]
    )
    by_direction = {
        "mean": probabilities @ step,
        "contrast": probabilities @ step**2,
        "second_moment": (probabilities**2).sum(axis=1),
        "entropy": entr(probabilities).sum(axis=1) / np.log(2),
        "inverse_difference": probabilities @ (1 / (1 + step**2)),
    }
    return {name: values.mean() for name, values in by_direction.items()}


def compute_run_lengths(patch: np.ndarray, levels: int) -> Measures:
    """Return Galloway's five run-length measures and six grey-weighted ones, normalized by the number of runs."""
    gray = quantize_patch(patch, levels)
    by_direction = [_compute_run_measures(*_find_runs(gray, direction)) for direction in DIRECTIONS]
    return {name: float(np.mean([measures[name] for measures in by_direction])) for name in by_direction[0]}


def _count_pairs(patch: np.ndarray, distance: int) -> np.ndarray:
    gray, one_region = quantize_patch(patch, LEVELS), np.zeros(patch.shape, np.int32)
    return np.concatenate(
        [
            compute_cooccurrence(CPU, gray, one_region, 1, LEVELS, [(dy * distance, dx * distance)])
            for dy, dx in DIRECTIONS
        ]
    )


def _find_runs(gray: np.ndarray, direction: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return each run's grey level, counted from 1, and its length."""
    # With zero padding to terminate the runs, a direction is a fixed stride through the flattened image.
    padded = np.pad(gray + 1, 1)
    stride = direction[0] * padded.shape[1] + direction[1]
    line = np.pad(padded.ravel(), (0, -padded.size % stride)).reshape(-1, stride).T.ravel()
    starts = np.flatnonzero(line[1:] != line[:-1]) + 1
    level, length = line[starts[:-1]], np.diff(starts)
    return level[level > 0], length[level > 0]


def _compute_run_measures(level: np.ndarray, length: np.ndarray) -> Measures:
    count = len(level)
    long, high = length.astype(float) ** 2, level.astype(float) ** 2
    short, low = 1 / long, 1 / high
    return {
        "short_runs": short.mean(),
        "long_runs": long.mean(),
        "level_nonuniformity": ((np.bincount(level) / count) ** 2).sum(),
        "length_nonuniformity": ((np.bincount(length) / count) ** 2).sum(),
        "run_share": count / length.sum(),
        "low_runs": low.mean(),
        "high_runs": high.mean(),
        "short_low_runs": short @ low / count,
        "short_high_runs": short @ high / count,
        "long_low_runs": long @ low / count,
        "long_high_runs": long @ high / count,
    }
