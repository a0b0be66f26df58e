"""Gradient orientation histograms: relative to the image axes (HOG), and to the direction of the centre (HGD)."""

import numpy as np
import skimage.feature
from scipy import ndimage

from gpudcis.mammography.descriptors.preprocessing import Measures, normalize_range, resize_patch

HOG_SIDE = 120  # divides into 3 or 5 blocks
HGD_SIDE = 128
HGD_SMOOTHING_PX = 1.5
LESION_SEARCH_SIDE = 32


def compute_hog(patch: np.ndarray, blocks: int, bins: int) -> Measures:
    """Return an L2-normalized histogram of `bins` orientations for each of `blocks` × `blocks` blocks."""
    cell = HOG_SIDE // blocks
    gray = resize_patch(normalize_range(patch), HOG_SIDE, HOG_SIDE)
    votes = skimage.feature.hog(gray, bins, (cell, cell), (1, 1), block_norm="L2").reshape(-1, bins)
    return _name_histograms(votes, "block")


def compute_hgd(patch: np.ndarray, rings: int, bins: int, center_on_lesion: bool = False) -> Measures:
    """Histograms of Gradient Divergence: the angle, 0 to 180°, between the gradient and the direction to the centre.

    The rings are equally wide and fill the disc that spans the longer side. Each ring's histogram sums to 1.
    """
    gray = _resize_longer_side(patch, HGD_SIDE)
    center = find_lesion_center(gray) if center_on_lesion else (np.array(gray.shape) - 1) / 2
    to_y, to_x = center[0] - np.arange(gray.shape[0])[:, None], center[1] - np.arange(gray.shape[1])
    dy, dx = (ndimage.gaussian_filter(gray, HGD_SMOOTHING_PX, order) for order in ((1, 0), (0, 1)))
    angle = np.arctan2(abs(dy * to_x - dx * to_y), dy * to_y + dx * to_x)
    radius = np.sqrt(to_y**2 + to_x**2) / (HGD_SIDE / 2)
    inside = (radius > 0) & (radius < 1)
    # The epsilon makes angles on a bin edge robust to rounding.
    cell = (radius * rings).astype(int) * bins + np.minimum(angle / np.pi * bins + 1e-9, bins - 1).astype(int)
    votes = np.bincount(cell[inside], np.sqrt(dy**2 + dx**2)[inside], rings * bins).reshape(rings, bins)
    return _name_histograms(votes / np.maximum(votes.sum(axis=1, keepdims=True), 1e-9), "ring")


def find_lesion_center(patch: np.ndarray) -> np.ndarray:
    """Return the (y, x) centroid of the strongest difference-of-Gaussians blob, thresholded at half its peak."""
    thumbnail = _resize_longer_side(patch, LESION_SEARCH_SIDE)
    response = ndimage.gaussian_filter(thumbnail, LESION_SEARCH_SIDE / 12)
    response -= ndimage.gaussian_filter(thumbnail, LESION_SEARCH_SIDE / 5)
    # The window suppresses the false response of an intensity gradient at the patch's border.
    response *= np.sqrt(np.outer(*(np.sin(np.pi * (np.arange(side) + 0.5) / side) for side in thumbnail.shape)))
    components, _ = ndimage.label(response >= min(response.max() / 2, response.max()))
    centroid = np.argwhere(components == components.flat[response.argmax()]).mean(axis=0)
    return (centroid + 0.5) * patch.shape / thumbnail.shape - 0.5


def _resize_longer_side(patch: np.ndarray, longer_side: int) -> np.ndarray:
    height, width = (max(round(side * longer_side / max(patch.shape)), 1) for side in patch.shape)
    return resize_patch(patch, height, width)


def _name_histograms(votes: np.ndarray, prefix: str) -> Measures:
    return {f"{prefix}{i}_bin{j}": vote for i, row in enumerate(votes.tolist(), 1) for j, vote in enumerate(row, 1)}
