"""Square patches of tissue, from which the benchmark slides are assembled."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from gpudcis.diagnostics import synthetic
from gpudcis.slides import create_array_slide, open_slide

PATCH_UM = 939.4176
"""The side of a patch: 2048 px at 0.4587 µm/px, which fits in one image of `ducts`."""
GLASS_VALUE = 243
SOURCE_MPP = {"ducts/images/*.jpg": 0.5, "crops/*.tif": None, "excision/*.tif": None}
"""Patterns below the data directory, and the pixel size in µm of the files that state none."""
MIN_TISSUE_FRACTION = 0.5
TARGET_DENSITY = np.array([0.19, 0.52, 0.27])
"""The median optical density (red, green, blue) to which the tissue of every patch is scaled."""
_THUMBNAIL_PX = 128
_MIN_TISSUE_DENSITY = 0.2
"""Of the normalised green channel. With this limit, tissue areas agree with those that gpudcis measures."""
_SYNTHETIC_IMAGE_COUNT, _SYNTHETIC_SIZE_MM = 3, 2.0


class Patch(NamedTuple):
    """One square of PATCH_UM in a source image."""

    read_pixels: Callable[[int], np.ndarray]
    """Returns uint8 RGB with the given side in pixels."""
    colour_table: np.ndarray
    """uint8 [256, 1, 3]: normalises the stain, so that patches of several laboratories look like one slide."""
    tissue_fraction: float
    nuclear_density: float
    """The median optical density of the red channel relative to the green, which is high in epithelium."""

    def render(self, side_px: int) -> np.ndarray:
        """Return the stain-normalised patch as uint8 RGB [side_px, side_px, 3]."""
        return cv2.LUT(self.read_pixels(side_px), self.colour_table)


def find_source_images(data_directory: Path | None) -> dict[Path, float | None]:
    """Return the pixel size override of each image of SOURCE_MPP that is present in `data_directory`."""
    if data_directory is None:
        return {}
    return {path: mpp for pattern, mpp in SOURCE_MPP.items() for path in sorted(data_directory.glob(pattern))}


def extract_patches(source_images: dict[Path, float | None]) -> list[Patch]:
    """Return the patches that are mostly tissue, in a fixed random order; synthetic ones if there are no images.

    Patches are selected by colour, not by a model, so the slides stay the same when the model changes.
    """
    openers: list[Callable] = [partial(open_slide, path, mpp=mpp) for path, mpp in source_images.items()]
    for seed in range(0 if source_images else _SYNTHETIC_IMAGE_COUNT):
        rgb, _ = synthetic.draw_image(size_mm=_SYNTHETIC_SIZE_MM, seed=seed)
        openers.append(partial(create_array_slide, rgb, synthetic.MPP))
    with ThreadPoolExecutor() as executor:
        patches = [patch for group in executor.map(lambda opener: [*_split_image(opener)], openers) for patch in group]
    return [patches[index] for index in np.random.default_rng(0).permutation(len(patches))]


def _split_image(open_image: Callable) -> Iterator[Patch]:
    with open_image() as slide:
        column_count, row_count = (int(extent // PATCH_UM) for extent in slide.extent_um)
    for row, column in np.ndindex(row_count, column_count):
        read_pixels = partial(_read_square, open_image, row, column)
        thumbnail = read_pixels(_THUMBNAIL_PX).reshape(-1, 3)
        white = np.maximum(np.percentile(thumbnail, 99.5, axis=0), 225)
        density = -np.log(np.maximum(thumbnail, 1) / white)
        is_tissue = density[:, 1] > 0.06
        if is_tissue.mean() < MIN_TISSUE_FRACTION:
            continue
        median = np.maximum(np.median(density[is_tissue], axis=0), 0.01)
        # The hue is corrected only halfway: a full correction turns haematoxylin green in eosin-rich patches.
        gains = np.sqrt(TARGET_DENSITY / median * TARGET_DENSITY[1] / median[1])
        table = GLASS_VALUE * np.minimum(np.arange(256)[:, None] / white, 1.02) ** gains
        table = np.rint(table).clip(0, 255).astype(np.uint8)[:, None]
        tissue_fraction = float(np.mean(density[:, 1] * gains[1] > _MIN_TISSUE_DENSITY))
        yield Patch(read_pixels, table, tissue_fraction, float(median[0] / median[1]))


def _read_square(open_image: Callable, row: int, column: int, side_px: int) -> np.ndarray:
    with open_image() as slide:
        source_side = min(side_px, int(PATCH_UM / max(slide.info.mpp)))
        rgb = slide.read_region(
            PATCH_UM / source_side, row * source_side, column * source_side, source_side, source_side
        )
    return cv2.resize(rgb, (side_px, side_px), interpolation=cv2.INTER_CUBIC)
