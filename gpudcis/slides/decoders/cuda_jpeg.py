"""The default decoder on a GPU: the JPEG tiles of a TIFF, through `kernels.jpeg`."""

from typing import NamedTuple

import numpy as np

from gpudcis.kernels.device import Array
from gpudcis.kernels.jpeg import EncodedTiles, JpegHeader, decode_tiles, parse_header
from gpudcis.slides.base import CorruptTileError, UnsupportedFormatError
from gpudcis.slides.decoders.validation import COLOR_TOLERANCE, get_plain_tiff
from gpudcis.slides.formats.tiff import is_color_jpeg
from gpudcis.slides.slide import HostReader
from gpudcis.utils.geometry import Box, get_tile_range

MAX_BATCH_BYTES = 256 << 20
"""A region with more compressed data than this is decoded in parts."""
MAX_PASTED_TILES = 32
"""A region in which more tiles need the host's decoder is read by the host as a whole."""
_PROBE_TILES = 8


class _JpegLevel(NamedTuple):
    header: JpegHeader
    is_ycbcr: bool


class CudaJpegReader:
    """A `RegionReader` with exactly the pixels of `host`, which also reads every absent, corrupt or unusual tile.

    The constructor raises `UnsupportedFormatError` unless the device is a GPU and level 0 is tiled baseline JPEG.
    """

    name = "cuda-jpeg"

    def __init__(self, host: HostReader) -> None:
        if not host.device.cuda:
            raise UnsupportedFormatError("it needs a GPU")
        self._host, self._source = host, get_plain_tiff(host)
        self._spans = [self._source.get_tile_spans(level) for level in range(len(self._source.levels))]
        self._levels = {0: self._probe_level(0)}
        if self._levels[0] is None:
            raise UnsupportedFormatError("it reads only baseline JPEG tiles")

    def get_downsample_factors(self, level: int) -> tuple[int, ...]:
        return self._host.get_downsample_factors(level)

    def read_region(self, level: int, downsample: int, box: Box) -> Array:
        if level not in self._levels:
            self._levels[level] = self._probe_level(level)
        if (jpeg := self._levels[level]) is None:
            return self._host.read_region(level, downsample, box)
        grid = self._source.levels[level]
        rows, columns = get_tile_range(box, grid.get_tile_box(0, 0, downsample).shape)
        spans = self._spans[level][rows.start : rows.stop, columns.start : columns.stop]
        if spans[..., 1].sum() > MAX_BATCH_BYTES and len(rows) > 1:
            middle = grid.get_tile_box(rows[len(rows) // 2], 0, downsample).top
            halves = box._replace(bottom=middle), box._replace(top=middle)
            return self._host.device.xp.concatenate([self.read_region(level, downsample, half) for half in halves])
        top, left, *_ = grid.get_tile_box(rows.start, columns.start, downsample)
        relative_box = Box(box.top - top, box.left - left, box.bottom - top, box.right - left)
        rgb, is_valid = self._decode_spans(jpeg, spans, relative_box, downsample)
        is_valid = is_valid & ~self._host.tile_cache.find_blanked_tiles(level, rows, columns)
        if is_valid.size - is_valid.sum() > MAX_PASTED_TILES:
            return self._host.read_region(level, downsample, box)
        for row, column in np.argwhere(~is_valid).tolist():
            overlap = grid.get_tile_box(rows[row], columns[column], downsample).clip(box)
            rgb[overlap.get_slices_within(box)] = self._host.read_region(level, downsample, overlap)
        return rgb

    def close(self) -> None:
        pass

    def _decode_spans(self, jpeg: _JpegLevel, spans: np.ndarray, box: Box, downsample: int) -> tuple[Array, np.ndarray]:
        lengths = spans[..., 1]
        packed_spans = np.stack([lengths.cumsum().reshape(lengths.shape) - lengths, lengths], axis=2).astype(np.int32)
        tiles = EncodedTiles(self._source.read_spans(spans.reshape(-1, 2)), packed_spans)
        return decode_tiles(self._host.device, jpeg.header, tiles, box, downsample, jpeg.is_ycbcr)

    def _probe_level(self, level: int) -> _JpegLevel | None:
        """Take the header from one of the largest tiles, and the colour space from how the host decodes that tile."""
        page, spans = self._source.pages[level][0].keyframe, self._spans[level]
        for index in np.argsort(-spans[..., 1], axis=None)[:_PROBE_TILES] if is_color_jpeg(page) else ():
            row, column = divmod(int(index), spans.shape[1])
            header = parse_header(self._source.read_spans(spans[row, column][None]).tobytes(), page.jpegtables)
            if header is None or header.shape != self._source.levels[level].tile_shape:
                continue
            try:
                expected = self._source.read_tile(level, row, column, 1)
            except CorruptTileError:
                continue
            if expected is None:
                continue
            for jpeg in (_JpegLevel(header, True), _JpegLevel(header, False)):
                rgb, is_valid = self._decode_spans(jpeg, spans[row, column][None, None], Box(0, 0, *header.shape), 1)
                error = np.abs(self._host.device.to_host(rgb).astype(np.int16) - expected).mean()
                if is_valid.all() and error <= COLOR_TOLERANCE:
                    return jpeg
        return None
