"""Estimation of a slide's stain from sample tiles, for colour normalisation."""

import cv2
import numpy as np

from gpudcis.config.analysis import AnalysisSettings
from gpudcis.kernels import colour
from gpudcis.kernels.device import CPU, Array, Device
from gpudcis.kernels.focus import measure_detail
from gpudcis.kernels.nucleus_finder import find_nuclei
from gpudcis.kernels.stain_classes import BIN_BITS, CLEAR, EOSIN, HAEMATOXYLIN
from gpudcis.slides.base import WHITE
from gpudcis.slides.blocks import read_block
from gpudcis.slides.slide import Slide
from gpudcis.tissue.overview import Overview
from gpudcis.tissue.quality.artifacts import find_artifacts, get_exclusion_mask
from gpudcis.tissue.quality.focus import is_blurred
from gpudcis.tissue.quality.masks import downsample_mean
from gpudcis.tissue.tissue_map import STAIN_CELL_PX, Stain, compute_gains
from gpudcis.utils.geometry import Box, upsample_nearest
from gpudcis.utils.thread_pool import ThreadPool

SAMPLE_TILE_COUNT = 24
CLEAR_DENSITY = 16
"""The normalised density under which a pixel is unstained."""


def compute_background_mask(
    device: Device, rgb: Array, densities: Array, settings: AnalysisSettings, scale: float = 1
) -> Array:
    """Return a uint8 mask of the pixels of `rgb` under the background density limits, multiplied by `scale`."""
    limits = scale * settings.background_density, scale * settings.background_channel_density
    return colour.mask_background(device, device.xp.ascontiguousarray(rgb), densities, *limits)


def measure_stain(slide: Slide, overview: Overview, settings: AnalysisSettings, pool: ThreadPool) -> Stain:
    """Estimate the slide's white point and channel gains from `SAMPLE_TILE_COUNT` tiles."""
    sample, invalid = _read_sample_tiles(slide, overview, settings, pool)
    densities = _build_density_table(
        _estimate_white_point(sample, invalid) if overview.glass_colour is None else overview.glass_colour, overview
    )
    background = compute_background_mask(CPU, sample, densities, settings) | invalid
    one_cell = np.zeros(len(sample), np.int32), np.zeros(sample.shape[1], np.int32)
    gains = compute_gains(colour.compute_colour_histograms(CPU, sample, background, *one_cell, 1), densities)[None]
    return Stain(densities, gains, (sample, background))


def _build_density_table(white_point: np.ndarray, overview: Overview) -> np.ndarray:
    """Densities are scaled up on a pale slide, so that its tissue is not background. The gains cancel the scale."""
    table = colour.build_density_table(np.maximum(white_point, 1)) * overview.screening.density_scale
    return np.minimum(np.rint(table), 8 * colour.DENSITY_UNIT).astype(np.int32)


