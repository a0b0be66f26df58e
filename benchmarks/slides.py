"""Benchmark slides: an oval mosaic of tissue patches on glass. Each distinct patch is encoded once."""

import hashlib
import itertools
import math
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.formats import FORMATS, TILE_PX, Level, SlideFormat
from benchmarks.tissue import GLASS_VALUE, PATCH_UM, Patch, extract_patches
from gpudcis.utils.resources import read_resource_limits

GLASS = -1
"""The value of a layout cell that holds no patch."""
_SHEET_MOTIF_DIVISOR = 4
_CODEC_SAMPLE_COUNT = 8


class SlideDesign(NamedTuple):
    """The parameters of a benchmark slide."""

    tissue_mm2: float
    patch_px: int = 2048
    """The side of a patch at level 0, a multiple of 1024. It sets the pixel size."""
    format_name: str = "jpeg-svs"
    max_patch_count: int | None = None
    """Limits the distinct patches, and therefore the time to encode them."""
    sheet_fraction: float = 0
    """The central fraction of the tissue that is one sheet of epithelium."""

    @property
    def mpp(self) -> float:
        """The level-0 pixel size in µm."""
        return round(PATCH_UM / self.patch_px, 6)


def get_cached_slide(name: str, design: SlideDesign, source_images: dict[Path, float | None], cache: Path) -> Path:
    """Return the path of slide `name` in the directory `cache`, and build it first if it is absent.

    The directory name includes a digest of the design, the source images and the builder's code, so an outdated
    slide is replaced, never timed.
    """
    digest = hashlib.sha256(repr((design, [(path.name, path.stat().st_size) for path in source_images])).encode())
    for module in ("formats", "slides", "tissue"):
        digest.update(Path(__file__).with_stem(module).read_bytes())
    directory = cache / f"{name}-{digest.hexdigest()[:8]}"
    file_name = name + FORMATS[design.format_name].suffix
    if not directory.exists():
        for outdated in cache.glob(f"{name}-{'[0-9a-f]' * 8}"):
            shutil.rmtree(outdated)
        with tempfile.TemporaryDirectory(dir=cache) as temporary_directory:
            staging = Path(temporary_directory, directory.name)
            staging.mkdir()
            build_slide(staging / file_name, design, extract_patches(source_images))
            staging.rename(directory)
    return directory / file_name


