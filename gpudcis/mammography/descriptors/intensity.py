"""First-order statistics of the grey values."""

import numpy as np
from scipy.special import entr

from gpudcis.mammography.descriptors.preprocessing import Measures, quantize_patch


def compute_intensity_statistics(patch: np.ndarray, margin: float) -> Measures:
    """Return moments and extremes of `patch`, without the fraction `margin` of its height and width on each side."""
    top, left = (int(side * margin) for side in patch.shape)
    gray = patch[top : patch.shape[0] - top, left : patch.shape[1] - left]
    z_scores = (gray - gray.mean()) / gray.std() if np.ptp(gray) else np.zeros(1)
    squared = z_scores * z_scores
    return {
        "mean": gray.mean(),
        "median": float(np.median(gray)),
        "std": gray.std(),
        "minimum": gray.min(),
        "maximum": gray.max(),
        "skewness": (squared * z_scores).mean(),
        "kurtosis": (squared * squared).mean() - 3,
    }


def compute_histogram_measures(patch: np.ndarray, bins: int) -> Measures:
    """Return statistics of the grey-level histogram with `bins` bins; the entropy is in bits."""
    probabilities = np.bincount(quantize_patch(patch, bins).ravel(), minlength=bins) / patch.size
    gray = np.linspace(0, 1, bins)
    mean = probabilities @ gray
    variance = probabilities @ (gray - mean) ** 2
    return {
        "mean": mean,
        "contrast": np.sqrt(variance),
        "smoothness": variance / (1 + variance),
        "third_moment": probabilities @ (gray - mean) ** 3,
        "uniformity": probabilities @ probabilities,
        "entropy": entr(probabilities).sum() / np.log(2),
    }
