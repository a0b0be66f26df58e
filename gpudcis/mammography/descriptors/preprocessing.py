"""Patch transforms that several descriptors share. A patch is float64, from 0 to 1, and not constant."""

import cv2
import numpy as np

type Measures = dict[str, float]


def normalize_range(patch: np.ndarray) -> np.ndarray:
    """Rescale `patch` to span 0 to 1, since 14-bit values fill only a quarter of a 16-bit file's range."""
    return (patch - patch.min()) / np.ptp(patch)


def quantize_patch(patch: np.ndarray, level_count: int) -> np.ndarray:
    # The epsilon makes values on a bin edge robust to rounding.
    """Return uint8 levels from 0 to `level_count` - 1, over the patch's own range."""
    return np.minimum(normalize_range(patch) * level_count + 1e-9, level_count - 1).astype(np.uint8)


def resize_patch(patch: np.ndarray, height: int, width: int) -> np.ndarray:
    # One axis at a time: OpenCV averages areas only if neither axis is enlarged.
    """Resample `patch`: by area averaging along an axis that shrinks, and linearly along one that grows."""
    for size in (width, patch.shape[0]), (width, height):
        is_downsampling = size[0] * size[1] < patch.size
        patch = cv2.resize(patch, size, interpolation=cv2.INTER_AREA if is_downsampling else cv2.INTER_LINEAR)
    return patch
