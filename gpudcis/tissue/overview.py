"""A low-resolution image of the whole slide, its glass colour and its quality screening."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from gpudcis.slides.base import WHITE
from gpudcis.slides.blocks import read_block
from gpudcis.slides.slide import Slide
from gpudcis.tissue.quality.cells import CellGrid
from gpudcis.tissue.quality.exclusion import compute_unread_mask
from gpudcis.tissue.quality.fill import FilledSlide, find_fill, replace_pixels
from gpudcis.tissue.quality.glass import estimate_glass_colour, estimate_white_without_glass
from gpudcis.tissue.quality.masks import dilate_mask
from gpudcis.tissue.quality.screening import Screening, screen_overview
from gpudcis.utils.geometry import Box, add_halo, get_cell_box, get_slices, split_into_blocks
from gpudcis.utils.thread_pool import ThreadPool

MAX_OVERVIEW_PIXELS = 8_000_000
_TILE_RADIUS_UM = 40


@dataclass(frozen=True)
class Overview:
    """The uint8 RGB image, its glass colour (None if it shows too little glass) and its screening."""

    rgb: np.ndarray
    """Unscanned areas have the colour of the glass."""
    downsample_factor: int
    """Tissue-map pixels along one overview pixel."""
    glass_colour: np.ndarray | None
    screening: Screening
    slide: Slide
    """What the later stages must read: the slide, with any unscanned area that would mislead them replaced by glass."""

    def crop_rgb(self, box: Box) -> np.ndarray:
        """Return the overview pixels that overlap `box`, which is in tissue-map pixels."""
        return self.rgb[get_slices(get_cell_box(box, self.downsample_factor))]


def read_overview(slide: Slide, map_mpp: float, pool: ThreadPool) -> Overview:
    """Read and screen `slide` at `map_mpp` µm/px, downsampled by powers of 2 to at most `MAX_OVERVIEW_PIXELS`."""
    excess = math.sqrt(math.prod(slide.get_shape(map_mpp)) / MAX_OVERVIEW_PIXELS)
    downsample_factor = 1 << max(math.ceil(math.log2(excess)), 0)
    mpp = map_mpp * downsample_factor
    shape = slide.get_shape(mpp)
    rgb = np.empty((*shape, 3), np.uint8)

    def read_into_overview(box: Box) -> None:
        rgb[get_slices(box)] = slide.device.to_host(read_block(slide, mpp, box, 1))

    list(pool.map(read_into_overview, split_into_blocks(shape, 1024, 256)))
    unread = compute_unread_mask(slide, shape, mpp) & (rgb == WHITE).all(axis=2) if slide.unread_boxes else None
    fill = find_fill(rgb)
    # Dilation covers the pixels that mix fill with the scan.
    unscanned = dilate_mask(fill.mask, 1) if fill else None
    scanned = np.ones(shape, bool)
    for mask in (unread, unscanned):
        scanned = scanned if mask is None else scanned & ~mask
    glass_colour = estimate_glass_colour(rgb, scanned)
    white_point = estimate_white_without_glass(rgb, scanned) if glass_colour is None else glass_colour
    if fill and unscanned is not None:
        replace_pixels(rgb, unscanned, white_point)
        # Fill that is brighter than the glass has no density, and matters only to an estimate of the white point.
        if glass_colour is None or (fill.colours < glass_colour).any():
            slide = FilledSlide(slide, fill, mpp, white_point)
    cells = CellGrid.from_rgb(rgb, mpp, white_point, pool)
    unscanned_cells, unread_cells = (cells.downsample_mask(mask, mpp) for mask in (unscanned, unread))
    screening = screen_overview(
        cells, round(cells.cell_um / map_mpp), unscanned_cells, unread_cells, partial(_read_tile, slide), pool
    )
    return Overview(rgb, downsample_factor, glass_colour, screening, slide)


def _read_tile(slide: Slide, y_um: float, x_um: float) -> np.ndarray:
    y, x = int(y_um), int(x_um)
    box = add_halo(Box(y, x, y, x), _TILE_RADIUS_UM, slide.get_shape(1.0))
    return slide.device.to_host(slide.read_region(1.0, box.top, box.left, *box.shape))
