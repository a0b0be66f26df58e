"""TIFF files whose levels are plain grids of tiles or strips: SVS, OME-TIFF and those of no vendor."""

import os
from contextlib import ExitStack, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from gpudcis.errors import SlideError
from gpudcis.slides.base import (
    PARSING_ERRORS,
    CorruptTileError,
    Level,
    TileSource,
    UnsupportedFormatError,
    check_segment_size,
    make_truncation_error,
)
from gpudcis.slides.discovery import TIFF_SIGNATURES
from gpudcis.slides.formats.codecs import Jpeg2000Decoder, JpegDecoder, list_downsample_factors, list_largest_tiles
from gpudcis.slides.formats.openslide import detect_vendor
from gpudcis.slides.formats.samples import (
    composite_on_white,
    convert_to_uint8,
    convert_ycbcr_to_rgb,
    estimate_significant_bits,
    sample_tiles,
)
from gpudcis.slides.formats.strips import retile_strips
from gpudcis.slides.formats.tiff_integrity import is_page_complete, is_tiff_complete
from gpudcis.slides.formats.tiff_layout import find_layout
from gpudcis.utils.geometry import Box, ceil_divide

PLAIN_VENDORS = (None, "aperio", "generic-tiff")
"""OpenSlide's names for the files whose tiles need no stitching."""
_RAW_TILE_SHAPE = (128, 2048)
"""Uncompressed strips are read as tiles of this shape, whatever their own."""
_PHOTOMETRICS = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.PALETTE, PHOTOMETRIC.MINISBLACK)
_JPEG2000_COMPRESSIONS = (33003, 33004, 33005, 34712)
_MAX_THUMBNAIL_PIXELS = 4_000_000

type Page = Any
"""A `tifffile.TiffPage` or `TiffFrame`. The tags of both are on `keyframe`."""


def is_tiff(path: Path) -> bool:
    """Return whether the file at `path` has a TIFF or BigTIFF signature. Raises `OSError`."""
    with path.open("rb") as file:
        return file.read(4) in TIFF_SIGNATURES


def open_tiff(path: Path) -> TileSource:
    """Open the TIFF at `path`. Raises `UnsupportedFormatError` for other formats, and `SlideError` if it is invalid."""
    if not is_tiff(path):
        raise UnsupportedFormatError("not a TIFF file")
    vendor = detect_vendor(path)
    with ExitStack() as on_failure:
        try:
            # NDPI's offsets wrap at 4 GiB, so they say nothing of the file's length.
            if vendor != "hamamatsu":
                tiff = on_failure.enter_context(tifffile.TiffFile(path))
                if not is_tiff_complete(tiff):
                    raise make_truncation_error(path)
            if vendor not in PLAIN_VENDORS:
                raise UnsupportedFormatError(f"its tiles are laid out in the {vendor} way")
            source = TiffSource(path, tiff, vendor)
        except PARSING_ERRORS as error:
            raise make_truncation_error(path) from error
        on_failure.pop_all()
    page = source.pages[0][0].keyframe
    return source if page.is_tiled or _is_raw(page) else retile_strips(source, path)


