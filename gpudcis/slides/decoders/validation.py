"""Validation of fast decoders, which can return wrong colours or a corrupt tile's pixels without an error."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from gpudcis.errors import SlideError
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import compile_cpu_kernel
from gpudcis.slides.base import CorruptTileError, UnsupportedFormatError
from gpudcis.slides.formats.tiff import TiffSource, is_color_jpeg
from gpudcis.slides.slide import HostReader
from gpudcis.utils.geometry import Box, ceil_divide

COLOR_TOLERANCE = 4.0
"""Mean absolute difference, of 255. Other chroma upsampling gives under 2; a wrong colour space about 50."""
LIBRARY_ERRORS = (RuntimeError, ValueError, OSError)
MAX_ZERO_RUN = 256


class LibraryReader(Protocol):
    """A third-party decoder of tiled TIFF."""

    def read_region(self, level: int, box: Box) -> Array:
        """Return `box`, which lies inside `level`, as uint8 RGB on the device."""

    def close(self) -> None: ...


type ReaderFactory = Callable[[TiffSource, Device], LibraryReader]


class ValidatingReader:
    """A `RegionReader` that uses a library, and falls back to `host` for regions with absent or corrupt tiles.

    The constructor raises `UnsupportedFormatError` if the library's pixels differ from the host's. If `is_requested`, a
    library failure on valid tiles raises `SlideError`.
    """

    def __init__(self, name: str, create_reader: ReaderFactory, host: HostReader, is_requested: bool) -> None:
        source = get_plain_tiff(host)
        self.name = self._library_name = name
        self._source, self._host, self._is_requested = source, host, is_requested
        self._valid_tiles: set[tuple[int, int, int]] = set()
        try:
            self._reader = create_reader(source, host.device)
            for level in range(len(source.levels)):
                self._check_colors(level)
        except LIBRARY_ERRORS as error:
            host.device.synchronise()  # Raises again if the error has invalidated the CUDA context.
            raise UnsupportedFormatError(" ".join(str(error).split())) from error

    def get_downsample_factors(self, level: int) -> tuple[int, ...]:
        return (1,)

    def read_region(self, level: int, downsample: int, box: Box) -> Array:
        failure = None
        if all(self._is_valid_tile(level, *position) for position in self._source.levels[level].list_tiles(box)):
            try:
                return self._reader.read_region(level, box)
            except LIBRARY_ERRORS as error:
                failure = " ".join(str(error).split())
        pixels = self._host.read_region(level, 1, box)
        if failure is not None and self._is_requested and not self._host.tile_cache.has_unread_tiles(level, box):
            raise SlideError(
                f"{self._source.path}: {self._library_name} failed ({failure}): set reading.decoder to auto"
            )
        self.name = f"{self._library_name}+{self._host.name}"
        return pixels

    def close(self) -> None:
        self._reader.close()

    def _check_colors(self, level: int) -> None:
        """Compare the library with the host on the largest compressed tile, which is the likeliest to hold tissue."""
        grid, page = self._source.levels[level], self._source.pages[level][0]
        column_count = ceil_divide(grid.shape[1], grid.tile_shape[1])
        for index in np.argsort(page.databytecounts, kind="stable")[::-1]:
            row, column = divmod(int(index), column_count)
            box = grid.get_tile_box(row, column).clip(Box(0, 0, *grid.shape))
            if not self._is_valid_tile(level, row, column):
                continue
            try:
                self._source.read_tile(level, row, column, 1)
            except CorruptTileError:
                continue
            expected = self._host.tile_cache.read_region(level, 1, box)
            actual = self._host.device.to_host(self._reader.read_region(level, box))
            if actual.shape != expected.shape or np.abs(actual.astype(np.int16) - expected).mean() > COLOR_TOLERANCE:
                raise UnsupportedFormatError("it gives wrong colours for this slide")
            return

    def _is_valid_tile(self, level: int, row: int, column: int) -> bool:
        if (level, row, column) not in self._valid_tiles:
            page = self._source.pages[level][0]
            data = self._source.read_segment(page, row, column)
            if not data or (is_color_jpeg(page.keyframe) and not _is_complete_jpeg(np.frombuffer(data, np.uint8))):
                return False
            if self._host.tile_cache.find_blanked_tiles(level, range(row, row + 1), range(column, column + 1)).any():
                return False
            self._valid_tiles.add((level, row, column))
        return True


def get_plain_tiff(host: HostReader) -> TiffSource:
    """Return the source of `host`. Raises `UnsupportedFormatError` unless a GPU decoder could read it."""
    source = host.tile_cache.source
    if not isinstance(source, TiffSource) or not all(_is_plain_rgb(pages) for pages in source.pages):
        raise UnsupportedFormatError("it reads only tiled TIFF with interleaved 8-bit RGB")
    return source


def _is_plain_rgb(pages: list) -> bool:
    page = pages[0].keyframe
    return len(pages) == 1 and page.is_tiled and page.shaped[-1] == page.samplesperpixel == 3 and page.dtype == np.uint8


@compile_cpu_kernel
def _is_complete_jpeg(data: np.ndarray) -> bool:
    """Check without decoding: overwritten bytes soon form an illegal marker, and a lost sector is a run of zeros."""
    if len(data) < 4 or data[0] != 0xFF or data[1] != 0xD8:
        return False
    offset, marker = 2, 0
    while marker != 0xDA:
        if offset + 4 > len(data) or data[offset] != 0xFF:
            return False
        marker = data[offset + 1]
        offset += 2 + 256 * data[offset + 2] + data[offset + 3]
    zero_count = 0
    for i in range(offset, len(data) - 1):
        zero_count = zero_count + 1 if data[i] == 0 else 0
        if zero_count == MAX_ZERO_RUN:
            return False
        if data[i] == 0xFF and data[i + 1] != 0 and not 0xD0 <= data[i + 1] <= 0xD7:
            return data[i + 1] == 0xD9 and not data[i + 2 :].any()
    return False
