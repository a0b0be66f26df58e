"""JPEG 2000 files: JP2 containers and bare codestreams.

The codec decodes only whole codestreams, so each tile is given a main header of its own. Memory then depends on the
tile size and not on the image size.
"""

import os
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from gpudcis.slides.base import (
    PARSING_ERRORS,
    CorruptTileError,
    Level,
    TileSource,
    check_segment_size,
    make_stain_error,
    make_truncation_error,
)
from gpudcis.slides.formats.codecs import (
    JPEG2000_SIGNATURE,
    Jpeg2000Decoder,
    list_downsample_factors,
    list_largest_tiles,
)
from gpudcis.slides.formats.samples import estimate_significant_bits, sample_tiles
from gpudcis.slides.pixel_size import is_plausible_size, parse_pixel_size
from gpudcis.utils.geometry import ceil_divide

_SOT, _EOC = b"\xff\x90", b"\xff\xd9"
_INDEX_MARKERS = (b"\xff\x55", b"\xff\x57")
"""TLM and PLM, which describe the tile-parts of the whole codestream."""
_PPM = b"\xff\x60"
_SIZ_GEOMETRY = struct.Struct(">8I")
"""The image's right, bottom, left and top on the reference grid, then the tiles' width, height, left and top."""
_SYCC_COLOR_SPACE = b"\x01\x00\x00\x00\x00\x00\x12"