class TiffSource(TileSource):
    """The scan in `tiff`, the open file at `path`, which OpenSlide attributes to `vendor`."""

    def __init__(self, path: Path, tiff: tifffile.TiffFile, vendor: str | None) -> None:
        self.path, self._tiff, self._descriptor = path, tiff, tiff.filehandle.fileno()
        layout = find_layout(path, tiff)
        self.pages, self.focal_plane_count = layout.pages, layout.focal_plane_count
        self.mpp, self.mpp_source = layout.mpp, layout.mpp_source
        self.format = "aperio" if tiff.is_svs else "ome-tiff" if tiff.is_ome else "tiff"
        self.icc_profile = self.pages[0][0].keyframe.iccprofile
        self.levels = []
        self._tile_sizes: list[np.ndarray | None] = []
        self._decoders: list[JpegDecoder | Jpeg2000Decoder | None] = []
        for pages, scale in zip(self.pages, layout.scales, strict=True):
            self._add_level(pages, scale)
        tile_sizes = self._tile_sizes[0]
        is_present = np.ones(self.levels[0].grid_shape, bool) if tile_sizes is None else tile_sizes > 0
        self._bits = 8
        if self.pages[0][0].keyframe.dtype == np.uint16:
            tiles = sample_tiles(partial(self._read_samples, 0), is_present)
            self._bits = estimate_significant_bits(tiles, layout.declared_bits)
        # QuPath reads these files through OpenSlide, which crops them to the tiles that are present.
        if vendor == "generic-tiff" and self.format == "tiff" and is_present.any():
            row, column = int(is_present.any(axis=1).argmax()), int(is_present.any(axis=0).argmax())
            self.bounds_origin = column * self.levels[0].tile_shape[1], row * self.levels[0].tile_shape[0]

    def read_tile(self, level: int, row: int, column: int, downsample: int) -> np.ndarray | None:
        page = self.pages[level][0]
        if decoder := self._decoders[level]:
            data = self.read_segment(page, row, column)
            rgb = decoder.decode(data, downsample, self._bits) if data else None
        else:
            samples = self._read_samples(level, row, column)
            rgb = None if samples is None else self._convert_to_rgb(page.keyframe, samples)
        if rgb is None and not page.keyframe.is_tiled:
            raise CorruptTileError("an empty strip")  # Only tiles are omitted on purpose.
        return rgb

    def get_tile_sizes(self, level: int) -> np.ndarray | None:
        return self._tile_sizes[level]

    def read_thumbnail(self) -> np.ndarray | None:
        for series in self._tiff.series if self.format == "aperio" else ():
            if series.name == "Thumbnail" and series.axes == "YXS" and series.size <= 3 * _MAX_THUMBNAIL_PIXELS:
                with suppress(*PARSING_ERRORS):
                    return convert_to_uint8(series.asarray(maxworkers=1)[..., :3], self._bits)
        return None

    def read_segment(self, page: Page, row: int, column: int, plane: int = 0) -> bytes:
        """Return the stored bytes of a tile or strip of `page`; empty if it is absent."""
        index = _get_segment_index(page.keyframe, plane, row, column)
        offset = page.dataoffsets[index]
        return os.pread(self._descriptor, page.databytecounts[index], offset) if offset else b""

    def get_tile_spans(self, level: int) -> np.ndarray:
        """Return int64 [rows, columns, 2]: the file offset and length of each tile of a tiled, interleaved `level`."""
        page, (rows, columns) = self.pages[level][0], self.levels[level].grid_shape
        spans = np.array([page.dataoffsets, page.databytecounts], np.int64).T[: rows * columns]
        return (spans * (spans[:, :1] > 0)).reshape(rows, columns, 2)

    def read_spans(self, spans: np.ndarray) -> np.ndarray:
        """Return the bytes of the (offset, length) `spans`, concatenated. Adjacent spans take one system call."""
        offsets, lengths = spans.T
        firsts = np.flatnonzero(np.append(True, offsets[1:] != (offsets + lengths)[:-1]))
        bounds = np.append(0, lengths.cumsum())[np.append(firsts, len(spans))].tolist()
        data = np.empty(bounds[-1], np.uint8)
        for offset, (start, stop) in zip(offsets[firsts].tolist(), pairwise(bounds), strict=True):
            data[start + os.preadv(self._descriptor, [data[start:stop].data], offset) : stop] = 0
        return data

    def close(self) -> None:
        self._tiff.close()

    def _add_level(self, pages: list[Page], scale: tuple[float, float]) -> None:
        keyframe = pages[0].keyframe
        _check_readable(self.path, keyframe)
        segment_count = _get_segment_index(keyframe, keyframe.shaped[0], 0, 0)
        if not all(is_page_complete(page) and len(page.dataoffsets) >= segment_count for page in pages):
            raise make_truncation_error(self.path)
        shape = keyframe.imagelength, keyframe.imagewidth
        tile_shape = _RAW_TILE_SHAPE if _is_raw(keyframe) else _get_segment_shape(keyframe)
        check_segment_size(self.path, tile_shape[0] * tile_shape[1])
        tile_sizes = decoder = None
        if not _is_raw(keyframe):
            sizes = [np.where(page.dataoffsets, page.databytecounts, 0)[:segment_count] for page in pages]
            tile_sizes = np.reshape(sizes, (-1, *Level(shape, scale, tile_shape).grid_shape)).sum(axis=0)
            decoder = self._create_decoder(pages[0], tile_sizes)
        factors = list_downsample_factors(tile_shape, decoder.max_downsample if decoder else 1)
        self.levels.append(Level(shape, scale, tile_shape, factors))
        self._tile_sizes.append(tile_sizes)
        self._decoders.append(decoder)

    def _create_decoder(self, page: Page, tile_sizes: np.ndarray) -> JpegDecoder | Jpeg2000Decoder | None:
        """Return None for the layouts that tifffile decodes."""
        keyframe = page.keyframe
        is_jpeg2000 = keyframe.compression in _JPEG2000_COMPRESSIONS and keyframe.shaped[-1] == 3
        if not is_jpeg2000 and not is_color_jpeg(keyframe):
            return None
        streams = [self.read_segment(page, *position) for position in list_largest_tiles(tile_sizes)]
        if not is_jpeg2000:
            return JpegDecoder(streams, keyframe.photometric != PHOTOMETRIC.RGB, keyframe.jpegtables)
        # Compression 33003 means YCbCr to Aperio, and RGB to Bio-Formats.
        is_aperio_ycbcr = self.format == "aperio" and keyframe.compression == COMPRESSION.APERIO_JP2000_YCBC
        return Jpeg2000Decoder(streams, is_aperio_ycbcr or keyframe.photometric == PHOTOMETRIC.YCBCR)

    def _read_samples(self, level: int, row: int, column: int) -> np.ndarray | None:
        """Return a tile's samples from all its pages and planes, with shape (height, width, channels)."""
        pages = self.pages[level]
        positions = [(page, plane) for page in pages for plane in range(pages[0].keyframe.shaped[0])]
        try:
            if _is_raw(pages[0].keyframe):
                box = self.levels[level].get_visible_box(row, column)
                planes = [self._read_raw_plane(page, plane, box) for page, plane in positions]
            else:
                segments = [self.read_segment(page, row, column, plane) for page, plane in positions]
                if not any(segments):
                    return None
                planes = list(map(partial(_decode_segment, pages[0].keyframe, row, column), segments))
            return planes[0] if len(planes) == 1 else cv2.merge(planes)
        except (ValueError, RuntimeError, cv2.error) as error:
            raise CorruptTileError(str(error)) from error

    def _read_raw_plane(self, page: Page, plane: int, box: Box) -> np.ndarray:
        keyframe = page.keyframe
        dtype = keyframe.dtype.newbyteorder(self._tiff.byteorder)
        pixel_size = dtype.itemsize * keyframe.shaped[-1]
        first_index, lines = _get_segment_index(keyframe, plane, 0, 0), []
        for y in range(box.top, box.bottom):
            strip, line = divmod(y, keyframe.rowsperstrip)
            if not (page.dataoffsets[first_index + strip] and page.databytecounts[first_index + strip]):
                raise CorruptTileError("an empty strip")
            offset = page.dataoffsets[first_index + strip] + (line * keyframe.imagewidth + box.left) * pixel_size
            lines.append(os.pread(self._descriptor, box.shape[1] * pixel_size, offset))
        samples = np.frombuffer(b"".join(lines), dtype).reshape(*box.shape, keyframe.shaped[-1])
        return samples.astype(keyframe.dtype, copy=False)

    def _convert_to_rgb(self, keyframe: Page, samples: np.ndarray) -> np.ndarray:
        if keyframe.photometric == PHOTOMETRIC.PALETTE:
            # Some writers fill the 16-bit table with 8-bit values.
            return convert_to_uint8(keyframe.colormap.T, 16 if keyframe.colormap.max() > 255 else 8)[samples[..., 0]]
        samples = convert_to_uint8(samples, self._bits)
        if keyframe.photometric == PHOTOMETRIC.YCBCR and not _is_converted_by_codec(keyframe):
            return convert_ycbcr_to_rgb(samples)
        extra_sample = keyframe.extrasamples[:1]
        if samples.shape[-1] > 3 and extra_sample != (EXTRASAMPLE.UNSPECIFIED,):
            return composite_on_white(samples[..., :4], premultiplied=extra_sample == (EXTRASAMPLE.ASSOCALPHA,))
        return samples[..., :3]


