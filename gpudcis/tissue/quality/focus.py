"""Focus checks by the ratio of fine detail to detail four times coarser, whatever the stain's strength.

`detail` arrays come from `kernels.focus.measure_detail` at 1 µm/px, so their levels are at 1, 2, 4, 8, 16 and 32 µm.
"""

import cv2
import numpy as np

from gpudcis.tissue.quality.masks import dilate_mask, open_mask, select_seeded_components

FOCUS_CELL_PX = 16
"""The side of a focus cell, in tissue-map pixels."""
MIN_DETAIL_RATIOS = {1: 0.21, 2: 0.28, 3: 0.22}
"""By level. Tissue under any of these is excluded. Heavy blur leaves only noise at the finer levels."""
MIN_SHARP_RATIOS = {0: 0.23, 1: 0.4}
"""By level. Tissue under any of these is analysed with a warning; a Gaussian blur of σ = 1 µm gives 0.21 at level 0."""
MIN_COARSE_DETAIL = 4
"""With less coarse detail, as in cyst fluid, focus cannot be measured."""


def is_blurred(detail: np.ndarray, min_ratios: dict[int, float] = MIN_DETAIL_RATIOS) -> np.ndarray:
    """Return a mask of the cells of `detail` that fail any of `min_ratios`."""
    coarse = {level: detail[..., level + 2] for level in min_ratios}
    failures = [
        (detail[..., n] < ratio * coarse[n]) & (coarse[n] > MIN_COARSE_DETAIL) for n, ratio in min_ratios.items()
    ]
    return np.any(failures, axis=0)


def find_out_of_focus_cells(detail: np.ndarray, tissue: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the blurred and of the slightly blurred patches, at least 0.3 mm wide, in the mask `tissue`."""
    smoothed = cv2.blur(detail, (3, 3))
    blurred, featureless = is_blurred(smoothed) & tissue, (smoothed[..., 3] < MIN_COARSE_DETAIL) & tissue
    if np.count_nonzero(blurred | featureless) > 0.9 * np.count_nonzero(tissue):
        return tissue, np.zeros_like(tissue)
    # Sharp neighbours dominate the smoothed detail at a patch's border, so dilate by one cell.
    blurred = dilate_mask(select_seeded_components(blurred | featureless, open_mask(blurred, 1)), 1)
    soft = is_blurred(smoothed, MIN_SHARP_RATIOS) & tissue & ~blurred
    return blurred, dilate_mask(select_seeded_components(soft, open_mask(soft, 1)), 1) & ~blurred
