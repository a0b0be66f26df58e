"""The interface of every file format: a pyramid of levels, each a grid of RGB tiles."""

import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpudcis.errors import SlideError
from gpudcis.slides.pixel_size import PixelSize
from gpudcis.utils.geometry import Box, ceil_divide, get_tile_range

WHITE = 255
MAX_SEGMENT_PIXELS = 250_000_000
"""The limit on pixels that are decoded in one call: a plain image, or one strip or tile."""
PARSING_ERRORS = (
    *(ArithmeticError, AttributeError, EOFError, LookupError, RuntimeError, SyntaxError, TypeError, ValueError),
    struct.error,
)
"""What tifffile, pydicom and zarr raise for a damaged header; none has one exception type for it."""


@dataclass(frozen=True)
class Level:
    """One pyramid level. All pairs are (y, x)."""

    shape: tuple[int, int]
    scale: tuple[float, float]
    """Level-0 pixels per pixel of this level."""
    tile_shape: tuple[int, int]
    downsample_factors: tuple[int, ...] = (1,)
    """The integer factors by which the codec can reduce a tile while it decodes."""

    @property
    def grid_shape(self) -> tuple[int, int]:
        """The number of rows and columns of tiles."""
        return ceil_divide(self.shape[0], self.tile_shape[0]), ceil_divide(self.shape[1], self.tile_shape[1])

    def get_tile_box(self, row: int, column: int, downsample: int = 1) -> Box:
        """Return a tile's box in the level reduced by `downsample`, including any padding past the level's edge."""
        height, width = self.tile_shape[0] // downsample, self.tile_shape[1] // downsample
        return Box(row * height, column * width, (row + 1) * height, (column + 1) * width)

    def get_visible_box(self, row: int, column: int) -> Box:
        """Return a tile's box without the padding past the level's edge."""
        return self.get_tile_box(row, column).clip(Box(0, 0, *self.shape))

    def list_tiles(self, box: Box, downsample: int = 1) -> list[tuple[int, int]]:
        """Return the row and column of each tile that overlaps `box`, in the level reduced by `downsample`."""
        return list(itertools.product(*get_tile_range(box, self.get_tile_box(0, 0, downsample).shape)))

    def project_box(self, box: Box, target: "Level") -> Box:
        """Return `box`, in this level's pixels, in those of `target`, rounded and clipped to that level."""
        ratio_y, ratio_x = self.scale[0] / target.scale[0], self.scale[1] / target.scale[1]
        edges = box.top * ratio_y, box.left * ratio_x, box.bottom * ratio_y, box.right * ratio_x
        return Box(*map(round, edges)).clip(Box(0, 0, *target.shape))


class TileSource:
    """An open slide file. `read_tile` is thread-safe."""

    format: str
    levels: list[Level]
    """Ordered from the finest."""
    mpp: PixelSize | None = None
    """As the file states it."""
    mpp_source = "vendor"
    bounds_origin = (0, 0)
    focal_plane_count = 1
    """If there are several, the middle one is read."""
    icc_profile: bytes | None = None
    warnings: Sequence[str] = ()
    lost_boxes: Sequence[Box] = ()
    """Level-0 boxes whose tissue is known to be lost before any tile is read."""

    def read_tile(self, level: int, row: int, column: int, downsample: int) -> np.ndarray | None:
        """Return a tile as uint8 RGB reduced by `downsample`, or None if it is absent. Raises `CorruptTileError`.

        A partly unscanned tile is white there, and has a fourth channel that is 0 there.
        """
        raise NotImplementedError

    def get_tile_sizes(self, level: int) -> np.ndarray | None:
        """Return each tile's stored size in bytes (0 if absent) in the level's `grid_shape`, or None if unknown."""
        return None

    def read_thumbnail(self) -> np.ndarray | None:
        """Return a small RGB image of exactly the scanned area, if the file has one. It is never a label."""
        return None

    def close(self) -> None:
        """Release the file."""


class UnsupportedFormatError(Exception):
    """This decoder cannot read the file; another decoder may."""


class CorruptTileError(Exception):
    """One tile cannot be decoded; the others may be valid."""


def make_truncation_error(path: Path) -> SlideError:
    """Return the error for a file that is truncated or has a damaged header."""
    return SlideError(f"{path}: the file is truncated or damaged: copy it again, and wait until the copy is complete")


def make_stain_error(path: Path, description: str) -> SlideError:
    """Return the error for an image that cannot be H&E; `description` completes "it is ..."."""
    return SlideError(f"{path}: not H&E: it is {description}, and a colour brightfield scan is needed")


def make_multiple_scans_error(path: Path, count: int) -> SlideError:
    """Return the error for a file that holds `count` separate scans."""
    return SlideError(f"{path}: holds {count} separate images, and one result cannot cover them: export each to a file")


def check_segment_size(path: Path, pixel_count: int) -> None:
    """Raise `SlideError` if `pixel_count` exceeds `MAX_SEGMENT_PIXELS`."""
    if pixel_count > MAX_SEGMENT_PIXELS:
        raise SlideError(
            f"{path}: {pixel_count // 10**6} megapixels are stored in one piece, and the limit is "
            f"{MAX_SEGMENT_PIXELS // 10**6}: save the image as a tiled TIFF"
        )
