"""Morphology of boolean masks, with square footprints. Lengths are in pixels, and a radius is rounded."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from gpudcis.utils.thread_pool import ThreadPool

BAND_ROWS = 64


def _make_square(radius: float) -> np.ndarray:
    return np.ones((2 * round(radius) + 1,) * 2, np.uint8)


def dilate_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Return `mask` dilated by `radius`."""
    return cv2.dilate(mask.view(np.uint8), _make_square(radius)).view(bool)


def erode_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Return `mask` eroded by `radius`."""
    return cv2.erode(mask.view(np.uint8), _make_square(radius)).view(bool)


def open_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Return `mask` without the parts that are narrower than twice `radius`."""
    return dilate_mask(erode_mask(mask, radius), radius)


def close_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Return `mask` with the gaps filled that are narrower than twice `radius`."""
    return erode_mask(dilate_mask(mask, radius), radius)


def compute_distance_to(mask: np.ndarray) -> np.ndarray:
    """Return each pixel's approximate float32 distance to the nearest pixel of `mask`."""
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_3)


def label_components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the 8-connected labels, and each label's left, top, width, height and area (all 0 for the background)."""
    # Statistics cost the same for every pixel, so rows without a component are left out, except for one as a gap.
    occupied = mask.any(axis=1)
    rows = np.flatnonzero(occupied | np.append(True, occupied[:-1]))
    labels = np.zeros(mask.shape, np.int32)
    _, labels[rows], stats, _ = cv2.connectedComponentsWithStats(mask[rows].view(np.uint8))
    stats[1:, cv2.CC_STAT_TOP] = rows[stats[1:, cv2.CC_STAT_TOP].astype(int)]
    stats[0] = 0
    return labels, stats


def select_seeded_components(mask: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Return the components of `mask` that contain a pixel of `seeds`."""
    seeds = seeds & mask
    if not seeds.any():
        return seeds
    return filter_components(mask, np.inf, seeds)


def filter_components(mask: np.ndarray, min_area: float, seeds: np.ndarray | None = None) -> np.ndarray:
    """Return the components of `mask` that have at least `min_area` pixels or contain a pixel of `seeds`."""
    if seeds is None and np.count_nonzero(mask) < min_area:
        return np.zeros_like(mask)
    count, labels = cv2.connectedComponents(mask.view(np.uint8))
    indices, output = np.flatnonzero(mask), np.zeros_like(mask)
    mask_labels = np.asarray(labels, np.int32).take(indices)
    selected = np.bincount(mask_labels, minlength=count) >= min_area
    if seeds is not None:
        selected[mask_labels[seeds.take(indices)]] = True
    output.put(indices, selected.take(mask_labels))
    return output


def map_bands(
    pool: ThreadPool, function: Callable[[slice], Sequence[np.ndarray]], row_count: int, halo: int = 0
) -> list[np.ndarray]:
    """Call `function` in parallel on slices of `row_count` rows, each with `halo` extra rows on both sides.

    It returns arrays with one row per row of its slice. The result is each of them without halos, concatenated.
    """

    def process_band(top: int) -> list[np.ndarray]:
        rows = slice(max(top - halo, 0), min(top + BAND_ROWS + halo, row_count))
        return [array[top - rows.start :][:BAND_ROWS] for array in function(rows)]

    tops = range(0, row_count, BAND_ROWS)
    bands = pool.map(process_band, tops) if len(tops) > 3 else map(process_band, tops)
    return [np.concatenate(arrays) for arrays in zip(*bands, strict=True)]


def downsample_mean(image: np.ndarray, step: int) -> np.ndarray:
    """Return the mean of each `step` × `step` cell. The last row and column are repeated to fill partial cells."""
    bottom_padding, right_padding = (-side % step for side in image.shape[:2])
    if bottom_padding or right_padding:
        image = cv2.copyMakeBorder(image, 0, bottom_padding, 0, right_padding, cv2.BORDER_REPLICATE)
    return cv2.resize(image, (image.shape[1] // step, image.shape[0] // step), interpolation=cv2.INTER_AREA)


def upsample_window(cells: np.ndarray, step: int, rows: slice, columns: slice) -> np.ndarray:
    """Return `rows` and `columns` of `cells` upsampled `step` times by repetition."""
    top, left = rows.start // step, columns.start // step
    window = cells[top : (rows.stop - 1) // step + 1, left : (columns.stop - 1) // step + 1]
    upsampled = window.repeat(step, axis=1)[:, columns.start - left * step : columns.stop - left * step]
    return upsampled.repeat(step, axis=0)[rows.start - top * step : rows.stop - top * step]