class Jpeg2000Source(TileSource):
    """The JPEG 2000 file at `path`. Raises `SlideError` if it is truncated or not in colour."""

    format = "jpeg2000"

    def __init__(self, path: Path) -> None:
        with ExitStack() as files:
            self._descriptor = files.enter_context(path.open("rb")).fileno()
            try:
                self._load(path)
            except PARSING_ERRORS as error:
                raise make_truncation_error(path) from error
            self._files = files.pop_all()

    def read_tile(self, level: int, row: int, column: int, downsample: int) -> np.ndarray:
        return self._decoder.decode(self._build_codestream(row, column), downsample, self._bits)

    def close(self) -> None:
        self._files.close()

    def _load(self, path: Path) -> None:
        self._start, self._end, is_sycc = 0, path.stat().st_size, False
        if self._read(0, 4) != JPEG2000_SIGNATURE:
            is_sycc = self._read_container()
        segments, offset = self._read_main_header()
        self._size_segment = segments[0]
        self._other_segments = b"".join(segment for segment in segments[1:] if segment[:2] not in _INDEX_MARKERS)
        right, bottom, left, top, tile_width, tile_height, *_ = _SIZ_GEOMETRY.unpack_from(segments[0], 6)
        component_count, declared_bits = int.from_bytes(segments[0][38:40]), segments[0][40] % 128 + 1
        if component_count < 3:
            raise make_stain_error(path, "a greyscale image")
        if component_count > 4:
            raise make_stain_error(path, f"an image of {component_count} channels")
        self._tile_parts = self._index_tile_parts(offset)
        shape = bottom - top, right - left
        is_separable = not (left or top or any(segment.startswith(_PPM) for segment in segments))
        self._is_tiled = is_separable and (tile_height < bottom or tile_width < right)
        tile_shape = (tile_height, tile_width)
        if not self._is_tiled:
            step = Jpeg2000Decoder.max_downsample
            tile_shape = ceil_divide(shape[0], step) * step, ceil_divide(shape[1], step) * step
        check_segment_size(path, min(tile_shape[0], shape[0]) * min(tile_shape[1], shape[1]))
        factors = list_downsample_factors(tile_shape, Jpeg2000Decoder.max_downsample)
        self.levels = [Level(shape, (1.0, 1.0), tile_shape, factors)]
        tile_sizes = np.zeros(self.levels[0].grid_shape, np.int64)
        for index, parts in self._tile_parts.items():
            tile_sizes.flat[index if self._is_tiled else 0] += sum(size for _, size in parts)
        self._decoder = Jpeg2000Decoder([self._build_codestream(*at) for at in list_largest_tiles(tile_sizes)], is_sycc)
        self._bits = declared_bits
        if declared_bits > 8:
            self._bits = estimate_significant_bits(sample_tiles(self._read_samples, tile_sizes > 0), declared_bits)

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def _read_samples(self, row: int, column: int) -> np.ndarray:
        return Jpeg2000Decoder.decode_components(self._build_codestream(row, column), 4)

    def _iterate_boxes(self, offset: int, end: int) -> Iterator[tuple[bytes, int, int]]:
        """Yield the type, content start and content end of each box, including those inside the header boxes."""
        while offset < end:
            size, box_type, long_size = struct.unpack(">I4sQ", self._read(offset, 16).ljust(16, b"\0"))
            start = offset + (16 if size == 1 else 8)
            offset += long_size if size == 1 else size or end - offset
            if not start <= offset <= end:
                raise EOFError("a box ends past its parent")
            if box_type in (b"jp2h", b"res "):
                yield from self._iterate_boxes(start, offset)
            else:
                yield box_type, start, offset

    def _read_container(self) -> bool:
        """Locate the codestream, read the ICC profile and capture resolution, and return whether it is sYCC."""
        is_sycc = False
        for box_type, start, end in self._iterate_boxes(0, self._end):
            if box_type == b"jp2c":
                self._start, self._end = start, end
                return is_sycc
            if box_type == b"colr":
                content = self._read(start, end - start)
                is_sycc |= content == _SYCC_COLOR_SPACE
                self.icc_profile = content[3:] if content[0] in (2, 3) else self.icc_profile
            elif box_type == b"resc":  # Pixels per metre, as a fraction times a power of ten, y first.
                count_y, length_y, count_x, length_x, power_y, power_x = struct.unpack(">4H2b", self._read(start, 10))
                if count_x and count_y:
                    size = parse_pixel_size(length_x / count_x / 10**power_x, length_y / count_y / 10**power_y, 1e6)
                    self.mpp = size if is_plausible_size(size) else None
        raise EOFError("no codestream box")

    def _read_main_header(self) -> tuple[list[bytes], int]:
        """Return the marker segments from SIZ on, and the offset of the first tile-part."""
        segments, offset = [], self._start + 2
        while not (start := self._read(offset, 4)).startswith(_SOT):
            if start[0] != 0xFF:
                raise ValueError("no marker in the main header")
            segments.append(self._read(offset, 2 + int.from_bytes(start[2:])))
            offset += len(segments[-1])
        return segments, offset

    def _index_tile_parts(self, offset: int) -> dict[int, list[tuple[int, int]]]:
        """Return the offset and size of the parts of each tile."""
        parts = defaultdict(list)
        while (start := self._read(offset, 10)).startswith(_SOT):
            tile_index, size = struct.unpack(">4xHI", start)
            parts[tile_index].append((offset, size or self._end - len(_EOC) - offset))
            offset += max(parts[tile_index][-1][1], len(start))
        if not start.startswith(_EOC):
            raise EOFError("the tile-parts do not end at the end-of-codestream marker")
        return dict(parts)

    def _build_codestream(self, row: int, column: int) -> bytes:
        """Return a codestream whose image is one tile. It keeps its position, on which the wavelet's phase depends."""
        if not self._is_tiled:
            return self._read(self._start, self._end - self._start)
        level = self.levels[0]
        if not (extents := self._tile_parts.get(row * level.grid_shape[1] + column)):
            raise CorruptTileError("an absent tile")
        top, left, bottom, right = level.get_visible_box(row, column)
        geometry = _SIZ_GEOMETRY.pack(right, bottom, left, top, *level.tile_shape[::-1], left, top)
        size_segment = self._size_segment[:6] + geometry + self._size_segment[6 + len(geometry) :]
        parts = (self._read(*extent) for extent in extents)
        renumbered = (part[:4] + bytes(2) + part[6:] for part in parts)
        return b"".join((JPEG2000_SIGNATURE[:2], size_segment, self._other_segments, *renumbered, _EOC))