def build_slide(path: Path, design: SlideDesign, patches: list[Patch]) -> None:
    """Write a slide with levels downsampled by 1, 4 and 16 to `path`. `patches` are repeated as often as needed."""
    slide_format, patches = FORMATS[design.format_name], patches[: design.max_patch_count]
    layout = plan_layout(design, patches)
    if design.sheet_fraction:
        patches = [*patches, _create_sheet_patch(patches)]

    def encode_patch(index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rgb = _draw_glass(design.patch_px) if index == GLASS else patches[index].render(design.patch_px)
        quarter = _downsample_by_four(rgb)
        return _encode_tiles(rgb, slide_format), _encode_tiles(quarter, slide_format), _downsample_by_four(quarter)

    indices = np.unique(layout).tolist()
    with ThreadPoolExecutor(read_resource_limits().cpu_count) as executor:
        encoded = dict(zip(indices, executor.map(encode_patch, indices), strict=True))
    full_tiles, quarter_tiles, overview = (
        np.vstack([np.hstack([encoded[index][level] for index in row]) for row in layout]) for level in range(3)
    )
    height, width = (cell_count * design.patch_px for cell_count in layout.shape)
    levels = [
        Level((height // factor, width // factor), round(design.mpp * factor, 6), tiles.ravel().tolist())
        for factor, tiles in ((1, full_tiles), (4, quarter_tiles), (16, _encode_tiles(overview, slide_format)))
    ]
    slide_format.write(path, levels, _downsample_by_four(overview))


def measure_codec_seconds(design: SlideDesign, source_images: dict[Path, float | None]) -> float:
    """Return the CPU time that the codec alone needs to decode each level-0 tissue tile of the slide once.

    It is measured on _CODEC_SAMPLE_COUNT tiles of each distinct patch, and scaled to all tiles.
    """
    slide_format, patches = FORMATS[design.format_name], extract_patches(source_images)[: design.max_patch_count]
    layout, total_seconds = plan_layout(design, patches), 0.0
    for index, cell_count in zip(*np.unique_counts(layout[layout != GLASS]), strict=True):
        sample = patches[index].render(design.patch_px)[:TILE_PX, : _CODEC_SAMPLE_COUNT * TILE_PX]
        tiles = _encode_tiles(sample, slide_format).ravel()
        slide_format.decode(tiles[0])  # Loads the codec.
        start = time.process_time()
        for tile in tiles:
            slide_format.decode(tile)
        total_seconds += (time.process_time() - start) / len(tiles) * cell_count * (design.patch_px // TILE_PX) ** 2
    return float(total_seconds)


def plan_layout(design: SlideDesign, patches: list[Patch]) -> np.ndarray:
    """Return a grid of indices into `patches`: a central oval with about the same area of GLASS around it.

    The sheet of epithelium, if the design has one, has the index `len(patches)`.
    """
    patch_mm2 = (PATCH_UM / 1000) ** 2
    indices = [len(patches)] * round(design.sheet_fraction * design.tissue_mm2 / patch_mm2)
    tissue_mm2 = len(indices) * patch_mm2
    for index in itertools.cycle(range(len(patches))):
        if indices and tissue_mm2 + patch_mm2 / 2 > design.tissue_mm2:
            break
        indices.append(index)
        tissue_mm2 += patches[index].tissue_fraction * patch_mm2
    height, width = (math.ceil(math.sqrt(2 * len(indices) * aspect_ratio)) for aspect_ratio in (3 / 4, 4 / 3))
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    layout = np.full((height, width), GLASS)
    layout.flat[np.argsort(np.hypot(y, x), axis=None, kind="stable")[: len(indices)]] = indices
    return layout


def _create_sheet_patch(patches: list[Patch]) -> Patch:
    """Return a patch that mirrors the most haematoxylin-rich square of the most epithelial patch."""
    source = max(patches, key=lambda patch: patch.nuclear_density * patch.tissue_fraction)
    return source._replace(read_pixels=partial(_mirror_darkest_square, source))


def _mirror_darkest_square(patch: Patch, side_px: int) -> np.ndarray:
    rgb, motif_px = patch.read_pixels(side_px), side_px // _SHEET_MOTIF_DIVISOR
    mean_red = cv2.blur(rgb[..., 0], (motif_px, motif_px), anchor=(0, 0))[:-motif_px, :-motif_px]
    top, left = np.unravel_index(mean_red.argmin(), mean_red.shape)
    padding = (0, side_px - motif_px)
    return np.pad(rgb[top : top + motif_px, left : left + motif_px], (padding, padding, (0, 0)), mode="symmetric")


def _draw_glass(side_px: int) -> np.ndarray:
    tile = np.random.default_rng(0).normal(GLASS_VALUE + 0.5, 1.2, (TILE_PX, TILE_PX, 1)).astype(np.uint8)
    return np.tile(tile, (side_px // TILE_PX, side_px // TILE_PX, 3))


def _downsample_by_four(rgb: np.ndarray) -> np.ndarray:
    return cv2.resize(rgb, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)


def _encode_tiles(rgb: np.ndarray, slide_format: SlideFormat) -> np.ndarray:
    """Return a 2-D object array of encoded tiles; the last row and column are padded with glass."""
    bottom, right = (-side % TILE_PX for side in rgb.shape[:2])
    padded = cv2.copyMakeBorder(rgb, 0, bottom, 0, right, cv2.BORDER_CONSTANT, value=(GLASS_VALUE,) * 3)
    rows = (np.hsplit(row, padded.shape[1] // TILE_PX) for row in np.vsplit(padded, len(padded) // TILE_PX))
    return np.array([[slide_format.encode(np.ascontiguousarray(tile)) for tile in row] for row in rows], object)