def is_color_jpeg(keyframe: Page) -> bool:
    """Return whether the page holds JPEG with three interleaved 8-bit components."""
    return keyframe.compression == COMPRESSION.JPEG and keyframe.shaped[-1] == 3 and keyframe.bitspersample == 8


def _decode_segment(keyframe: Page, row: int, column: int, data: bytes) -> np.ndarray:
    if not data:
        raise CorruptTileError("one colour plane is empty")
    return keyframe.decode(data, _get_segment_index(keyframe, 0, row, column), jpegtables=keyframe.jpegtables)[0][0]


def _is_converted_by_codec(keyframe: Page) -> bool:
    return keyframe.shaped[0] == 1 and keyframe.compression in tifffile.TIFF.IMAGE_COMPRESSIONS


def _is_raw(keyframe: Page) -> bool:
    is_plain = keyframe.compression == COMPRESSION.NONE and keyframe.predictor == 1
    return is_plain and keyframe.bitspersample in (8, 16) and not keyframe.is_tiled


def _get_segment_shape(keyframe: Page) -> tuple[int, int]:
    if keyframe.is_tiled:
        return keyframe.tilelength, keyframe.tilewidth
    return keyframe.rowsperstrip, keyframe.imagewidth


def _get_segment_index(keyframe: Page, plane: int, row: int, column: int) -> int:
    height, width = _get_segment_shape(keyframe)
    return (plane * ceil_divide(keyframe.imagelength, height) + row) * ceil_divide(keyframe.imagewidth, width) + column


def _check_readable(path: Path, keyframe: Page) -> None:
    photometric, compression = keyframe.photometric, keyframe.compression
    if photometric not in _PHOTOMETRICS or keyframe.dtype not in (np.uint8, np.uint16) or keyframe.imagedepth > 1:
        sample_type = f"{getattr(photometric, 'name', photometric)} {keyframe.dtype}"
        raise SlideError(f"{path}: its pixels are {sample_type}, not 8- or 16-bit RGB: export it as RGB")
    if compression not in tifffile.TIFF.DECOMPRESSORS:
        raise UnsupportedFormatError(f"its compression, {getattr(compression, 'name', compression)}, is not supported")
    if photometric == PHOTOMETRIC.YCBCR and keyframe.subsampling != (1, 1) and not _is_converted_by_codec(keyframe):
        raise UnsupportedFormatError("it has subsampled chroma outside JPEG")