def _read_sample_tiles(
    slide: Slide, overview: Overview, settings: AnalysisSettings, pool: ThreadPool
) -> tuple[np.ndarray, np.ndarray]:
    """Return middle-scale tiles, stacked vertically, and a mask of their blurred, unread or artifact pixels.

    The tiles are spread over the half of the tissue with the highest nuclear density.
    """
    height, width = slide.get_shape(settings.map_mpp)
    rows, columns = max(round(height / STAIN_CELL_PX), 1), max(round(width / STAIN_CELL_PX), 1)
    densities = _build_density_table(
        np.full(3, 255) if overview.glass_colour is None else overview.glass_colour, overview
    )

    def average_by_tile(values: np.ndarray) -> np.ndarray:
        return cv2.resize(values.astype(np.float32), (columns, rows), interpolation=cv2.INTER_AREA).ravel()

    tissue_fraction = 1 - average_by_tile(compute_background_mask(CPU, overview.rgb, densities, settings))
    artifact_free = average_by_tile(overview.screening.foreign) < 0.02
    if (tissue_fraction * artifact_free).any():
        tissue_fraction *= artifact_free
    tiles = np.arange(rows * columns)
    if len(tiles) > SAMPLE_TILE_COUNT:
        tiles = np.flatnonzero(tissue_fraction >= min(0.25, tissue_fraction.max() / 2))
    if len(tiles) > SAMPLE_TILE_COUNT:
        nuclear_density = average_by_tile(cv2.LUT(overview.rgb[..., 0], densities[0].astype(np.float32) ** 2))
        tiles = tiles[np.argsort(-nuclear_density[tiles], kind="stable")][: max(len(tiles) // 2, SAMPLE_TILE_COUNT)]
        tiles = tiles[((np.arange(SAMPLE_TILE_COUNT) + 0.5) * len(tiles) / SAMPLE_TILE_COUNT).astype(int)]
    tile_height, tile_width = min(height // rows, STAIN_CELL_PX), min(width // columns, STAIN_CELL_PX)

    def read_tile(tile: int) -> tuple[np.ndarray, np.ndarray]:
        top, left = tile // columns * height // rows, tile % columns * width // columns
        box = Box(top, left, top + tile_height, left + tile_width)
        rgb = slide.device.to_host(read_block(slide, settings.map_mpp, box, 4))
        blurred = is_blurred(measure_detail(CPU, rgb, (1, 1)))
        return rgb, upsample_nearest(
            get_exclusion_mask(find_artifacts(downsample_mean(rgb, 4), box, overview.screening)) | blurred, 4
        )

    sample, invalid = map(np.concatenate, zip(*pool.map(read_tile, tiles.tolist()), strict=True))
    if slide.unread_boxes:
        invalid |= sample.min(axis=2) == WHITE
    # If every pixel is invalid, use them all: the tissue must be found for the quality checks to report its loss.
    return sample, invalid & ~invalid.all()


def _estimate_white_point(sample: np.ndarray, invalid: np.ndarray) -> np.ndarray:
    """Return the colour of the gaps between cells, for a slide without open glass."""
    min_channel = np.minimum(np.minimum(sample[..., 0], sample[..., 1]), sample[..., 2]) * ~invalid
    return np.median(sample[min_channel >= np.percentile(min_channel, 99.5)], axis=0)


def fit_stain_classes(stain: Stain) -> np.ndarray:
    """Return the stain class of each colour bin, from one Gaussian for nuclei and one for eosinophilic tissue."""
    assert stain.sample is not None
    rgb, background = stain.sample
    planes = colour.convert_to_hsd(CPU, rgb, stain.densities, stain.gains)
    y, x, *_ = find_nuclei(CPU, planes[colour.NUCLEAR], -background.astype(np.int32))
    nuclei = planes[:, y, x]
    tissue = planes[:, ::3, ::3][:, background[::3, ::3] == 0]
    bins = (np.indices((256 >> BIN_BITS,) * 3).reshape(3, -1) + 0.5) * (1 << BIN_BITS)
    classes = np.full(bins.shape[1], EOSIN, np.uint8)
    if min(nuclei.shape[1], tissue.shape[1]) >= 20:
        nuclei = nuclei[:3, nuclei[colour.NUCLEAR] >= np.percentile(nuclei[colour.NUCLEAR], 30)]
        eosin = tissue[:3, tissue[colour.NUCLEAR] <= np.median(tissue[colour.NUCLEAR])]
        classes[_compute_log_likelihood(nuclei, bins) > _compute_log_likelihood(eosin, bins)] = HAEMATOXYLIN
    classes[bins[colour.DENSITY] < CLEAR_DENSITY] = CLEAR
    return classes.reshape((256 >> BIN_BITS,) * 3)


def _compute_log_likelihood(samples: np.ndarray, colours: np.ndarray) -> np.ndarray:
    covariance = np.cov(samples) + (1 << BIN_BITS) ** 2 * np.eye(3)
    offsets = colours - samples.mean(axis=1, keepdims=True)
    return -(offsets * (np.linalg.inv(covariance) @ offsets)).sum(axis=0) - np.log(np.linalg.det(covariance))
